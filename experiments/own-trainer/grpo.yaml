# Sweeps TRL's GRPO, and ranks the trials by their reward. It needs `pip install trl`.
command:
  run: python grpo.py {args}
args:
  model: HuggingFaceTB/SmolLM2-135M-Instruct
  output_dir: "{output}"
  max_steps: 16
  per_device_train_batch_size: 8
  num_generations: 4
  max_completion_length: 16
  bf16: false
  report_to: none
space:
  args.learning_rate: {low: 1e-4, high: 3e-2, log: true}
search:
  trials: 4
  objective: reward
