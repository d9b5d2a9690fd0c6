# Sweeps a Trainer script for an image model. Its environment needs pillow, torchvision and num2words.
command:
  run: python images.py {args}
args:
  output_dir: "{output}"
  max_steps: 4
  per_device_train_batch_size: 1
  eval_strategy: epoch
  report_to: none
space:
  args.learning_rate: [1e-4, 2e-3]
search:
  sampler: grid
  pruner: none
