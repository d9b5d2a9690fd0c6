# Teaches a small chat model to prefer a helpful support reply to a dismissive one. The data is model-written.
model:
  name: HuggingFaceTB/SmolLM2-135M-Instruct
data:
  train: data/support.jsonl    # prompt, chosen, rejected
  eval: 0.3
train:
  steps: 12
  batch_size: 4
optimizer:
  lr: 3e-4
space:
  train.loss: [sft, dpo, orpo]
search:
  sampler: grid                # ranked by preference_accuracy, since a preference loss is among the choices
  pruner: none
