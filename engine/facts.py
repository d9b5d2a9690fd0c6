"""What a worker finds out about its device, a model and tokenized data, in a form that needs no torch."""

import math
from itertools import zip_longest
from typing import Literal

from pydantic import BaseModel

from engine.config import AdapterConfig, ModelConfig, Precision, TrialConfig
from engine.errors import InputError
from engine.units import format_bytes

Kernel = Literal["stock", "onednn"]
"""The library that multiplies matrices: PyTorch's default, or on a CPU oneDNN. See `engine.model.matmul`."""
# Narrower layers do not repay the fixed cost of a call to oneDNN.
_NARROWEST_FOR_ONEDNN = 256


class Device(BaseModel, frozen=True):
    backend: Literal["cuda", "mps", "cpu"]
    name: str
    memory: int
    """What we may use. On a GPU, that is what was free when the worker started."""
    host_memory: int
    resident: int = 0
    """The bytes of `memory` that an idle worker takes."""
    capability: str = ""
    driver: str = ""
    host: str = ""
    native_bf16: bool = False
    flash_attention: bool = False
    kernel: Kernel = "stock"
    """The one that was faster in fp32 when the worker started."""
    half_attention_leaks: bool = False
    """Whether causal attention wrongly sees later tokens in fp16 and bf16."""
    uuid: str = ""
    """Together with `host`, this tells one GPU from another."""
    gpus: tuple[int, ...] = ()
    """The indices of the host's CUDA devices that PyTorch can use."""
    indices: tuple[int, ...] = ()
    """The indices of this worker's GPUs: its own, then any others that a model may be split over."""
    peers: tuple[int, ...] = ()
    """The `memory` of each GPU in `indices` after the first."""
    taken: tuple[int, ...] = ()
    """The bytes that other processes hold on each GPU in `indices`."""
    holders: str = ""
    """The processes that hold `taken`, where the driver names them."""
    notices: tuple[str, ...] = ()
    """Advice on hardware that the installed software cannot use, and on what to install."""
    versions: dict[str, str] = {}

    @property
    def memories(self) -> tuple[int, ...]:
        return self.memory, *self.peers

    @property
    def is_mostly_taken(self) -> bool:
        return any(taken > memory for taken, memory in zip(self.taken, self.memories, strict=False))

    def first_gpus(self, count: int) -> "Device":
        kept = {"indices": self.indices[:count], "peers": self.peers[: count - 1], "taken": self.taken[:count]}
        return self.model_copy(update=kept)

    def if_idle(self) -> "Device":
        """Return the device as it would be if no other process used its GPUs."""
        memory, *peers = (sum(pair) for pair in zip_longest(self.memories, self.taken, fillvalue=0))
        return self.model_copy(update={"memory": memory, "peers": tuple(peers), "taken": ()})

    def describe_taken(self) -> str:
        shares = [
            f"{format_bytes(taken)} of cuda:{index}"
            for index, taken in zip(self.indices, self.taken, strict=False)
            if taken
        ]
        holders = f" ({self.holders})" if self.holders else ""
        return f"other processes hold {' and '.join(shares)}{holders}"

    @property
    def default_precision(self) -> Precision:
        if self.backend == "cpu" or self.half_attention_leaks:
            return "fp32"
        return "bf16" if self.native_bf16 else "fp16"

    @property
    def plans_each_shape(self) -> bool:
        """Whether each new tensor shape has a set-up cost.

        MPS builds a graph for each shape. On Hopper and later GPUs, PyTorch may ask cuDNN to plan attention for it.
        """
        return self.backend == "mps" or (self.backend == "cuda" and float(self.capability or 0) >= 9)


Group = Literal["attention", "mlp", "other", "experts", "router"]
_GROUPS: dict[str, tuple[Group, ...]] = {
    "all": ("attention", "mlp", "other"),
    "attention": ("attention",),
    "mlp": ("mlp",),
    "experts": ("experts",),
}


class Linear(BaseModel, frozen=True):
    """A linear layer that the model's blocks have `count` of, by its path inside a block."""

    path: str
    group: Group
    """In an MoE model, `experts` are the routed experts. Shared experts count as `mlp`."""
    inputs: int
    outputs: int
    count: int
    stacked: bool = False
    """One tensor holds this weight of all of a block's experts."""
    quantizable: bool = True
    adaptable: bool = True

    def is_meant_by(self, target: str) -> bool:
        """Return whether this entry of `adapter.targets` selects the layer.

        A name such as `down_proj` selects routed experts only when it is written as `experts.down_proj`.
        """
        if target in _GROUPS:
            return self.group in _GROUPS[target]
        return f".{self.path}".endswith(f".{target}") and (self.group != "experts" or "experts." in target)

    @property
    def parameters(self) -> int:
        return self.inputs * self.outputs * self.count

    @property
    def name(self) -> str:
        return self.path.rpartition(".")[2]


class Vocabulary(BaseModel, frozen=True):
    stored_rows: int = 0
    """The rows of the checkpoint's own input layer."""
    width: int = 0
    tied: bool = False
    ids: dict[str, int] = {}
    """The id of each token of `adapter.train_tokens` that the model was loaded with."""
    added: tuple[str, ...] = ()
    """The tokens in `ids` that the tokenizer or the model did not have."""
    visible: tuple[str, ...] = ()
    """The tokens in `ids` that are added but not special, and so appear in decoded answers."""
    untrained: tuple[str, ...] = ()
    """Tokens of the chat template that the checkpoint seems never to have learned."""

    @property
    def rows(self) -> int:
        return max(self.stored_rows, max(self.ids.values(), default=-1) + 1)

    def trained_rows(self, adapter: AdapterConfig) -> list[int]:
        """Return the embedding rows that the adapter trains.

        All new rows up to its highest token are included, since only trained rows are saved with the adapter.
        """
        ids = {self.ids[token] for token in adapter.train_tokens}
        return sorted(ids | set(range(self.stored_rows, max(ids, default=0))))


class ModelFacts(BaseModel, frozen=True):
    revision: str | None = None
    auto_class: str = "AutoModelForCausalLM"
    """The `transformers` auto class that loads the architecture that the checkpoint names."""
    blocks: str = "model.layers"
    layers: int
    hidden: int
    query_width: int
    key_width: int
    heads: int
    head_widths: tuple[tuple[int, int], ...] = ()
    """The distinct widths of a head's keys and of its values."""
    mlp_width: int
    mlp_tensors: int
    """How many tensors of `mlp_width` an MLP keeps for its backward pass."""
    norm_width: int
    """The summed widths of what one block normalises."""
    vocabulary: int
    tokens: Vocabulary = Vocabulary()
    positions: int | None
    parameters: int
    linears: tuple[Linear, ...]
    quantized: str | None = None
    """The checkpoint's own quantization."""
    expanded: str | None = None
    """The checkpoint's own format, if it is expanded to `model.precision` on loading."""
    stored_compute: str | None = None
    """The type of a quantized checkpoint's other weights, which `model.precision` overrides."""
    packable: bool
    takes_prefix: bool = True
    mixture: bool = False
    softcaps_attention: bool = False
    length_dependent: bool = False
    """Whether its rotary frequencies depend on the longest example in a micro-batch, as with dynamic RoPE."""

    def loaded_as(self, model: ModelConfig) -> str:
        """Return the quantization that the weights have in memory."""
        if self.expanded:
            return "none"
        return self.quantized or model.quantization

    def quantization(self, config: TrialConfig) -> str:
        return self.loaded_as(config.model)

    def longest_input(self, config: TrialConfig) -> float:
        """Return the longest input, in tokens. A prefix takes some of the positions."""
        return (self.positions or math.inf) - config.adapter.virtual_tokens

    def scoring_cutoff(self, config: TrialConfig) -> int:
        """Return the cutoff for data whose lengths nobody has checked against the model."""
        return int(min(config.data.eval_cutoff, self.longest_input(config)))

    def takes_onednn(self, half: bool) -> bool:
        """In half precision, PyTorch already calls oneDNN where the processor suits it."""
        return not half and self.hidden >= _NARROWEST_FOR_ONEDNN

    def takes_flash_attention(self, device: Device, half: bool) -> bool:
        widest = max((max(pair) for pair in self.head_widths), default=self.query_width // self.heads)
        padded = -(-widest // 8) * 8
        fits = (padded <= 192 or 224 < padded <= 256) and not self.softcaps_attention
        return device.flash_attention and half and fits

    def targets(self, adapter: AdapterConfig) -> list[Linear]:
        """Return the layers that `adapter.targets` means. Unlike `peft`, refuse a name that matches nothing."""
        if not adapter.kind.adapts_layers:
            return []
        wanted = (adapter.targets,) if isinstance(adapter.targets, str) else adapter.targets
        layers = [layer for layer in self.linears if layer.adaptable]
        missing = [target for target in wanted if not any(layer.is_meant_by(target) for layer in layers)]
        if missing:
            names = ", ".join(dict.fromkeys("experts" if layer.group == "experts" else layer.name for layer in layers))
            raise InputError(
                f"adapter.targets: {', '.join(missing)} matches no linear layer in the model's blocks that can be "
                f"adapted. They have: {names}"
            )
        return [layer for layer in layers if any(map(layer.is_meant_by, wanted))]


class Counts(BaseModel, frozen=True):
    """What a `cutoff_len` does to the data."""

    examples: int
    cut: int
    skipped: int
    tokens: int


class Fingerprint(BaseModel, frozen=True):
    """Digests of what the code made of a trial's settings and data. Trials compare only while these stay the same."""

    train: str
    """The training tokens."""
    held_out: str | None
    """The held-out tokens."""
    adapter: str
    """The names and sizes of what is adapted."""


class Lengths(BaseModel, frozen=True):
    """The lengths of tokenized examples before cutting. A large set is sampled, and the sample has its longest."""

    total: int
    lengths: list[int]
    floors: list[int]
    plain: list[bool]
    bad: list[bool] = []
    """Whether each is an answer to avoid. This and the next two are empty if there are no bad answers or pairs."""
    rejected: list[int] = []
    """The length of each pair's rejected side, or 0 for an example that is no pair."""
    shared: list[int] = []
    """How many tokens both sides of each pair begin with."""
    common: int = 0
    """How many tokens all examples begin with."""
    alike: float = 0
    """How many leading tokens an example shares with its neighbour, on average."""
    trained_share: float
    unrendered: dict[str, int] = {}
    """Records that the chat template could not take, by reason."""
    remarks: dict[str, int] = {}
    """Records that are not trained just as the data has them, by reason."""
