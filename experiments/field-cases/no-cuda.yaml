# The original: P-tuning v2 of ChatGLM-6B-int4 on an M2 Mac, which had no kernels for it and could not reload it.
model:
  name: HuggingFaceTB/SmolLM2-135M-Instruct
  quantization: nf4
data:
  train: ../data/commands.csv
  prompt: "{request}"
  response: "{command}"
adapter: {method: prefix, prefix_len: 8}
optimizer: {lr: 2e-2}
train: {steps: 12, batch_size: 2}
