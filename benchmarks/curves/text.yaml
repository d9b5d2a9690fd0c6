# A base model on plain text: the first 400 KB of the Shakespeare in Andrej Karpathy's char-rnn. The last 3.5 KB of
# that are held out.
model: {name: distilbert/distilgpt2}
data: {train: plays.txt, eval: rest.txt, cutoff_len: 64}
train: {steps: 64, batch_size: 2, eval_every: 8}
adapter: {alpha: 32}
search: {sampler: grid, pruner: none}
space:
  adapter.rank: [16]
  optimizer.lr: [3e-5, 1e-4, 2e-4, 4e-4, 8e-4, 1.6e-3, 3.2e-3, 6.4e-3, 1.28e-2]
