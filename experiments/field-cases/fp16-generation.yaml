# The original: ChatGLM-6B in fp16, which would train or generate, but not both. It is short, as fp16 is slow on a CPU.
model:
  name: HuggingFaceTB/SmolLM2-135M-Instruct
  precision: fp16
data:
  train: ../data/commands.csv
  prompt: "{request}"
  response: "{command}"
  max_eval_examples: 2
optimizer: {lr: 1e-3}
train: {steps: 3, batch_size: 1, eval_every: 3}
generation: {examples: 2, max_new_tokens: 8}
space:
  adapter.precision: [fp32, model]     # `model` is the original's last workaround: all fp16, and no loss scaling
search: {sampler: grid, pruner: none}
