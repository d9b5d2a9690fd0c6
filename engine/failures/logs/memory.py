"""Explains a failed allocation from its size, its traceback and the log's settings."""

import math
import re
from dataclasses import dataclass
from typing import Literal

from engine.failures.logs.settings import Settings
from engine.failures.signatures import CAPACITY, FREE, REQUEST, SIZE

_UNITS = {"bytes": 1, "kib": 2**10, "mib": 2**20, "gib": 2**30, "tib": 2**40, "kb": 2**10, "mb": 2**20, "gb": 2**30}
_OWN = (
    re.compile(rf"this process has {SIZE}|{SIZE} reserved in total"),
    re.compile(rf"{SIZE} is allocated by PyTorch"),
    re.compile(rf"{SIZE} is reserved by PyTorch but"),
)
_VOCABULARIES = {
    r"llama-?3": (128256,),
    r"qwen": (151936, 152064),
    r"llama-?2|vicuna|mi[sx]tral": (32000, 32768, 131072),
    r"gemma": (256000, 262144, 262208),
    r"glm": (151552, 65024, 130528),
    r"\bphi": (32064, 100352, 200064),
    r"gpt-oss": (201088,),
    r"gpt-?2|pythia|neox": (50257, 50304),
    r"smollm": (49152, 128256),
    r"deepseek": (102400,),
    r"baichuan": (125696, 64000),
    r"bloom": (250880,),
    r"internlm": (92544,),
}
_IN_LOSS = re.compile(r"(?<!attn_)logits|cross_entropy|lm_head|ForCausalLMLoss|loss_fct|convert_to_fp32")
_IN_ATTENTION = re.compile(r"attn_(?:weights|logits)|attention_scores|eager_attention")
# An MoE model's size is neither its "8x7b" nor its active "a3b".
_BILLIONS = re.compile(r"(?<![a-z\d.])(\d{1,4}(?:\.\d{1,2})?)b(?![a-z\d])")
_WIDTHS = {4: "fp32", 2: "16 bits"}


@dataclass(frozen=True)
class Explanation:
    cause: Literal["other processes", "weights", "gathering", "logits", "attention"]
    text: str


def _size(pattern: re.Pattern[str], message: str) -> tuple[float, int]:
    """Return the bytes, and the bytes of the unit that they were rounded to. Zero if the message does not say."""
    found = pattern.search(message)
    if not found:
        return 0, 0
    number, unit = filter(None, found.groups())
    return float(number) * _UNITS[unit.lower()], _UNITS[unit.lower()]


def _requested(size: int, message: str) -> bool:
    request, unit = _size(REQUEST, message)
    # The message rounds to two decimals, after the allocator has rounded up to 2 MiB.
    below, above = (0.005 * unit + 2**21, 0.005 * unit) if unit > 1 else (0, 0)
    return size > 0 and request - below <= size <= request + above


def _other_processes(message: str) -> Explanation | None:
    total, allocated, spare = (_size(pattern, message)[0] for pattern in _OWN)
    own = total or (allocated + spare if _OWN[2].search(message) else 0)
    capacity = _size(CAPACITY, message)[0]
    others = capacity - _size(FREE, message)[0] - own
    # The driver's context takes up to 2 GiB that torch does not count.
    if own and FREE.search(message) and others > max(capacity / 4, 2**31):
        return Explanation("other processes", f"About {others / 2**30:.0f} GiB is held outside this process's torch.")
    return None


def _weights(message: str, settings: Settings) -> Explanation | None:
    sizes = _BILLIONS.findall(settings.model)
    capacity = _size(CAPACITY, message)[0]
    if not sizes or not capacity or settings.facts & {"sharded", "deepspeed"}:
        return None
    if "4-bit" in settings.facts:
        bits = 4
    else:
        bits = 8 if "8-bit" in settings.facts else 16
    needed = float(sizes[-1]) * 1e9 * bits / 8
    if needed < 0.9 * capacity:
        return None
    return Explanation(
        "weights", f"By its name the model has {sizes[-1]}B weights: about {needed / 2**30:.0f} GiB in {bits} bits."
    )


def _logits(message: str, frames: str, settings: Settings) -> Explanation | None:
    """Explain the failed allocation as the logits, if its size or its traceback fits them.

    A size rounded to 0.01 GiB is near some multiple of any vocabulary. So the token count has to be a batch of the
    length that the log states, or a round number in a traceback that ends in the loss.
    """
    stated = int(settings.value("vocabulary") or 0)
    named = [size for name, sizes in _VOCABULARIES.items() if re.search(name, settings.model) for size in sizes]
    if stated:
        vocabularies = [stated]
    else:
        vocabularies = named or [size for sizes in _VOCABULARIES.values() for size in sizes]
    in_loss = bool(_IN_LOSS.search(frames))
    length = int(settings.value("data.cutoff_len") or 0)
    batch = int(settings.value("execution.micro_batch_size") or 0)
    granules = [length] if length and (in_loss or stated or named or not frames) else []
    request = _size(REQUEST, message)[0]
    candidates = [(batch * length, size, width) for size in vocabularies for width in _WIDTHS if granules]
    candidates.sort(key=lambda factors: abs(math.prod(factors) - request))  # Two of a family's may both be near.
    for granule in granules + ([4096, 1024, 512] if in_loss else []):
        rows = request / (4 * granule)
        candidates += [(round(rows / size) * granule, size, 4) for size in vocabularies]
    for tokens, size, width in candidates:
        if _requested(tokens * size * width, message):
            product = f"{tokens:,} tokens × {size:,} vocabulary × {width} bytes"
            return Explanation("logits", f"That is the size of the logits in {_WIDTHS[width]}: {product}.")
    if in_loss:
        return Explanation("logits", "The traceback ends in the logits or the loss over them.")
    return None


def _attention(message: str, frames: str, settings: Settings) -> Explanation | None:
    if not _IN_ATTENTION.search(frames):
        return None
    keys = ("execution.micro_batch_size", "heads", "data.cutoff_len")
    batch, heads, length = (int(settings.value(key) or 0) for key in keys)
    for width in _WIDTHS:
        if _requested(batch * heads * length**2 * width, message):
            product = f"{batch} × {heads} heads × {length:,}² tokens × {width} bytes"
            return Explanation("attention", f"That is the size of the attention scores: {product}.")
    return Explanation("attention", "The traceback ends in the attention scores.")


def explain(message: str, frames: str, settings: Settings, on_device: bool) -> Explanation | None:
    """Return the cause that has to be dealt with first."""
    if on_device:
        card = _other_processes(message) or _weights(message, settings)
        if card:
            return card
    if "gathering" in settings.facts:
        return Explanation("gathering", "Evaluation was joining the outputs of all its batches.")
    return _attention(message, frames, settings) or _logits(message, frames, settings)
