"""What LLaMA-Factory's keys mean here. `convert` handles those that need more than a table."""

MODEL_KEYS = ("model_name_or_path", "stage", "dataset")

RENAMED = {
    "checkpoint_dir": "adapter_name_or_path",
    "dev_ratio": "val_size",
    "prompt_template": "template",
    "source_prefix": "default_system",
    "system_prompt": "default_system",
    "sft_packing": "packing",
    "cache_path": "tokenized_path",
    "evaluation_strategy": "eval_strategy",
    "dpo_beta": "pref_beta",
    "kto_beta": "pref_beta",
    "orpo_beta": "pref_beta",
    "dpo_loss": "pref_loss",
    "dpo_ftx": "pref_ftx",
    "kto_ftx": "pref_ftx",
    "new_special_tokens": "add_special_tokens",
}

DIRECT = {
    "seed": "seed",
    "model_revision": "model.revision",
    "trust_remote_code": "model.trust_remote_code",
    "cutoff_len": "data.cutoff_len",
    "learning_rate": "optimizer.lr",
    "adam_epsilon": "optimizer.eps",
    "adam_beta1": "optimizer.beta1",
    "adam_beta2": "optimizer.beta2",
    "weight_decay": "optimizer.weight_decay",
    "max_grad_norm": "optimizer.max_grad_norm",
}
DIRECT_FOR_LORA = {
    "lora_rank": "adapter.rank",
    "lora_alpha": "adapter.alpha",
    "lora_dropout": "adapter.dropout",
    "use_rslora": "adapter.rslora",
    "loraplus_lr_ratio": "optimizer.loraplus_ratio",
}

# Where its defaults are not ours.
DEFAULTS = {"seed": 42, "data.cutoff_len": 2048, "optimizer.lr": 5e-5, "optimizer.schedule": "linear"}

OTHER_STAGES = {"rm": "reward modelling", "ppo": "reinforcement learning"}
# Early versions had a program for each stage.
PROGRAM_STAGES = {f"train_{stage}.py": stage for stage in ("pt", "sft", "dpo", "orpo", "kto", *OTHER_STAGES)}
# By the command of llamafactory-cli.
NOT_TRAINING = {
    command: f"this is {what}, not a training config. Import the config that trained the adapter; afterwards, {ours}"
    for commands, what, ours in (
        ("chat webchat api", "a chat (inference) config", "`finesweep generate` answers prompts"),
        ("export", "a merge (export) config", "`finesweep export --merged` merges it"),
        ("eval", "an evaluation config", "`finesweep evaluate` scores it"),
    )
    for command in commands.split()
}
CHATGLM_PROGRAMS = ("finetune.py", "train_sft.py", "train_bash.py")

OPTIMIZERS = {
    **dict.fromkeys(("adamw_torch", "adamw_torch_fused", "adamw_hf", "adamw_apex_fused", "paged_adamw_32bit"), "adamw"),
    **dict.fromkeys(("adamw_8bit", "adamw_bnb_8bit"), "adamw_8bit"),
    "paged_adamw_8bit": "paged_adamw_8bit",
    "sgd": "sgd",
}
SCHEDULES = {"linear": "linear", "cosine": "cosine", "constant": "constant", "constant_with_warmup": "constant"}

_CHANGES_RESULTS = {
    "it changes the attention pattern, and finesweep keeps the model's own": "shift_attn",
    "finesweep keeps the model's own position scaling": "rope_scaling",
    "finesweep trains only the adapter, and adds no tokens": """
        additional_target resize_vocab add_tokens add_special_tokens loraplus_lr_embedding""",
    "adapters start as plain LoRA does": "pissa_init pissa_iter pissa_convert",
    "finesweep trains on every assistant turn, and on nothing else": "train_on_prompt mask_history",
    "the data sets are joined and shuffled": "mix_strategy interleave_probs",
    "finesweep does not have this technique": """
        neftune_noise_alpha label_smoothing_factor use_galore use_apollo use_badam use_adam_mini use_muon
        use_llama_pro prefix_projection mixture_of_depths moe_aux_loss_coef lr_scheduler_kwargs""",
    "each example attends only to itself, and the batch size counts examples": "packing neat_packing",
}
_HARMLESS = {
    "finesweep picks its own kernels and memory plan, which change only speed and memory": """
        flash_attn use_unsloth use_unsloth_gc enable_liger_kernel disable_gradient_checkpointing
        gradient_checkpointing use_reentrant_gc per_device_eval_batch_size eval_accumulation_steps torch_compile
        low_cpu_mem_usage offload_folder use_cache tf32 group_by_length""",
    "finesweep decides this from model.precision and model.quantization": """
        upcast_layernorm upcast_lmhead_output double_quantization quantization_type quantization_method""",
    "the tokenizer's own chat template is used, or plain text if it has none": """
        template enable_thinking tool_format use_fast_tokenizer split_special_tokens""",
    "each trial runs on one device": "deepspeed fsdp fsdp_config ddp_timeout ddp_find_unused_parameters ddp_backend",
    "results, logs and checkpoints go to the store": """
        output_dir overwrite_output_dir logging_steps logging_dir logging_strategy log_level save_steps save_strategy
        save_total_limit save_only_model save_safetensors plot_loss report_to run_name use_swanlab
        include_num_input_tokens_seen include_effective_tokens_per_second""",
    "running the spec again resumes it": "resume_from_checkpoint",
    "finesweep manages its own loading and token cache": """
        overwrite_cache preprocessing_num_workers preprocessing_batch_size dataloader_num_workers tokenized_path
        cache_dir streaming buffer_size dataloader_pin_memory remove_unused_columns ignore_pad_token_for_loss""",
    "a trial always trains, is evaluated, and keeps its best step": """
        do_train do_eval do_predict eval_strategy eval_on_start load_best_model_at_end metric_for_best_model
        greater_is_better""",
    "set search.objective to score generated answers": "predict_with_generate compute_accuracy max_new_tokens",
    "use `finesweep export`": "export_dir export_size export_device export_quantization_bit export_legacy_format",
    "it is for another stage": """
        pref_beta pref_loss pref_ftx dpo_label_smoothing simpo_gamma ref_model reward_model kto_chosen_weight
        kto_rejected_weight""",
    "it is for another kind of fine-tuning": """
        freeze_trainable_layers freeze_trainable_modules num_layer_trainable name_module_trainable pre_seq_len
        lora_rank lora_alpha lora_dropout lora_target use_dora use_rslora loraplus_lr_ratio""",
    "it has no effect with the other settings": """
        create_new_adapter resume_lora_training use_v2 dataset_dir prompt_column response_column""",
    "LLaMA-Factory no longer has it": "reserved_label_len visual_inputs",
    "a token does not belong in a spec; set HF_TOKEN": "hf_hub_token ms_hub_token om_hub_token hub_token",
}
DROPPED = {name: reason for reason, names in _HARMLESS.items() for name in names.split()} | {
    name: f"{reason}; results will differ" for reason, names in _CHANGES_RESULTS.items() for name in names.split()
}
