# How much general data keeps a model from forgetting, while it learns shell commands? The data is model-written.
model:
  name: HuggingFaceTB/SmolLM2-135M-Instruct
data:
  train: data/commands.csv
  eval: 0.2
  prompt: "{request}"
  response: "{command}"
  mix:
    general: {path: data/general.jsonl}
  retain: data/general-retain.jsonl
train:
  steps: 32
  batch_size: 4
  eval_every: 32
optimizer:
  lr: 2e-3
adapter:
  rank: 16
space:
  data.mix.general.share: [0, 0.1, 0.3]
search:
  sampler: grid
  objective: [eval_loss, retain_loss]
