# Sweeps LLaMA-Factory. If it has an environment of its own, give llamafactory-cli's whole path.
command:
  run: llamafactory-cli train {config}
  config: llamafactory-train.yaml
space:
  args.learning_rate: {low: 1e-4, high: 1e-2, log: true}
  args.lora_rank: [4, 16]
search:
  objective: eval_loss
