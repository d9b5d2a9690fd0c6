"""Each kind of failure in other libraries' and versions' words.

The logs are model-written and model-labelled. The messages follow the libraries'; frames and losses are made up.
"""

from tests.engine.made_up_logs import NAN, rows, trainer

BARS = rows("Epoch {0}: 100%|██████████| 80/80 [00:40<00:00,  2.00it/s, v_num=0, train_loss={1}]\n")
STEPS = rows("iter {0}00: loss {1}, time 812.44ms\n")
FALLING = trainer([2.3, 1.9, 1.6, 1.5], [1.2, 0.9, 0.8, 0.8])
ELASTIC = "W0704 18:02:11.412000 3301 torch/distributed/elastic/"
DEEPSPEED = "[2025-02-11 07:40:02,118] [INFO] [launch.py:319:sigkill_handler] "


def raised(message, *frames):
    """Return a traceback through these `path:function` frames of installed packages."""
    lines = ["Traceback (most recent call last):", '  File "/home/a/sft.py", line 70, in <module>', "    main()"]
    for frame in frames:
        path, function = frame.split(":")
        lines += [f'  File "/venv/lib/python3.12/site-packages/{path}", line 55, in {function}', "    go_on()"]
    return "\n".join([*lines, message, ""])


def nccl(kind, last_error):
    return raised(
        f"torch.distributed.DistBackendError: NCCL error in: NCCLUtils.hpp:317, {kind}, NCCL version 2.21.5\n"
        f"Last error:\n{last_error}",
        "torch/distributed/distributed_c10d.py:broadcast",
    )


SYSTEM = "unhandled system error (run with NCCL_DEBUG=INFO for details)"
CUDA = "unhandled cuda error (run with NCCL_DEBUG=INFO for details)"
CHECKPOINT = "torch/utils/checkpoint.py:backward"
FSDP = "torch/distributed/fsdp/flat_param.py:_init_flat_param"

# Each name starts with the right mode.
FORMS = {
    "bad_config-recomputed": [
        raised(
            "RuntimeError: Checkpointing is not compatible with .grad() or when an `inputs` parameter is passed to "
            ".backward(). Please use .backward() and do not pass its `inputs` argument.",
            CHECKPOINT,
        ),
        raised(
            "torch.utils.checkpoint.CheckpointError: torch.utils.checkpoint: trying to save more tensors during "
            "recomputation than during the original forward pass.",
            CHECKPOINT,
        ),
    ],
    "bad_data-length": [
        raised(
            "ValueError: Failed to retrieve the dataset. You can avoid this issue by increasing `max_length` or "
            "modifying the `truncation_strategy`.",
            "swift/llm/dataset/utils.py:__getitem__",
        ),
        raised("AssertionError: Current sentence length exceedsthe model max_length: 2048", "swift/llm/utils.py:run"),
        raised(
            "NotImplementedError: sequence_length=1311 is larger than max_length=1024",
            "verl/utils/torch_functional.py:postprocess_data",
        ),
    ],
    "bad_model-header": [
        raised(
            "Exception: EOF while parsing a string at line 80211 column 14",
            "transformers/tokenization_utils_fast.py:__init__",
        ),
        raised("zipfile.BadZipFile: File is not a zip file", "transformers/modeling_utils.py:load_state_dict"),
        raised("ValueError: GGUF magic invalid", "gguf/gguf_reader.py:__init__"),
    ],
    "crash-signal": [
        f"{FALLING}{ELASTIC}agent/server/api.py:719] Received Signals.SIGHUP death signal, shutting down workers\n",
        f"{FALLING}WARNING:torch.distributed.elastic.multiprocessing.api:Sending process 88 closing signal SIGTERM\n",
        f"{FALLING}{DEEPSPEED}Killing subprocess 5120\n{DEEPSPEED}Main process received SIGTERM, exiting\n",
        BARS([1.9]) + "Terminated\n",
    ],
    "divergence-sparse": [
        STEPS([4.2, 2.6, 1.9, 1.7, 2.1, 2.6, 3.2]),
        BARS([1.31, 0.84, 0.62, 0.97, 1.65]),
        trainer([2.4, 1.6, 1.2, 1.1, 1.15, 1.1, 1.5, 1.9, 2.3, 2.25]) + "{'train_runtime': 90.1}\n",
    ],
    "dtype_mismatch-fsdp": [
        raised("ValueError: Integer parameters are unsupported", FSDP),
        raised("ValueError: `FlatParameter` requires uniform dtype but got torch.float32 and torch.int8", FSDP),
    ],
    "environment-build": [
        raised(
            "torch._inductor.exc.CppCompileError: C++ compile error", "torch/_inductor/cpp_builder.py:run_compile_cmd"
        ),
        raised(
            "RuntimeError: Compiler: cl is not found.", "torch/_inductor/cpp_builder.py:check_compiler_exist_windows"
        ),
    ],
    "environment-deepspeed": [
        raised(
            "AttributeError: 'DeepSpeedZeRoOffload' object has no attribute '_register_hooks_recursively'",
            "trl/models/utils.py:add_hooks",
        ),
        raised(
            "AssertionError: It is illegal to call Engine.step() inside no_sync context manager",
            "deepspeed/runtime/engine.py:step",
        ),
    ],
    "environment-import": [
        raised(
            "ValueError: Your currently installed version of Keras is Keras 3, but this is not yet supported in "
            "Transformers. Please install the backwards-compatible tf-keras package with `pip install tf-keras`.",
            "transformers/activations_tf.py:<module>",
        ),
        raised(
            "ValueError: 'aimv2' is already used by a Transformers config, pick another name.",
            "vllm/__init__.py:<module>",
            "transformers/models/auto/configuration_auto.py:register",
        ),
    ],
    "environment-network": [
        nccl(SYSTEM, "socketStartConnect: Connect to 192.0.2.14<52822> failed : No route to host"),
        nccl(SYSTEM, "Call to ibv_modify_qp failed with error Network is unreachable"),
        "n1:24:24 [0] misc/socket.cc:533 NCCL WARN socketPollConnect: Connect to 192.0.2.4<5684> returned 113(No route "
        "to host)\n" + raised("RuntimeError: NCCL error: unhandled system error", "vllm/pynccl_wrapper.py:NCCL_CHECK"),
        raised(
            "RuntimeError: Gloo connectFullMesh failed with [gloo/transport/tcp/pair.cc:144] no error",
            "torch/distributed/distributed_c10d.py:_new_process_group_helper",
        ),
    ],
    "environment-port": [
        raised(
            "ConnectionError: Tried to launch distributed communication on port `29500`, but another process is "
            "utilizing it. Please specify a different port",
            "accelerate/utils/launch.py:prepare_multi_gpu_env",
        ),
        raised(
            "OSError: [WinError 10048] Only one usage of each socket address (protocol/network address/port) is "
            "normally permitted"
        ),
    ],
    "environment-symbol": [
        raised(
            "OSError: dlopen(/venv/torchaudio/lib/libtorchaudio.so, 0x0006): Symbol not found: __ZN2at4_ops9fft_irfft",
            "torch/_ops.py:load_library",
        ),
        "python: symbol lookup error: /usr/lib/libcudnn_cnn_train.so.8: undefined symbol: _ZN5cudnn3cnn5inferE\n",
    ],
    "environment-unsloth": [
        raised(
            "RuntimeError: Unsloth: Please file a bug report! Error patching SFTTrainer",
            "unsloth/tokenizer_utils.py:patch_sft_trainer_tokenizer",
        ),
        raised("IndexError: list index out of range", "unsloth/models/rl.py:patch_functions"),
        raised(
            "UnboundLocalError: cannot access local variable 'is_quantized' where it is not associated with a value",
            "axolotl/monkeypatch/trainer_fsdp.py:load",
        ),
    ],
    "environment-weights-only": [
        raised(
            "RuntimeError: Cannot use ``weights_only=True`` with files saved in the legacy .tar format. In PyTorch "
            "2.6, we changed the default value of the `weights_only` argument",
            "torch/serialization.py:_legacy_load",
        ),
        raised(
            "_pickle.UnpicklingError: Unsupported global: GLOBAL deepspeed.runtime.fp16.loss_scaler.LossScaler was "
            "not an allowed global by default.",
            "torch/_weights_only_unpickler.py:load",
        ),
    ],
    "nonfinite-gradient": [
        trainer([1.92, 1.95, 1.9], [NAN] * 3),
        "step: 10  loss:  8.1021  grad_norm:     nan  memory: 61.2GiB\n"
        "step: 20  loss:  8.0977  grad_norm:     nan  memory: 61.2GiB\n",
    ],
    "nonfinite-then-another-run": [
        "lr 3e-3\n" + STEPS([3.1, NAN, NAN]) + "lr 3e-4\n" + STEPS([3.1, 2.5, 2.2, 2.0]),
        "$ python a.py --fp16\n" + BARS([2.2]) + "ValueError: Loss is NaN\n$ python a.py\n" + BARS([2.2, 1.7, 1.4]),
    ],
    "oom_device-logits": [
        raised("RuntimeError: Triton Error [CUDA]: out of memory", "liger_kernel/ops/cross_entropy.py:forward"),
        raised(
            "RuntimeError: Unsloth: No or negligible GPU memory available for fused cross entropy.",
            "unsloth_zoo/fused_losses/cross_entropy_loss.py:_get_chunk_multiplier",
        ),
    ],
    "oom_device-notebook-cut": [
        "ResourceExhaustedError                    Traceback (most recent call last)\n<ipython-input-9-1f> in <cell>\n",
        "\x1b[0;31mOutOfMemoryError\x1b[0m: Traceback (most recent call last)\nCell In[2], line 4\n",
    ],
    "oom_device-banner": [
        "==((====))==  Unsloth 2025.3.19: Fast Qwen2 patching.\n"
        + raised(
            "ValueError: Free memory on device (3.1/23.6 GiB) on startup is less than desired GPU memory utilization "
            "(0.6, 14.2 GiB).",
            "vllm/v1/worker/gpu_worker.py:init_device",
        ),
        "Batch size per device = 2\nRuntimeError: [METAL] Command buffer execution failed: Insufficient Memory\n",
    ],
    "unsupported-p2p": [
        nccl(CUDA, "Cuda failure 'peer mapping resources exhausted'"),
        raised("RuntimeError: CUDA error: cudaErrorPeerAccessUnsupported", "torch/nn/parallel/comm.py:broadcast"),
    ],
    "unknown-no-evidence": [
        "***** Running training *****\n  Num examples = 900\n  Number of trainable parameters = 4,194,304\n",
        "{'loss': 1.71, 'grad_norm': 0.6, 'learning_rate': 0.0002, 'epoch': 0.01}\n",
        " 10%|█         | 50/500 [01:40<15:00,  2.00s/it]\n",
        "trainable params: 851,968 || all params: 135M\nMap: 100%|██████████| 90/90 [00:01<00:00, 88.1 examples/s]\n",
        STEPS([10.82, 10.83, 10.81, 10.82, 10.83, 10.82, 10.81, 10.83, 10.82, 10.82, 10.83, 10.81]),
    ],
    "none-healthy": [
        BARS([0.9]) + "`Trainer.fit` stopped: `max_epochs=1` reached.\n",
        "[W socket.cpp:697] [c10d] The client socket has failed to connect to [localhost]:29500 (errno: 99).\n"
        "n1:7:7 [0] NCCL INFO NET/IB : No device found.\n" + FALLING,
        STEPS([2.6, 1.9, 1.5, 1.3, 1.22, 1.26, 1.31]),
        FALLING + "Generated: the contract was Terminated\nTerminated early, the tenant owes rent.\n",
    ],
}
