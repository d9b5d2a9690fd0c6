"""What a log says of its own settings, in a command line, a config dump or a library's notices."""

import re
from dataclasses import dataclass, field
from functools import cache
from typing import Literal

from engine.failures.sieve import sieve

Tool = Literal["LLaMA-Factory", "Axolotl", "Trainer"]

# Our key, where we have one, and the names that other programs use.
_NUMBERS = {
    "execution.micro_batch_size": "per_device_train_batch_size micro_batch_size train_micro_batch_size_per_gpu",
    "eval_batch_size": "per_device_eval_batch_size eval_batch_size",
    "data.cutoff_len": "cutoff_len sequence_len sequence_length seq_len seq_length max_seq_len max_seq_length max_len "
    "max_length model_max_length block_size",
    "optimizer.lr": "learning_rate lr",
    "optimizer.eps": "adam_epsilon",
    "optimizer.warmup": "warmup_ratio warmup_steps num_warmup_steps",
    "optimizer.max_grad_norm": "max_grad_norm",
    "vocabulary": "vocab_size padded_vocab_size",
    "heads": "num_attention_heads",
    "workers": "dataloader_num_workers",
}
_KEYS = {name: key for key, names in _NUMBERS.items() for name in names.split()}
# Outside a command line, these name a tokenizer's limit and the schedule's current learning rate.
_FLAGS_ONLY = ("model_max_length", "lr")
_SHORTEST = 32  # A model's config has a max_length of 20, which is for generation.
_PAIR = re.compile(
    rf"(?:(?P<flag>--)|(?<![\w/.-]))(?P<name>{'|'.join(name.replace('_', '[_-]') for name in _KEYS)})"
    r"""(?(flag)['",= ]{1,9}|['"]? {0,40}(?:[:=]|\.{3,60}) {0,9}['"]?)"""
    r"(?P<value>\d{1,9}(?:\.\d{1,20})?(?:e[-+]?\d{1,2})?)(?![\w.])"
)
_IS = r"""['"]?(?: {0,9}[:=,] {0,9}| {1,9})['"]?"""
_MODEL = re.compile(
    rf"\b(?:_name_or_path|model_name_or_path|base_model|model_name|model_id){_IS}([\w./\\:~-]{{3,300}})"
)
_LOGGED_LEARNING_RATE = re.compile(
    r"""\b(?:learning[_ ]rate|lr)['"]?(?: ?[:=] {0,9}| {1,9})['"]?"""
    r"(\d{1,30}(?:\.\d{1,30})?(?:e[-+]?\d{1,2})?)(?![\w./%])"
)
_BATCH_NOTICE = re.compile(r"batch size per device = (\d{1,9})")  # Trainer's, and Unsloth's banner
_VERSION = re.compile(
    r"(?<![\w/.-])(torch|pytorch|transformers|peft|trl|accelerate|deepspeed|bitsandbytes|unsloth|llamafactory|axolotl"
    r"|ms-swift|vllm|xformers|triton|nccl)`?(?:[ _]version)?[\"']?(?: {0,40}[:=]{1,2} {0,9}| {1,40})[\"']?v?"
    r"(\d{1,4}\.\d{1,3}\.\d{1,3})"
)

_COLUMNS: tuple[Tool, ...] = ("LLaMA-Factory", "Axolotl", "Trainer")
# Trainer's column includes what is given to TRL, peft and from_pretrained.
_SPELLINGS = {
    "execution.micro_batch_size": ("per_device_train_batch_size", "micro_batch_size", "per_device_train_batch_size"),
    "execution.checkpointing": (
        "disable_gradient_checkpointing: false",
        "gradient_checkpointing: true",
        "gradient_checkpointing=True",
    ),
    "data.cutoff_len": ("cutoff_len", "sequence_len", "max_length"),
    "model.name": ("model_name_or_path", "base_model", "model_name_or_path"),
    "model.trust_remote_code": ("trust_remote_code: true", "trust_remote_code: true", "trust_remote_code=True"),
    "model.precision: bf16": ("bf16: true", "bf16: true", "bf16=True"),
    "model.precision: fp16": ("fp16: true", "fp16: true", "fp16=True"),
    "model.quantization": ("quantization_bit", "load_in_4bit", "quantization_config"),
    "model.quantization: nf4": ("quantization_bit: 4", "adapter: qlora, load_in_4bit: true", "load_in_4bit=True"),
    "adapter.method": ("finetuning_type: lora", "adapter: lora", "peft_config"),
    "adapter.targets": ("lora_target", "lora_target_modules", "target_modules"),
    "adapter.init_from": ("adapter_name_or_path", "lora_model_dir", None),
    "optimizer.name": ("optim", "optimizer", "optim"),
    "optimizer.lr": ("learning_rate",) * 3,
    "optimizer.eps: 1e-4": ("adam_epsilon: 1.0e-4", "adam_epsilon: 1.0e-4", "adam_epsilon=1e-4"),
    "optimizer.warmup": ("warmup_steps",) * 3,
    "optimizer.max_grad_norm": ("max_grad_norm",) * 3,
    "limits.stall_time": ("ddp_timeout",) * 3,
    # These have no key of ours, because finesweep always does them.
    "fused loss": ("enable_liger_kernel: true", "liger_fused_linear_cross_entropy: true", "use_liger_kernel=True"),
    "fused attention": ("flash_attn: fa2", "flash_attention: true", 'attn_implementation="sdpa"'),
    "eval_batch_size": ("per_device_eval_batch_size", "eval_batch_size", "per_device_eval_batch_size"),
}
_OUR_KEY = re.compile(r"`((?!command\.|search\.)\w+\.\w+(?:: [^`]+)?)`(?: in a spec)?")


def _on(*names: str) -> str:
    """Return a pattern for a bare flag, or a name that is given as true."""
    name = f"(?:{'|'.join(names)})"
    return rf"--{name}(?![\w-])(?!{_IS}(?:false|no|0)\b)|(?<!\w){name}{_IS}true\b"


_FACTS = {
    "LLaMA-Factory": r"llama-?factory|llmtuner|finetuning_type|quantization_bit|lora_target\b",
    "Axolotl": r"axolotl|\bsequence_len\b",
    "Trainer": r"trainer\.py|trainingarguments|sftconfig|\*{5} running training|per_device_train_batch_size"
    r"|\bswift (?:sft|rlhf|pt)\b|\[info:swift\]|\btrl (?:sft|dpo|grpo|kto)\b|==\(\(====\)\)==",
    "4-bit": _on("load_in_4bit", "q_?lora", "use_int4") + rf"|(?:quantization_bit|--bits){_IS}4\b|adapter{_IS}qlora"
    rf"|quantiz\w{{1,9}}{_IS}(?:bnb\.)?[nf][fp]4|quantizing model to 4|dequantize_(?:4bit|[nf][fp]4)|matmul_?4bit"
    r"|linear4bit|quantizer_bnb_4bit|\w-(?:bnb-4bit|int4|gptq|awq)\b",
    "8-bit": _on("load_in_8bit") + rf"|(?:quantization_bit|--bits){_IS}8\b|quantizing model to 8|matmul8bit",
    "bf16": _on("bf16", "pure_bf16") + rf"|(?:precision|compute dtype){_IS}(?:bf16|torch\.bfloat16)",
    "fp16": _on("fp16") + rf"|(?:precision|compute dtype){_IS}(?:fp16|torch\.float16)",
    "no bf16": r"\b(?:tesla |nvidia )t4\b|\b[vp]100s?\b|\brtx ?20[678]0|\bgtx ?1\d{3}|bfloat16 = false",
    "fp32 adapter": r"upcasting trainable params to float32",
    "checkpointing": _on("gradient_checkpointing") + r"|gradient checkpointing enabled|utils[/\\]checkpoint\.py"
    rf"|use_gradient_checkpointing{_IS}(?:true|unsloth)|is incompatible with gradient checkpointing"
    r"|will smartly offload gradients",
    "checkpointing disabled": _on("disable_gradient_checkpointing"),
    "fused loss": _on("(?:enable|use)_liger_kernel", "liger_fused_linear_cross_entropy", "cut_cross_entropy"),
    "fused attention": _on("flash_attention") + rf"|(?:attn_implementation|flash_attn){_IS}(?:flash|fa2|sdpa)",
    "all weights": rf"finetuning_type{_IS}full|fine-tuning method: full|trainable%: 100",
    "deepspeed": rf"--deepspeed|deepspeed{_IS}\S{{1,200}}\.json|deepspeed[/\\]runtime|deepspeed info",
    "sharded": r"zero_?3|\bz3|stage_?3|--fsdp|full_shard|distributed[/\\]fsdp|device_map\W{1,4}auto",
    "launcher": r"torchrun|accelerate launch|^deepspeed |distributed[/\\.](?:run|launch|elastic)",
    "evaluating": r"in (?:trainer\.)?(?:evaluation_loop|prediction_step)",
    "gathering": r"nested_concat|torch_pad_and_concatenate",
    "sgd": r"\bsgd\b",
    # These work out their own step size, and take a learning rate of 1.
    "own step size": r"prodigy|d-?adapt|adadelta",
    "history": r'"log_history"',
}
_FACT_PATTERNS = {fact: re.compile(pattern) for fact, pattern in _FACTS.items()}
# Comments and complaints name settings that are not in force.
_NOT_A_SETTING = re.compile(r"^\s*#|(?:error|exception): |\b(?:please|consider|try|you can) ")
_TOOLS: tuple[Tool, ...] = ("LLaMA-Factory", "Axolotl", "Trainer")


@cache
def _setting_sieve() -> re.Pattern[str]:
    return sieve([_VERSION, _MODEL, _BATCH_NOTICE, _PAIR, *_FACT_PATTERNS.values()])


@dataclass(frozen=True)
class Number:
    name: str | None
    """As the log spells it."""
    value: float


@dataclass
class Settings:
    numbers: dict[str, Number] = field(default_factory=dict)
    facts: set[str] = field(default_factory=set)
    model: str = ""
    versions: dict[str, str] = field(default_factory=dict)
    highest_logged_learning_rate: float = 0.0
    own_words: bool = False
    """The advice is for a `command`, to which finesweep's keys mean nothing."""

    def add(self, line: str) -> None:
        line = line.lower()
        if not _setting_sieve().search(line):
            return
        for library, version in _VERSION.findall(line):
            self.versions.setdefault(library, version)
        if _NOT_A_SETTING.search(line):
            return
        self.facts |= {fact for fact, pattern in _FACT_PATTERNS.items() if pattern.search(line)}
        if not self.model:
            model = _MODEL.search(line)
            if model:
                self.model = model[1]
        batch = _BATCH_NOTICE.search(line)
        if batch:
            self.numbers.setdefault("execution.micro_batch_size", Number(None, float(batch[1])))
        for pair in _PAIR.finditer(line):
            name = pair["name"]
            value = float(pair["value"])
            key = _KEYS[name.replace("-", "_")]
            if not pair["flag"] and (name in _FLAGS_ONLY or "history" in self.facts):
                continue
            if key == "data.cutoff_len" and value < _SHORTEST:
                continue
            # A dump gives the warm-up both as a ratio and in steps, one of them 0.
            if pair["flag"] or not self.value(key):
                self.numbers[key] = Number(name, value)

    def value(self, key: str) -> float | None:
        return self.numbers[key].value if key in self.numbers else None

    def over(self, other: "Settings") -> "Settings":
        """Return these settings, with their gaps filled from the other."""
        return Settings(
            numbers=other.numbers | self.numbers,
            facts=self.facts | other.facts,
            model=self.model or other.model,
            versions=other.versions | self.versions,
            highest_logged_learning_rate=self.highest_logged_learning_rate or other.highest_logged_learning_rate,
            own_words=self.own_words or other.own_words,
        )

    def add_entry(self, line: str) -> None:
        """Read the schedule's present learning rate from a line with a loss."""
        logged = _LOGGED_LEARNING_RATE.search(line.lower())
        if logged:
            self.highest_logged_learning_rate = max(self.highest_logged_learning_rate, float(logged[1]))

    @property
    def learning_rate(self) -> float:
        """The peak learning rate as far as the log shows it, or 0."""
        return self.value("optimizer.lr") or self.highest_logged_learning_rate

    @property
    def tool(self) -> Tool | None:
        return next((tool for tool in _TOOLS if tool in self.facts), None)

    @property
    def checkpoints(self) -> bool:
        """Whether gradient checkpointing is on. LLaMA-Factory has it on unless told otherwise."""
        if self.tool == "LLaMA-Factory":
            return "checkpointing disabled" not in self.facts
        return "checkpointing" in self.facts


def _their_name(setting: str, settings: Settings) -> str | None:
    stated = settings.numbers.get(setting)
    if stated and stated.name:
        return stated.name
    if settings.tool and setting in _SPELLINGS:
        return _SPELLINGS[setting][_COLUMNS.index(settings.tool)]
    return None


def aside(setting: str, settings: Settings) -> str:
    """Return the tool's name in brackets, for a setting that we do not have."""
    name = _their_name(setting, settings)
    return f" (`{name}`)" if name else ""


def respell(advice: str, settings: Settings) -> str:
    """Put the tool's name and the log's value before each of our keys."""

    def both(ours: re.Match[str]) -> str:
        name = _their_name(ours[1], settings)
        value = settings.value(ours[1])
        now = "" if value is None else f", now {value:.10g}"
        if settings.own_words:
            return f"`{name}`{now}" if name else ""
        return f"`{name}`{now}; `{ours[1]}` in a spec" if name else ours[0]

    respelled = _OUR_KEY.sub(both, advice)
    return re.sub(r" \([, ]*\)", "", respelled) if settings.own_words else respelled
