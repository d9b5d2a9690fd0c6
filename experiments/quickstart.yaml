# Teaches a small chat model to route support tickets to one of six teams. The data is model-written and model-labelled.
model:
  name: HuggingFaceTB/SmolLM2-135M-Instruct
data:
  train: data/tickets.csv
  eval: 0.33
  system: "Name the team for this ticket: account, billing, delivery, product, returns or technical."
  prompt: "{message}"
  response: "{team}"
train:
  steps: 30
  batch_size: 8
  eval_every: 15
generation:
  max_new_tokens: 8
space:
  optimizer.lr: {low: 1e-4, high: 0.02, log: true}
  adapter.targets: [[q_proj, v_proj], all]
search:
  objective: accuracy
  trials: 7
  start_with:
    - {optimizer.lr: 2e-4, adapter.targets: all}                      # a common default
    - {optimizer.lr: 2e-4, adapter.targets: all, optimizer.eps: 0}    # to show a failure: Adam divides 0 by 0
