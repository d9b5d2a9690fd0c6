# Seven classes. The data is E2E NLG, by Novikova, Dušek and Rieser (CC BY-SA 4.0): 3,019 rows of its
# development set, as `python -m benchmarks.tasks` writes them.
model: {name: HuggingFaceTB/SmolLM2-135M-Instruct}
data: {train: tasks.jsonl, max_eval_examples: 64, system: "Price range?", prompt: "{text}", response: "{price}"}
train: {steps: 32, batch_size: 8, eval_every: 4}
generation: {max_new_tokens: 12}
adapter: {alpha: 32}
search: {sampler: grid, pruner: none, objective: accuracy}
space:
  adapter.rank: [16]
  optimizer.lr: [1e-4, 2e-4, 4e-4, 8e-4, 1.6e-3, 3.2e-3, 6.4e-3]
