# An ordinary LLaMA-Factory config. A sweep leaves it as it is, and gives each trial a copy.
model_name_or_path: HuggingFaceTB/SmolLM2-135M-Instruct
stage: sft
do_train: true
finetuning_type: lora
lora_rank: 16
template: chatml
dataset_dir: .
dataset: commands
val_size: 0.1
eval_strategy: epoch
output_dir: saves/commands
learning_rate: 1.0e-3
max_steps: 16
per_device_train_batch_size: 4
report_to: none
