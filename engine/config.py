"""Every setting of a trial, defined once. The spec, `--set`, the JSON Schema and the reference derive from here."""

import math
import re
from collections.abc import Mapping
from dataclasses import dataclass
from datetime import date
from typing import Annotated, Any, Literal, Self

from pydantic import AfterValidator, BaseModel, ConfigDict, Field, PositiveInt, model_validator
from pydantic.json_schema import SkipJsonSchema

from engine.units import parse_bytes, parse_seconds


def _size(text: str) -> str:
    parse_bytes(text)
    return text


def _duration(value: str | float) -> str | float:
    parse_seconds(value)
    return value


def _variables(options: dict[str, Any]) -> dict[str, Any] | None:
    for name in options:
        if not name.isidentifier() or name in ("messages", "tools", "add_generation_prompt"):
            raise ValueError(f"{name!r} cannot be an option of a chat template")
    return dict(sorted(options.items())) or None


def is_template_text(value: str) -> bool:
    """Tell a `model.chat_template` that is written out from a path or a Hub id."""
    return "{{" in value or "{%" in value


Size = Annotated[str, AfterValidator(_size)]
Duration = Annotated[float | str, AfterValidator(_duration)]
Precision = Literal["fp32", "bf16", "fp16"]
Quantization = Literal["none", "int8", "nf4", "fp4"]
Checkpointing = Literal["none", "recompute", "offload"]
Compile = Literal["none", "graphs", "full"]
LossName = Literal["sft", "dpo", "orpo", "simpo", "kto"]
Takes = Literal["good", "pairs", "all"]
# What each loss learns from: the good answers alone, only pairs, or every answer.
TAKES: dict[LossName, Takes] = {"sft": "good", "dpo": "pairs", "orpo": "pairs", "simpo": "pairs", "kto": "all"}
FEWEST_NEW_TOKENS = 128
TEMPLATE_KEYS = ("prompt", "response", "system")


class Section(BaseModel):
    model_config = ConfigDict(frozen=True, extra="forbid", allow_inf_nan=False, use_attribute_docstrings=True)


class ModelConfig(Section):
    name: str = Field(min_length=1)
    """A Hub id, or a folder."""
    revision: str | None = None
    """A Hub branch, tag or commit. Resolved to a commit when the sweep is created."""
    trust_remote_code: bool = False
    """Allow the model's repository to run its own Python code."""
    precision: Literal["auto", Precision] = "auto"
    """`auto` is fp32 on a CPU, else bf16 where it is native, else fp16."""
    quantization: Quantization = "none"
    """A checkpoint that is already quantized keeps its own."""
    int8_threshold: float = Field(6.0, ge=0)
    """Input columns with a value above this skip int8. 0 quantizes them all."""
    chat_template: str | None = Field(None, min_length=1)
    """A Jinja file, a model whose template to borrow, or the template's text. Trials store the text."""
    template_options: Annotated[dict[str, bool | int | float | str], AfterValidator(_variables)] | None = None
    """Variables of the chat template, as `{enable_thinking: false}`, for training and generation alike."""
    template_date: date | None = None
    """What the chat template prints as today. Resolved when the sweep is created, if the template prints it."""

    tokens: SkipJsonSchema[tuple[str, ...]] = Field((), exclude=True)
    """Not a setting: a trial's `adapter.train_tokens`, which decide what tokenizer and rows the model has."""

    def __hash__(self) -> int:
        return hash((self.name, self.revision, self.precision, self.quantization))


class SourceOptions(Section):
    columns: dict[str, str] = {}
    """Reads a column under another name, as `{instruction: my_question}`. An empty value hides that name."""
    roles: dict[str, str] = {}
    """Reads a speaker as another role, as `{customer: user}`."""
    prompt: str | None = None
    """Takes the place of `data.prompt` for this source."""
    response: str | None = None
    """Takes the place of `data.response` for this source."""
    system: str | None = None
    """Takes the place of `data.system` for this source."""

    @property
    def templates(self) -> dict[str, str]:
        return self.model_dump(include=set(TEMPLATE_KEYS), exclude_none=True)


class FileSource(SourceOptions):
    path: str
    """A file, folder or glob."""
    header: Annotated[tuple[str, ...], Field(min_length=1)] | None = None
    """The names of the columns of a table whose first row is already data."""
    sheet: str | None = None
    """The sheet to read, where a workbook has several."""


class HubSource(SourceOptions):
    hub: str
    """A data set's Hub id."""
    config: str | None = None
    split: str = "train"
    revision: str | None = None
    """A branch, tag or commit. Resolved to a commit when the sweep is created."""


class MixedFile(FileSource):
    share: float = Field(0, ge=0, lt=1)
    """Its share of the examples in training."""


class MixedHub(HubSource):
    share: float = Field(0, ge=0, lt=1)
    """Its share of the examples in training."""


def share_key(name: str) -> str:
    return f"data.mix.{name}.share"


def mixed_name(key: str) -> str | None:
    """Return NAME if the key is `data.mix.NAME.share`."""
    found = re.fullmatch(r"data\.mix\.([\w-]+)\.share", key)
    return found[1] if found else None


def _mix_names(mix: dict[str, MixedFile | MixedHub]) -> dict[str, MixedFile | MixedHub]:
    for name in mix:
        if not mixed_name(share_key(name)):
            raise ValueError(f"{name!r} cannot name a source; use letters, digits, _ and -")
    return mix


Source = str | FileSource | HubSource
Sources = Source | Annotated[tuple[Source, ...], Field(min_length=1)]


def each_source(sources: Sources) -> list[FileSource | HubSource]:
    listed = sources if isinstance(sources, tuple) else (sources,)
    return [FileSource(path=source) if isinstance(source, str) else source for source in listed]


class DataConfig(Section):
    train: Sources
    """A file, folder, glob, `{path: P, columns: C, roles: R}`, `{hub: ID, config: C, split: S}`, or a list of them."""
    eval: Literal["none"] | Annotated[float, Field(gt=0, lt=1)] | Sources = Field(0.1, union_mode="left_to_right")
    """The held-out data: a share of `train`, sources like `train`, or `none`, which scores nothing."""
    test: Sources | None = None
    """Like `train`. The search never sees it: the whole of it is scored once, on the winner."""
    retain: Sources | None = None
    """Like `train`, but read by its own shape, without the templates. Gives each trial a `retain_loss`."""
    mix: Annotated[dict[str, MixedFile | MixedHub], AfterValidator(_mix_names)] = {}
    """Sources to train on too, as `{NAME: {path: P, share: S}}`. `data.mix.NAME.share` can be swept."""
    prompt: str | None = None
    """The user's turn, with `{column}` for a column's text. Known shapes need no templates."""
    response: str | None = None
    """The answer to train on, as a template."""
    system: str | None = None
    """The system prompt, as a template."""
    group_by: str | None = Field(None, min_length=1)
    """A column. Rows that share its value count as the same example: in the split, in overlaps and in intervals."""
    encoding: str = "utf-8"
    """The encoding of the data files."""
    cutoff_len: int = Field(1024, ge=8)
    """The most tokens in a training example."""
    eval_cutoff_len: int | None = Field(None, ge=8)
    """The most tokens in a held-out example. Defaults to the largest `cutoff_len` in the space."""
    max_train_examples: PositiveInt | None = None
    """Train on a sample of this many from `train`."""
    max_eval_examples: PositiveInt | None = None
    """Score a sample of this many. A held-out share is capped at 256 unless this is set."""
    seed: int = Field(0, ge=0)
    """Decides the split and the samples."""

    @property
    def eval_cutoff(self) -> int:
        return self.eval_cutoff_len or self.cutoff_len

    @property
    def shares(self) -> dict[str, float]:
        return {name: source.share for name, source in self.mix.items()}

    def templates_of(self, source: SourceOptions) -> dict[str, str]:
        """Return the column templates that read this source. Its own override those of `data`."""
        return self.model_dump(include=set(TEMPLATE_KEYS), exclude_none=True) | source.templates

    @property
    def prompt_templates(self) -> dict[str, str]:
        """The templates that a new prompt goes through: those of the first training source that has any."""
        return next(filter(None, map(self.templates_of, each_source(self.train))), {})


@dataclass(frozen=True)
class AdapterMethod:
    """What the rest of the code needs to know about an `adapter.method`."""

    description: str
    adapts_layers: bool
    """It adds low-rank updates to linear layers. Otherwise it puts virtual tokens before the input."""
    has_magnitudes: bool = False
    """It also learns the length of each row of a weight."""
    has_fast_path: bool = False
    """The packed plans compute it with our own kernels, and can capture it in a CUDA graph."""


ADAPTER_METHODS = {
    "lora": AdapterMethod("A LoRA adapter", adapts_layers=True, has_fast_path=True),
    "dora": AdapterMethod("A DoRA adapter", adapts_layers=True, has_magnitudes=True),
    "prefix": AdapterMethod("A prefix (P-tuning v2)", adapts_layers=False),
}


class AdapterConfig(Section):
    method: Literal["lora", "dora", "prefix"] = "lora"
    """`prefix` is prefix tuning (P-tuning v2)."""
    targets: Literal["all", "attention", "mlp", "experts"] | Annotated[tuple[str, ...], Field(min_length=1)] = "all"
    """A group of linear layers, or a list of groups and names. `all` leaves out routers and routed `experts`."""
    train_tokens: tuple[Annotated[str, Field(min_length=1)], ...] = ()
    """Tokens whose input and output rows are trained too. Those that the tokenizer lacks are added."""
    rank: PositiveInt = 8
    """The LoRA rank."""
    alpha: float | None = Field(None, gt=0)
    """LoRA's alpha. Setting it clears `alpha_ratio`."""
    alpha_ratio: float | None = Field(None, gt=0)
    """Alpha as a multiple of the rank; 2 when neither is set."""
    dropout: float = Field(0.0, ge=0, lt=1)
    """Dropout on the adapter's input."""
    rslora: bool = False
    """Scale by alpha / sqrt(rank) instead of alpha / rank."""
    prefix_len: PositiveInt = 16
    """The virtual tokens of prefix tuning."""
    init_from: str | None = None
    """A `peft` adapter folder to continue from. Its method, targets, rank and alpha are kept. Not PiSSA or OLoRA."""
    precision: Literal["fp32", "model"] = "fp32"
    """The precision of the adapter's weights and optimizer state. `model` also turns loss scaling off."""

    @model_validator(mode="after")
    def _one_alpha(self) -> Self:
        if self.alpha is not None and self.alpha_ratio is not None:
            raise ValueError("set adapter.alpha or adapter.alpha_ratio, not both")
        return self

    @property
    def kind(self) -> AdapterMethod:
        return ADAPTER_METHODS[self.method]

    @property
    def virtual_tokens(self) -> int:
        """How many of the model's positions the adapter takes."""
        return 0 if self.kind.adapts_layers else self.prefix_len

    @property
    def resolved_alpha(self) -> float:
        return self.alpha or self.rank * (self.alpha_ratio or 2.0)


class OptimizerConfig(Section):
    name: Literal["adamw", "adam", "sgd", "adamw_8bit", "paged_adamw_8bit"] = "adamw"
    """`sgd` has no momentum."""
    lr: float = Field(2e-4, gt=0)
    """The peak learning rate."""
    eps: float = Field(1e-8, ge=0)
    """Adam's epsilon."""
    beta1: float = Field(0.9, ge=0, lt=1)
    """Adam's decay of the gradient's mean."""
    beta2: float = Field(0.999, ge=0, lt=1)
    """Adam's decay of the gradient's square."""
    weight_decay: float = Field(0.0, ge=0)
    """Applied to all of the adapter's weights."""
    max_grad_norm: float = Field(1.0, ge=0)
    """Clip the gradient to this norm. 0 does not clip."""
    loraplus_ratio: float = Field(1.0, gt=0)
    """LoRA+: the B matrices learn this many times as fast."""
    schedule: Literal["constant", "linear", "cosine", "step"] = "cosine"
    """How the learning rate falls after warm-up."""
    warmup: float = Field(0.0, ge=0, lt=1)
    """The share of steps over which the learning rate rises."""
    step_size: PositiveInt = 100
    """The `step` schedule multiplies the learning rate by `gamma` every this many steps."""
    gamma: float = Field(0.1, gt=0, le=1)
    """See `step_size`."""


class TrainConfig(Section):
    steps: PositiveInt | None = None
    """Optimizer steps. Setting it clears `epochs`."""
    epochs: float | None = Field(None, gt=0)
    """Passes over the data; 1 when neither is set."""
    batch_size: PositiveInt = 8
    """Examples in one optimizer step, however they are split to fit."""
    eval_every: PositiveInt | None = None
    """Steps between evaluations. The default is four evaluations a trial."""
    loss: LossName = "sft"
    """`sft` trains on the good answers. `dpo`, `orpo` and `simpo` need pairs; `kto` takes pairs or binary feedback."""
    beta: float = Field(0.1, gt=0)
    """Scales the rewards of a preference loss. For `orpo`, it is the weight of the odds ratio."""

    @model_validator(mode="after")
    def _one_length(self) -> Self:
        if self.steps is not None and self.epochs is not None:
            raise ValueError("set train.steps or train.epochs, not both")
        return self

    @property
    def takes(self) -> Takes:
        return TAKES[self.loss]

    def total_steps(self, examples: int) -> int:
        return self.steps or max(1, math.ceil(round((self.epochs or 1) * examples / self.batch_size, 9)))

    def eval_steps(self, total: int) -> frozenset[int]:
        if self.eval_every:
            return frozenset({*range(self.eval_every, total, self.eval_every), total})
        return frozenset(math.ceil(total * quarter / 4) for quarter in (1, 2, 3, 4))

    def generation_steps(self, total: int) -> frozenset[int]:
        """Return the evaluations that also generate answers, where those rank the trial. That is at most eight."""
        steps = sorted(self.eval_steps(total), reverse=True)
        return frozenset(steps[:: math.ceil(len(steps) / 8)])


class ExecutionConfig(Section):
    micro_batch_size: Literal["auto"] | PositiveInt = "auto"
    """Examples in one micro-batch."""
    checkpointing: Literal["auto", Checkpointing] = "auto"
    """`recompute` keeps only each layer's input; `offload` keeps that in host memory."""
    compile: Literal["auto", Compile] = "auto"
    """`graphs` replays CUDA graphs; `full` adds fused kernels inside them."""
    devices_per_trial: Literal["auto"] | PositiveInt = "auto"
    """The GPUs that a trial's layers are split over. `auto` is the fewest that fit, and 1 for a `command`."""
    save_every: Duration = "60s"
    """Time between the checkpoints that an interrupted trial continues from."""


class Limits(Section):
    memory: Size | None = None
    """A cap on the device's memory, such as `16GiB`; on a CPU, on the worker's RAM."""
    trial_time: Duration | None = None
    """A trial that trains and evaluates for longer fails as `timeout`."""
    stall_time: Duration = "20m"
    """A trial that shows no progress for this long fails as `timeout`. Loading gets at least an hour."""

    @property
    def memory_bytes(self) -> int | None:
        return parse_bytes(self.memory) if self.memory else None


class GenerationConfig(Section):
    examples: int | None = Field(None, ge=0)
    """Held-out examples that a trial answers. The default is 64 for a task metric, all for classes, and else 0."""
    max_new_tokens: PositiveInt | None = None
    """The longest generated answer. The default is a quarter more than the longest reference, and at least 128."""

    @property
    def limit(self) -> int:
        return self.max_new_tokens or FEWEST_NEW_TOKENS


def new_tokens_for(longest_reference: int, cutoff: int) -> int:
    """Return the default `generation.max_new_tokens`."""
    return max(FEWEST_NEW_TOKENS, math.ceil(1.25 * min(longest_reference, cutoff)))


class CommandConfig(Section):
    run: str | Annotated[tuple[str, ...], Field(min_length=1)] | None = None
    """Your own training command, in the place of finesweep's engine: text or a list of words. No shell runs it."""
    config: str | None = None
    """The program's YAML or JSON file. Each trial gets a copy with its `args` set, as `{config}`."""
    env: dict[str, str] = {}
    """Environment variables for the program. Their values are never stored."""
    folder: str | None = None
    """Where the command runs. The default is the spec's folder."""
    booleans: Literal["values", "switches"] = "values"
    """How `{args}` writes true and false: as `--name true`, or as `--name` and nothing."""
    check_effect: bool = True
    """Stop the sweep when a swept argument demonstrably does not reach the training."""
    check_comparable: bool = True
    """Stop the sweep when the program's files have been edited, or when a swept argument changes the loss's scale."""

    config_digest: SkipJsonSchema[str | None] = Field(None, repr=False)
    """Not a setting: what was in `config` when a trial ran."""


UNNAMED = "none"
"""Stands for the model and the data of a command whose spec names none."""

_SHARED_WITH_COMMANDS = (
    "seed",
    "limits.trial_time",
    "limits.stall_time",
    "execution.save_every",
    "execution.devices_per_trial",
)

# Setting one key of a pair clears the other.
EXCLUSIVE = {
    "train.steps": "train.epochs",
    "train.epochs": "train.steps",
    "adapter.alpha": "adapter.alpha_ratio",
    "adapter.alpha_ratio": "adapter.alpha",
}


class TrialConfig(Section):
    seed: int = Field(0, ge=0, lt=2**32)
    """Decides the adapter's initial weights and the order of examples."""
    model: ModelConfig
    data: DataConfig
    adapter: AdapterConfig = AdapterConfig()
    optimizer: OptimizerConfig = OptimizerConfig()
    train: TrainConfig = TrainConfig()
    generation: GenerationConfig = GenerationConfig()
    execution: ExecutionConfig = ExecutionConfig()
    limits: Limits = Limits()
    command: CommandConfig = CommandConfig()
    args: dict[str, Any] = {}
    """The arguments of `command`, under the program's own names."""

    @property
    def names_model(self) -> bool:
        """Whether our engine can load its adapter. A command needs no `model` or `data`."""
        return self.command.run is None or self.model.name != UNNAMED

    @property
    def known_loss(self) -> LossName | None:
        """The loss that the trial trains with, or None if the settings do not tell."""
        return self.train.loss if self.has_effect("train.loss") else None

    @property
    def devices(self) -> int:
        count = self.execution.devices_per_trial
        return 1 if count == "auto" else count

    def has_effect(self, key: str) -> bool:
        """Return whether this setting means anything for this kind of trial."""
        if key.startswith(("command.", "args.")):
            return self.command.run is not None
        if self.command.run is None or key in _SHARED_WITH_COMMANDS:
            return True
        return key.startswith("generation.") or (self.names_model and key.startswith(("model.", "data.")))

    def in_effect(self) -> dict[str, Any]:
        return {key: value for key, value in self.flat().items() if self.has_effect(key)}

    @model_validator(mode="after")
    def _tell_model_its_tokens(self) -> Self:
        object.__setattr__(self, "model", self.model.model_copy(update={"tokens": self.adapter.train_tokens}))
        return self

    def flat(self) -> dict[str, Any]:
        """Return every trial setting under its dotted key, as JSON values."""
        sections = self.model_dump(mode="json", include=set(TrialConfig.model_fields))
        flat = {"seed": sections.pop("seed")}
        for section, values in sections.items():
            flat |= {f"{section}.{key}": value for key, value in values.items()}
        return flat | {share_key(name): source.pop("share") for name, source in flat["data.mix"].items()}

    def with_values(self, values: Mapping[str, Any]) -> "TrialConfig":
        """Return a validated trial with these dotted keys changed."""
        cleared = {EXCLUSIVE[key]: None for key, value in values.items() if key in EXCLUSIVE and value is not None}
        return TrialConfig.model_validate(nest(self.flat() | cleared | dict(values)))


DEFAULTS = TrialConfig.model_validate({"model": {"name": "?"}, "data": {"train": "?"}}).flat()


def nest(flat: Mapping[str, Any]) -> dict[str, Any]:
    """Return dotted keys as sections."""
    tree: dict[str, Any] = {}
    for dotted, value in flat.items():
        section, _, key = dotted.partition(".")
        if not key:
            tree[section] = value
        elif not mixed_name(dotted):
            tree.setdefault(section, {})[key] = value
    for name, source in flat.get("data.mix", {}).items():
        if share_key(name) in flat:
            tree["data"]["mix"] = tree["data"]["mix"] | {name: source | {"share": flat[share_key(name)]}}
    return tree
