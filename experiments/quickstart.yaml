# Teaches a small chat model to answer a request with nothing but a shell command. The data is model-written.
model:
  name: HuggingFaceTB/SmolLM2-135M-Instruct
data:
  train: data/commands.csv
  eval: 0.2
  prompt: "Give the shell command: {request}"
  response: "{command}"
train:
  steps: 24
  batch_size: 4
generation:
  examples: 4                  # sample answers, for the report
  max_new_tokens: 16
space:
  optimizer.lr: {low: 1e-4, high: 0.3, log: true}    # the top of this range is too high
  adapter.rank: [4, 16]
  adapter.targets: [[q_proj, v_proj], all]
search:
  trials: 10
  start_with:
    - {optimizer.lr: 2e-4, adapter.rank: 16, adapter.targets: all}    # a common default
    - {optimizer.lr: 0.3, adapter.rank: 16, adapter.targets: all}     # a rate meant for SGD
