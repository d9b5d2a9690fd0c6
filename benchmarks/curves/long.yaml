# A base model on a longer run. The data is that of short.yaml: E2E NLG, by Novikova, Dušek and Rieser.
model: {name: distilbert/distilgpt2}
data: {train: train.csv, eval: dev.csv, max_eval_examples: 24, prompt: "{mr}", response: "{ref}"}
train: {steps: 128, batch_size: 2, eval_every: 8}
adapter: {alpha: 32}
search: {sampler: grid, pruner: none}
space:
  adapter.rank: [16, 4]
  optimizer.lr: [3e-5, 1e-4, 2e-4, 4e-4, 8e-4, 1.6e-3, 3.2e-3, 6.4e-3, 1.28e-2]
