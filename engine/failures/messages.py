"""The table of signatures: what each library says when it fails. The first row that matches a line names it."""

import re
from dataclasses import dataclass

from engine.failures.modes import Mode


@dataclass(frozen=True)
class Signature:
    mode: Mode
    pattern: re.Pattern[str]
    """Searched for in one line, in lower case."""
    remedy: str
    """Must hold whatever the trial's settings are. Advice that depends on them is in `remedies.py`."""
    weak: bool
    """Often the effect of something else, so a later and firmer match replaces it."""
    within: re.Pattern[str]
    """Searched for in the innermost frames, for a message that says too little alone."""
    guess: bool
    """Worth telling the reader of a log, but too unsure to stop a sweep on."""
    signal: bool
    """A notice that the run is being ended. Launchers print it as a warning, and any error says more."""


def _row(
    mode: Mode,
    *patterns: str,
    remedy: str = "",
    weak: bool = False,
    within: str = "",
    guess: bool = False,
    signal: bool = False,
) -> Signature:
    # A bounded gap keeps the search linear in a very long line.
    pattern = re.compile("|".join(patterns).replace(".*", ".{0,200}"))
    return Signature(mode, pattern, remedy, weak, re.compile(within), guess or signal, signal)


_DTYPE = r"(?:c10::|torch\.|torch\.cuda\.)?(?:half|b?float(?:16|32|64)?|double|long|int\d*|char|byte|bf16|fp16|fp32)"
_COLUMN = "text|instruction|input|output|prompt|response|completion|messages|conversations|content|role|from|value"
_OUT_OF_RANGE = (
    "A token id, label or position is outside the model's tables. Use the model's own tokenizer, resize the "
    "embeddings after adding tokens, and keep examples within the context length (`data.cutoff_len`)."
)
TOO_LONG = (
    "An example is longer than the limit. Raise the limit (`data.cutoff_len`), or truncate or leave out such examples "
    "(truncation_strategy in ms-swift)."
)
REWRITTEN_SOURCE = (
    "A library that rewrites others' source, such as Unsloth, was written for another version of them. Upgrade it and "
    "unsloth_zoo, or install the versions that it pins, and delete unsloth_compiled_cache."
)
_HANG_UP = (
    "The terminal closed, and its hang-up ended the ranks; torchrun does not survive that even under nohup. Start it "
    "in tmux or screen, or with setsid."
)
_STOPPED = (
    "The run was stopped from outside: by a person, a scheduler, or the loss of its container or machine. Find the "
    "sender in the scheduler's or the system's log, and resume from the last checkpoint."
)
UNREACHABLE = (
    "The ranks cannot reach each other. Name an interface that all the machines share in NCCL_SOCKET_IFNAME and "
    "GLOO_SOCKET_IFNAME, check MASTER_ADDR and the firewall, and try NCCL_IB_DISABLE=1. NCCL_DEBUG=INFO shows which "
    "interface was chosen."
)
# A collective library raises one general error for many causes, and prints the cause on a line of its own.
COLLECTIVE_ERROR = re.compile(
    r"[nr]ccl ?(?:unhandledcuda|system|internal|remote)?error|nccl failure|distbackenderror|error: .{0,80}\bgloo\b"
)
# A connection that is reset or closed is left out, since that is how the death of a peer looks.
NETWORK_FAULT = re.compile(
    r"no route to host|(?:network|host) is (?:unreachable|down)|connect to \S+ (?:failed|returned)|connectfullmesh"
    r"|socket\w{0,20}connect\w{0,20}: |socket creation failed|call to (?:connect|bind|ibv_\w+) (?:failed|returned)"
    r"|got completion (?:from peer|with error)|no (?:\w+ ){0,2}interface (?:was )?found|could not find .{0,20}interface"
    r"|getaddrinfo failed|name or service not known|failure in name resolution|network \w+ not found"
    r"|failed to initialize any net plugin|gloo.{0,120}connect.{0,60}(?:refused|timed out|timeout)"
)
_LIBRARY = (
    "torch|transformers|peft|trl|accelerate|datasets|bitsandbytes|deepspeed|huggingface_hub|tokenizers|numpy|pyarrow"
    "|triton|xformers|flash_attn"
)
_LOADS_MODEL = (
    r"(?:modeling_utils|tokenization_\w+|torch[/\\]serialization)\.py.*(?:load|__init__)"
    r"|[/\\](?:gguf|safetensors)[/\\]"
)
_ENDS_IN_LIBRARY = r"(?:site|dist)-packages[/\\].*(?:\n(?!.*(?:\.py\b|Cell In)).*)*\Z"

# fmt: off
SIGNATURES = (
    # Shared memory reports itself as a full disk, so it goes first.
    _row("crash", r"insufficient shared memory", r"out of shared memory", r"unable to write to file </torch_",
         r"unable to allocate shared memory", r"(?:creating|attaching to) shared memory segment",
         r"/dev/shm.*no space left", r"no space left.*/dev/shm",
         remedy="Shared memory ran out. Enlarge /dev/shm (Docker's --shm-size), or use fewer data loader workers."),
    _row("disk_full", r"no space left on device", r"quota exceeded", r"\benospc\b", r"errno (?:28|122)\]",
         r"storagefull", r"not enough (?:free )?(?:disk space|space on the disk)", r"disk is full",
         r"pytorchstreamwriter failed writing", r"inline_container.*unexpected pos \d+ vs"),
    _row("oom_host", r"defaultcpuallocator", r"cannot allocate memory", r"std::bad_alloc", r"\bmemoryerror\b",
         r"arraymemoryerror", r"arrowmemoryerror", r"paging file is too small", r"oom[-_ ]?kill(?:ed|er|\b)",
         r"out of memory: kill", r"memory cgroup out of memory", r"memory allocation of \d+ bytes failed",
         r"(?:using|used) all available ram", r"node running low on memory", r"exceeded (?:job|step) memory limit",
         r"tried to allocate more memory than is available", r"task \d+: out of memory", r"(?:m|re)alloc of size \d+"),
    _row("oom_device", r"(?:cuda|hip|xpu|npu|mps backend|gpu|musa) out of memory", r"outofmemoryerror",
         r"(?:error|failure)\b.*out of memory", r"out of device memory", r"cuda_?error_?(?:out_of_memory|memoryalloc)",
         r"(?:blas|dnn|solver|sparse)_status_alloc(?:ation)?_failed", r"out_of_device_memory",
         r"invalid buffer size: ", r"resource_exhausted.*(?:memory|allocat)", r"oom when allocating",
         r"no executable batch size found", r"modules are dispatched on the cpu or the disk",
         r"no available memory for the cache blocks", r"failed to cuda (?:calloc|malloc)",
         r"commandbuffercallbackerroroutofmemory", r"trying to offload the whole model to the disk",
         r"error: .*(?:insufficient|not enough|no or negligible) (?:gpu|device|video|cuda) memory",
         r"command buffer.*insufficient memory", r"free memory on device .* is less than",
         r"\[(?:malloc_or_wait|metal::malloc)\] (?:unable|attempting) to allocate"),
    _row("bad_model", r"error while deserializing header", r"pytorchstreamreader failed (?:reading|locating)",
         r"invalid load key, ", r"unsupported operand \d+$", r"pickle data was truncated",
         r"unable to load weights from (?:pytorch )?checkpoint", r"cloned a repository without having git-lfs",
         r"unexpected eof, expected \d+ more bytes", r"consistency check failed: file should be",
         r"no such file or directory.*-\d{5}-of-\d{5}\.(?:safetensors|bin)", r"parsefromarray\(serialized",
         r"could not parse modelproto", r"config file at .* is not a valid json file"),
    _row("bad_model", r"^oserror: \[errno 22\]", r"^eoferror",
         within=r"torch[/\\](?:serialization|_weights_only_unpickler)\.py"),
    _row("bad_model", r"badzipfile", r"eof while parsing", r"expected value at line \d+ column", r"invalid magic",
         r"magic (?:number|invalid)", r"error: .*\b(?:corrupt(?:ed)?|malformed)\b", within=_LOADS_MODEL, weak=True),
    _row("environment", r"address already in use", r"\beaddrinuse\b", r"server socket has failed to (?:listen|bind)",
         r"only one usage of each socket address",
         r"error: .*\bport\b.*(?:already in use|already allocated|another process is)",
         remedy="Another process holds the port, often a run that is still going or was left behind. Stop it, or "
                "choose a free port: --master_port for torchrun and deepspeed, --main_process_port for accelerate, "
                "or MASTER_PORT."),
    _row("environment", r"no socket interface found", r"unable to find address for: ", r"nccl.*no usable listening",
         remedy="The ranks found no network interface to talk on. Name one that `ip link` lists, as in "
                "NCCL_SOCKET_IFNAME=lo on one machine, and the same in GLOO_SOCKET_IFNAME."),
    # A damaged file starts with the same line, and says "unsupported operand" further down.
    _row("environment", r"weights only load failed", r"error: unsupported global",
         r"error: .*cannot use \W*weights_only=true", weak=True,
         remedy="From PyTorch 2.6, torch.load defaults to weights_only=True, which refuses this file. Upgrade "
                "transformers, or DeepSpeed if it is the caller. For a file that you trust, "
                "TORCH_FORCE_NO_WEIGHTS_ONLY_LOAD=1 loads it as before."),
    _row("environment", r"no_sync context manager is incompatible", r"inside no_sync context manager",
         remedy="This deepspeed is newer than the installed transformers or accelerate expects. Upgrade those two, or "
                "install deepspeed 0.15.4."),
    _row("environment", r"^nameerror: name '\w+' is not defined", within=r'File "<string>"|unsloth_compiled_cache',
         remedy=REWRITTEN_SOURCE),
    _row("unsupported", r"support faster communication broadband", r"peer access is not supported between",
         r"peer mapping resources exhausted", r"cudaerror(?:peeraccessunsupported|toomanypeers)",
         remedy="These GPUs cannot reach each other's memory. Set NCCL_P2P_DISABLE=1 and NCCL_IB_DISABLE=1."),
    _row("bad_config", r"recomputed values for the following tensors have different",
         r"a different number of tensors was saved during the original forward", r"\bcheckpointerror: ",
         r"checkpointing is (?:not |in)compatible with \.grad\(\)",
         remedy="Gradient checkpointing ran a layer again and got other tensors, as happens under ZeRO-3 with frozen "
                "weights. Switch use_reentrant in gradient_checkpointing_kwargs: ZeRO-3 needs true."),
    _row("dtype_mismatch", r"cannot flatten integer dtype tensors", r"integer parameters are unsupported",
         r"uniform .*dtype but got .*int8",
         remedy="FSDP shards only floating-point weights. Use a 4-bit base with bnb_4bit_quant_storage set to the "
                "model's own type, or no quantization. An 8-bit base cannot be sharded."),
    _row("bad_data", r"maxlengtherror", r"length of row.*larger than the max_length", remedy=TOO_LONG),
    _row("crash", r"signalexception: .*got signal: 1\b", r"closing signal sighup", remedy=_HANG_UP),
    _row("environment", r"error building extension", r"ninja: build stopped", r"ninja is required",
         r"error\b.*unable to jit load", r"\bld: cannot find -l", r"cuda_home (?:does not exist|environment variable)",
         r"fatal error: \S+\.h(?:pp)?: no such file", r"failed to find c compiler", r"invalidcxxcompiler",
         r"(?:error|exception): .*(?:installed|detected) cuda version .* (?:does not match|mismatches)",
         r"cppcompileerror", r"compiler: \S+ is not found",
         r"unsupported gnu version", r"no such file or directory: '\S*nvcc'",
         r"torch_extensions\S*\.so: cannot open shared object", r"calledprocesserror: command '\['\S*(?:gcc|ninja)'",
         remedy="A native extension did not build; the compiler's first error says what it lacks. Install a compiler, "
                "ninja, Python's headers and the whole CUDA toolkit of torch's version (torch.version.cuda), point "
                "CUDA_HOME at it, and delete ~/.cache/torch_extensions. A prebuilt wheel avoids the build."),
    _row("environment", r"driver (?:on your system is too old|version is insufficient)",
         r"driver/library version mismatch", r"unsupported display driver / cuda driver",
         remedy="The GPU driver and torch's CUDA build do not match. Update the driver and reboot, or install a torch "
                "built for the CUDA version that nvidia-smi shows."),
    _row("environment", r"error: .*cuda setup failed", r"^cuda setup failed", r"error: .*libbitsandbytes\S*: undefined",
         r"error: .*attribute 'c(?:(?:de)?quantize|get_col|int8|adam)",
         remedy="bitsandbytes did not load its CUDA library. Upgrade it, and run `python -m bitsandbytes` to see which "
                "CUDA libraries it finds."),
    _row("environment", r"error: .*seems to be not installed", r"error: .*bitsandbytes.* quantization requires",
         r"error: .*requires (?:the \S+ library|the following packages|`?\w+ ?>=)", r"packagenotfounderror: ",
         r"is required for a normal functioning of this module", r"error: .*upgrade torch to at least",
         remedy="Install the package that the message names, in the version that it asks for, into the environment "
                "that runs the training."),
    _row("environment", r"untagged enum (?:modelwrapper|pypretokenizertypewrapper)",
         r"`rope_scaling` must be a dictionary with", r"tokenizer class \w+ does not exist",
         remedy="The model's files were written for another version of transformers and tokenizers. Upgrade both."),
    _row("nonfinite", r"loss scale already at minimum", r"minimum loss scale reached", r"returned nan values in its",
         r"probability tensor contains either", r"total norm of order .* is non-finite",
         r"unexpected result (?:nan|inf)", r"found (?:nan|inf) in", r"floatingpointerror",
         r"input contains (?:nan|infinity)",
         r"(?:error|exception): .*\b(?:loss|grad\w*|logits|weights)\b.*\b(?:nan|non-?finite|not finite)\b",
         r"(?:error|exception): .*\b(?:nan|inf|non-?finite)\b.*\b(?:loss|gradients?|detected|encountered)\b",
         r"\bloss (?:is|became|has become) (?:nan|inf|non-?finite)\b", r"\bnan loss (?:detected|encountered)",
         r"inf/nan detected", r"detected inf/nan", r"cannot convert float (?:nan|infinity) to integer",
         r"to satisfy the constraint.*found invalid values"),
    _row("no_gradient", r"does not require grad and does not have a grad_fn", r"no inf checks were recorded",
         r"optimizer got an empty parameter list", r"none of output has requires_grad=true",
         r"doesn't have any parameter that requires a gradient", r"cannot perform fine-tuning on purely quantized",
         r"(?:error|exception): .*no trainable param", r"one of the differentiated tensors does not require grad",
         r"^trainable params: 0 ", r"number of trainable parameters = 0$"),
    _row("device_mismatch", r"expected all tensors to be on the same device", r"found at least two devices",
         r"expected an? '\w+' device type for generator", r"on a different device than the one you're training on",
         r"can't train a model that has been loaded (?:with `?device_map|in .*(?:multiple devices|offload))",
         r"indices should be either on cpu or on the same device", r"cannot copy out of meta tensor",
         r"(?:is on|cannot be called on) (?:the )?meta (?:device|tensors)",
         r"placeholder storage has not been allocated", r"module must have its parameters and buffers on device",
         r"is not on the expected device", r"(?:need to|must|expected to) be on the same (?:device|gpu)",
         r"expected device \S+ but got", r"expected (?:object of device type|tensor to have \w+ backend)",
         r"is on \w+(?::\d+)?, (?:but expected|different from)",
         r"input type \((?:torch\.(?:cuda\.)?\w+tensor\) and weight type \(mps|mps\w+\) and weight type \(torch)",
         r"input type \(torch\.\w+tensor\) and weight type \(torch\.cuda",
         r"can't convert \S+ device type tensor to numpy",
         r"input type \(torch\.cuda\.\w+\) and weight type \(torch\.\w+tensor\)", r"cannot be accessed from triton",
         r"tensors must be cuda and dense", r"cannot pin '?torch\.cuda", r"must be (?:on cuda|a cuda tensor)",
         r"can't move a model that has some modules offloaded",
         r"tensors of the same index must be on the same device"),
    _row("dtype_mismatch", r"expected scalar type \w+ but found", r"attempting to unscale (?:fp16|bf16) gradients",
         r"non_finite_check_and_unscale\S* not implemented",
         r"(?:must|to|should) have the same (?:dtype|type|scalar type)", r"found dtype \w+ but expected",
         r"input type \(.*\) and (?:weight|bias) type \(.*\) should be the same",
         r"flash_?attention only supports? fp16 and bf16", r"source and destination dtypes match",
         r"result type \w+ can't be cast to", r"expected (?:\w+ )?dtype .* but (?:got|found)", r"mixed dtype \(cpu\)",
         r"uniform .*dtype but got", r"expected (?:object of|tensor for argument .*) scalar type",
         r"only tensors of floating point .*dtype can require gradients", r"expected attn_mask dtype",
         r"invalid dtype for bias", r"output tensor must have the same type", r"both operands must be same dtype",
         rf"{_DTYPE} != {_DTYPE}", r"attempting to assign a gradient with dtype",
         r"(?:error|exception): .*dtype mismatch", r"value cannot be converted to type \S+ without overflow",
         r"model is in \w+ precision but you want to use"),
    _row("unsupported", r"no attribute '?int[48]weight\w+", r"w8a16linear\w*backward returned an incorrect number",
         remedy="This checkpoint's own quantization kernels do not work on this device. Load the unquantized "
                "checkpoint (`model.name`), and quantize it with bitsandbytes (`model.quantization`) if it must "
                "shrink."),
    _row("unsupported", r"no kernel image is available", r"invalid device function",
         r"(?:doesn't|does not) support bf(?:loat)?16",
         r"(?:b?float16|bf16|fp16|float64|fp8\w*) .*(?:(?:not|only) supported|only be used on|requires a gpu)",
         r"not implemented for '(?:half|bfloat16|float8\w*)'", r"only supports? (?:ampere|hopper|turing|sm\w+)",
         r"requires (?:an? )?(?:ampere|\.target sm_|compute capability|sm_?\d+)", r"a gpu is needed for",
         r"no gpu found", r"not (?:compiled|linked) with (?:cuda|xpu|support for)",
         r"no (?:cuda|hip) gpus are available", r"found no nvidia driver",
         r"unsupported (?:ptx version|gpu architecture|toolchain)",
         r"not (?:currently )?(?:implemented|supported) (?:for|on) (?:the )?(?:mps|cpu|xpu|windows)",
         r"could not run '.*' with arguments from the '\w+' backend",
         r"(?:blas|dnn)_status_(?:not_supported|arch_mismatch)", r"cuda is required but not available",
         r"no operator found for `?memory_efficient", r"no available kernel", r"cublaslt ran into an error",
         r"does not support (?:flash ?attention|gradient checkpointing|an attention impl)",
         r"flash_?attention.*cannot be used", r"bitsandbytes.*compiled without gpu",
         r"mps framework doesn't support", r"--tf32 requires", r"doesn't have nccl built in",
         r"out of resource: shared memory", r"does not recognize this architecture", r"error:? named symbol not found",
         r"is_sm\d+.* to be true", r"deserialize object on a cuda device",
         r"mixed precision .*(?:requires a gpu|can only be used on)",
         r"cannot find any torch accelerator", r"only works on nvidia"),
    _row("bad_config", r"target modules? .*(?:not found|is not supported)", r"no modules were targeted",
         r"please specify `?target_modules", r"not found in the base model",
         r"only the following modules are supported",
         remedy="Choose adapter targets among the linear layers that this model has (`adapter.targets` in a spec); "
                "printing the model lists their names."),
    _row("bad_config", r"no attribute '?prefix_encoder",
         remedy="The model was built without its prefix. Give the loader the prefix length that training used "
                "(pre_seq_len; `adapter.prefix_len` in a spec), or load an adapter from `finesweep export`, which "
                "carries it."),
    _row("bad_config", r"size mismatch for \S+: copying a param", r"error\(s\) in loading state_dict",
         r"trying to set a tensor of shape", r"ignore_mismatched_sizes", r"loaded state dict (?:contains|has) a",
         remedy="The saved weights do not fit this model. Use the base model (`model.name`), vocabulary size and "
                "adapter settings that the checkpoint (`adapter.init_from`) was trained with."),
    _row("bad_config", r"is not a local folder and is not a valid model",
         r"repo id must (?:be in the form|use alphanumeric)",
         r"(?:repositorynotfound|revisionnotfound|gatedrepo|hfvalidation)error", r"trying to access a gated repo",
         r"does not appear to have a file named",
         r"can't (?:find|load) .*(?:adapter_config|tokenizer for|configuration of)", r"error no file named",
         r"unrecognized (?:model in|configuration class)", r"incorrect path_or_model_id",
         remedy="Check the model's id or folder (`model.name` in a spec) and its revision. A gated or private model "
                "needs `hf auth login`."),
    _row("bad_config", r"error: .*trust_remote_code", r"contains custom code which must be executed",
         r"`trust_remote_code=true` to",
         remedy="This model runs its own Python code. Read that code, then allow it (`model.trust_remote_code` in a "
                "spec)."),
    _row("bad_config", r"expected to have finished reduction",
         remedy="Some trainable weights took no part in the loss, which DistributedDataParallel refuses. Keep the "
                "adapter off parts that are frozen or unused (`adapter.targets`), or allow it with "
                "find_unused_parameters=True."),
    _row("bad_config", r"expected to mark a variable ready only once",
         remedy="Reentrant gradient checkpointing clashes with DistributedDataParallel. Pass use_reentrant=False, or "
                "find_unused_parameters=False."),
    _row("bad_config", r"arguments are not used by the hfargumentparser", r"some keys are not used by",
         r"error: unrecognized arguments", r"error: (?:the following arguments are required|argument --?\S+: )",
         r"does not have a padding token", r"if no padding token is defined", r"chat_template is not set",
         r"template \S+ does not exist", r"invalid device ordinal",
         r"invalid (?:learning rate|epsilon|beta|momentum|weight_decay)", r"check batch related parameters",
         r"deepspeed config values that mismatch", r"load_best_model_at_end requires", r"at most one of fp16 and bf16",
         r"`r` should be a positive integer", r"no valid checkpoint found", r"can't find a valid checkpoint",
         r"max_steps must be (?:set|specified)", r"requires an eval_dataset", r"evaluation requires an",
         r"undefined dataset",
         r"duplicate gpu detected", r"output directory .*already exists and is not empty",
         r"could not find the transformer layer class", r"can't pass `?load_in_[48]bit",
         r"is not a valid \w+, please select one of", r"must be (?:evenly )?divisible by"),
    _row("environment", r"\b(?:import|modulenotfound)error: ", r"error: failed to import ",
         r"(?:error|exception): .*(?:undefined symbol|cannot open shared object file|dll load failed)",
         r"error: dlopen\(.*(?:symbol not found|library not loaded)",
         r"version `glibc(?:xx)?_[\d.]+' not found", r"numpy\.dtype size changed", r"error: numpy is not available",
         r"operator torchvision::nms does not exist", r"descriptors cannot (?:not )?be created directly",
         rf"attributeerror: (?:partially initialized )?module '(?:{_LIBRARY})\b\S*' has no attribute"),
    _row("bad_data", r"srcindex < srcselectdimsize", r"index out of range in self", r"t >= 0 && t < n_classes",
         r"target -?\d+ is out of bounds", r"assertion .*index out of bounds", r"cur_target >= 0",
         r"piece id is out of range", r"out of range integral type conversion",
         remedy=_OUT_OF_RANGE),
    _row("bad_data", r"all (?:the )?labels .*-100", r"cannot find (?:valid|sufficient) samples",
         r"num_samples should be a positive", r"unable to create tensor", r"expected sequence of length \d+ at dim",
         r"stack expects each tensor to be equal size", r"dataset(?:generation|generationcast|notfound)error",
         r"emptydataseterror", r"arrow(?:invalid|typeerror)", r"error occurred while generating the dataset",
         r"invalid key: \d+ is out of bounds", r"error tokenizing data", r"did not return a loss from the inputs",
         r"no columns in the dataset match", r"you should supply an encoding",
         r"expected input batch_size \(\d+\) to match target", r"textencodeinput must be",
         r"text input must (?:be )?of type", r"roles must alternate", r"system role not supported",
         r"cannot reshape tensor of 0 elements", r"couldn't cast",
         r"error: .*column.*(?:not in the dataset|doesn't exist)",
         r"error: .*(?:dataset|train set) (?:is|will be) empty", r"not (?:to )?be a single sample in your",
         r"image features and image tokens do not match", r"error: .*could not find (?:response|instruction) key",
         r"error: .*longer than .*max(?:imum)?[ _]"),
    _row("timeout", r"due to time limit", r"walltime .*exceeded", r"term_runlimit",
         remedy="The job reached its scheduler's time limit. Ask for more time (--time in Slurm), and resume from the "
                "last checkpoint. If the output had stopped long before, the job hung there."),
    _row("timeout", r"deadlineexceeded"),
    # These are often the effect of an error above.
    _row("timeout", r"collective operation time(?:d )?out", r"watchdog (?:got stuck|timeout)", r"socket timeout",
         r"timed out (?:waiting|initializing|after)", r"wait timeout after", r"rendezvoustimeout", r"monitoredbarrier",
         r"ran for \d+ milliseconds before timing out", r"launch timed out", r"timeout(?:error|expired)\b",
         r"read timed out", weak=True),
    _row("oom_host", r"(?:^|[-:\]] )killed\b[:\s\d.]*$", r"\d killed(?:\s|$)", r"signals?[.: ]+sigkill", r"signal 9\b",
         r"signal: killed", r"(?:exit|return)(?:ed)?(?: with)? ?(?:code|status)\W{1,5}(?:-9|137)\b",
         r"task \d+: killed", r"^zsh: killed", weak=True,
         remedy="The process was killed from outside, which nearly always means that RAM ran out; `dmesg` or the "
                "scheduler's report confirms it. Free or add RAM, or load a smaller model (`model.name`) or fewer "
                "copies."),
    _row("crash", r"signalexception: .*got signal: 15\b", r"failed \(exitcode: -15\)",
         r"exits with return code = -15\b", r"\*\*\* (?:job|step) \S+ on \S+ cancelled at",
         remedy=_STOPPED, weak=True, guess=True),
    _row("bad_data", r"device-side assert triggered", remedy=_OUT_OF_RANGE, weak=True),
    _row("bad_data", r"size of tensor a \(\d+\) must match the size of tensor b",
         r"expanded size of the tensor \(\d+\) must match", r"jsondecodeerror", r"unicodedecodeerror",
         rf"keyerror: ['\"](?:{_COLUMN}|input_ids|labels?|question|answer|chosen|rejected|train|validation|test)['\"]",
         weak=True),
    _row("crash", r"illegal (?:memory access|instruction)", r"segmentation fault", r"\bsegfault", r"bus error",
         r"core dumped", r"\bsig(?:segv|bus|abrt|ill|fpe)\b", r"fatal python error", r"windows fatal exception",
         r"0xc0000005",
         r"(?:exit|return)(?:ed)?(?: with)? ?(?:code|status)\W{1,5}(?:-(?:4|6|7|8|11)|13[24569]|3221225477)\b",
         r"unspecified launch failure", r"misaligned address", r"uncorrectable (?:ecc|nvlink)", r"fallen off the bus",
         r"double free or corruption", r"(?:free|malloc|munmap_chunk)\(\): (?:invalid|corrupted)",
         r"memory access fault by gpu", r"(?:blas|dnn)_status_(?:execution_failed|internal_error)",
         r"cuda error: unknown error", r"^aborted$", r"nccl(?:unhandledcuda|system|internal| )error",
         r"floating point exception", r"internal assert failed", weak=True),
    # One library calls another in a way that its version does not know.
    _row("environment", r"typeerror: .*(?:unexpected keyword argument|takes .* positional arguments? but)",
         r"typeerror: .*missing \d+ required positional",
         r"attributeerror: '(?!(?:nonetype|str|list|dict|tuple|int|float|bool|tensor)')\w+' object has no attribute",
         within=_ENDS_IN_LIBRARY, weak=True, guess=True),
    _row("environment", r"'adamw?' object has no attribute '(?:train|eval)'", r"unscale_\(\) has already been called",
         remedy="Some pairs of transformers and accelerate releases do this. Upgrade both together, or install the "
                "versions that the project pins.", weak=True, guess=True),
    _row("bad_config", r"__init__\(\) got an unexpected keyword argument",
         r"validation errors? for \w*(?:config|arguments)",
         r"valueerror: .*(?:incompatible with|not compatible with|mutually exclusive|cannot be used (?:together|with))",
         weak=True),
    _row("crash", r"received (?:1|signals\.sighup) death signal", r"(?:closing signal|received) sighup",
         r"^hangup(?:: 1)?$", r"\d hangup(?:  |$)", remedy=_HANG_UP, signal=True),
    _row("crash", r"received \S+ death signal", r"(?:received|caught) (?:signal:? )?(?:signals\.)?sigterm",
         r"sigterm received", r"^terminated(?:: 15)?$", r"(?:\d|\]\+ ) terminated(?:  |$)", r"^zsh: terminated",
         r"tasks? [\d,-]+: terminated", r"(?:terminated by|exited on|forwarding) signal (?:15|sigterm)\b",
         r"exit(?:ed)?(?: with)?(?: exit)? ?(?:code|status)\W{1,5}143\b", remedy=_STOPPED, signal=True),
    _row("crash", r"sending process \d+ closing signal", r"killing subprocess \d+",
         r"terminating process \d+ via signal", r"forcefully terminating all other processes",
         r"unable to shutdown process \d+",
         remedy="The launcher ended its workers: either one of them died, or the launcher was itself told to stop. "
                "Read each rank's own output (torchrun's --tee 3), and look in `dmesg` for a lack of RAM.",
         signal=True),
)
# fmt: on
