# A base model for five epochs of a small model-written file, on which the held-out loss turns up again.
model: {name: distilbert/distilgpt2}
data: {train: ../../experiments/data/commands.csv, eval: 0.2, prompt: "Give the shell command: {request}", response: "{command}"}
train: {steps: 96, batch_size: 4, eval_every: 6}
adapter: {alpha: 32}
search: {sampler: grid, pruner: none}
space:
  adapter.rank: [16]
  optimizer.lr: [3e-5, 1e-4, 2e-4, 4e-4, 8e-4, 1.6e-3, 3.2e-3, 6.4e-3, 1.28e-2]
