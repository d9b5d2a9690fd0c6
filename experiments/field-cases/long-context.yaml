# The original: Llama-3-8B in 4 bits at 102,400 tokens, whose logits alone asked an 80 GB card for 48.93 GiB.
# Here the logits would take 0.75 GiB, their gradient as much again, and the plain activations over 5 GiB.
model:
  name: HuggingFaceTB/SmolLM2-135M-Instruct
data:
  train: ../data/logbook.txt
  cutoff_len: 4096
  eval_cutoff_len: 512
# The text makes two full windows and a short one, so any batch of two holds a full one.
train: {steps: 1, batch_size: 2}
limits: {memory: 2.5GiB}
space:
  adapter.targets: [[q_proj, v_proj], all]
search: {sampler: grid, pruner: none}
