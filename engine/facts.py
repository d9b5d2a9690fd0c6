"""What a worker finds out about its device, a model and tokenized data, in a form that needs no torch."""

from typing import Literal

from pydantic import BaseModel

from engine.config import AdapterConfig, Precision, TrialConfig
from engine.errors import InputError

RENDERING = 2
"""The version of how conversations become tokens. It rises when a correction changes any that are scored."""


class Device(BaseModel, frozen=True):
    backend: Literal["cuda", "mps", "cpu"]
    name: str
    memory: int
    host_memory: int
    resident: int = 0
    """What an idle worker takes of `memory`."""
    capability: str = ""
    driver: str = ""
    host: str = ""
    native_bf16: bool = False
    flash_attention: bool = False
    half_attention_leaks: bool = False
    """In fp16 and bf16, its causal attention sees later tokens."""
    uuid: str = ""
    """With `host`, tells one card from another."""
    gpus: tuple[int, ...] = ()
    """The numbers of the host's CUDA devices that PyTorch can use."""
    notices: tuple[str, ...] = ()
    """What the host could do with other software, and what to install."""
    versions: dict[str, str] = {}

    @property
    def default_precision(self) -> Precision:
        if self.backend == "cpu" or self.half_attention_leaks:
            return "fp32"
        return "bf16" if self.native_bf16 else "fp16"


class Linear(BaseModel, frozen=True):
    """A linear layer that `count` of the model's blocks have, by its path inside a block."""

    path: str
    group: Literal["attention", "mlp", "other"]
    inputs: int
    outputs: int
    count: int

    @property
    def name(self) -> str:
        return self.path.rpartition(".")[2]


class ModelFacts(BaseModel, frozen=True):
    revision: str | None = None
    layers: int
    hidden: int
    query_width: int
    key_width: int
    heads: int
    mlp_width: int
    mlp_tensors: int
    """How many tensors of `mlp_width` an MLP keeps for its backward pass."""
    norm_width: int
    """The summed widths of what one block normalises."""
    vocabulary: int
    positions: int | None
    parameters: int
    linears: tuple[Linear, ...]
    quantized: str | None = None
    """The checkpoint's own quantization."""
    packable: bool
    mixture: bool = False
    softcaps_attention: bool = False
    length_dependent: bool = False
    """Its rotary frequencies depend on the longest example in a pass."""

    def quantization(self, config: TrialConfig) -> str:
        return self.quantized or config.model.quantization

    def takes_flash_attention(self, device: Device, half: bool) -> bool:
        head_width = self.query_width // self.heads
        fits = head_width <= 256 and head_width % 8 == 0 and not self.softcaps_attention
        return device.flash_attention and half and fits

    def targets(self, adapter: AdapterConfig) -> list[Linear]:
        """The layers that `adapter.targets` means. Unlike `peft`, refuses a name that matches nothing."""
        wanted = adapter.targets
        matches: dict[str, list[Linear]]
        if isinstance(wanted, str):
            matches = {wanted: [layer for layer in self.linears if wanted in ("all", layer.group)]}
        else:
            matches = {n: [layer for layer in self.linears if f".{layer.path}".endswith(f".{n}")] for n in wanted}
        if missing := [name for name, found in matches.items() if not found]:
            names = ", ".join(dict.fromkeys(layer.name for layer in self.linears))
            raise InputError(
                f"adapter.targets: {', '.join(missing)} matches no linear layer in the model's blocks. "
                f"They have: {names}"
            )
        return [layer for layer in self.linears if any(layer in found for found in matches.values())]


class Counts(BaseModel, frozen=True):
    """What a `cutoff_len` does to the data."""

    examples: int
    cut: int
    skipped: int
    tokens: int


class Lengths(BaseModel, frozen=True):
    """Tokenized examples before cutting: all of them, or of a large set a sample that has the longest."""

    total: int
    lengths: list[int]
    floors: list[int]
    plain: list[bool]
    trained_share: float
    unrendered: dict[str, int] = {}
    """Records that the chat template could not take, by reason."""
    remarks: dict[str, int] = {}
    """Records that are not trained just as the data has them, by reason."""
