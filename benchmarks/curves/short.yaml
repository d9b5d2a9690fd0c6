# A chat model on a short run. The data is E2E NLG, by Novikova, Dušek and Rieser (CC BY-SA 4.0): 3,019 rows of its
# development set, and the held-out examples from 478 rows of its test set.
model: {name: HuggingFaceTB/SmolLM2-135M-Instruct}
data: {train: train.csv, eval: dev.csv, max_eval_examples: 10, system: "Describe.", prompt: "{mr}", response: "{ref}"}
train: {steps: 24, batch_size: 2, eval_every: 3}
adapter: {alpha: 32}
search: {sampler: grid, pruner: none}
space:
  adapter.rank: [16, 4]
  optimizer.lr: [3e-5, 1e-4, 2e-4, 4e-4, 8e-4, 1.6e-3, 3.2e-3, 6.4e-3, 1.28e-2]
