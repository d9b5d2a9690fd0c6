# The original: ChatGLM-6B in fp16, where 8-bit loading crashed at one outlier threshold and ran at another.
model:
  name: HuggingFaceTB/SmolLM2-135M-Instruct
data:
  train: ../data/commands.csv
  prompt: "{request}"
  response: "{command}"
train: {steps: 6, batch_size: 2, eval_every: 6}
space:
  model.quantization: [int8, nf4]
  model.int8_threshold: {choices: [6.0, 4.5, 0], when: {model.quantization: int8}}
search: {sampler: grid, pruner: none}
