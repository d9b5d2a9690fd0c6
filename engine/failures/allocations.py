"""What an out-of-memory message says about the request, and whether that request was the logits."""

import re
from dataclasses import dataclass

_UNITS = {"bytes": 1, "kib": 2**10, "mib": 2**20, "gib": 2**30, "tib": 2**40, "kb": 2**10, "mb": 2**20, "gb": 2**30}
_SIZE = r"(\d{1,18}(?:\.\d{1,6})?) ?(bytes|[KMGT]iB|[KMG]B)"
_REQUEST = re.compile(rf"(?:to allocate|allocation of|invalid buffer size:) {_SIZE}", re.IGNORECASE)
_DETAILS = {
    "capacity": re.compile(rf"(?:total capaci?ty of|max allowed:) {_SIZE}|{_SIZE} total capacity"),
    "allowed": re.compile(rf"{_SIZE} allowed"),
    "free": re.compile(rf"{_SIZE} (?:is )?free"),
}
_SOURCE = re.compile(r"\w+(?: backend)? out of memory|DefaultCPUAllocator", re.IGNORECASE)

# Llama 3, Qwen, Llama 2 and Mistral, Gemma, GLM, Phi, GPT-2 and NeoX, SmolLM, and other widely tuned families.
_VOCABULARIES = (
    *(128256, 151936, 152064, 32000, 32768, 131072, 256000, 262144, 262208, 151552, 65024, 130528),
    *(32064, 100352, 200064, 201088, 50257, 50304, 49152, 102400, 125696, 250880, 64000, 92544),
)
_STATED = re.compile(
    r"(vocab_size|cutoff_len|max_(?:seq_)?len(?:gth)?|seq(?:uence)?_len(?:gth)?|block_size)\W{1,4}(\d{2,8})\b"
)
_IN_LOSS = re.compile(r"(?<!attn_)logits|cross_entropy|lm_head|ForCausalLMLoss|loss_fct")


def describe_allocation(message: str) -> str | None:
    """The request and the capacity, without the paragraph of advice that surrounds them."""
    request = _REQUEST.search(message)
    if not request:
        return None
    source = _SOURCE.search(message)
    facts = [f"tried to allocate {request[1]} {request[2]}"]
    for name, pattern in _DETAILS.items():
        if found := pattern.search(message):
            facts.append(f"{' '.join(filter(None, found.groups()))} {name}")
    return f"{source[0] if source else 'Out of memory'}: {', '.join(facts)}."


@dataclass
class Shapes:
    """The vocabulary size and sequence length that a log has stated."""

    vocabulary: int | None = None
    length: int | None = None

    def add(self, line: str) -> None:
        for key, value in _STATED.findall(line):
            if key == "vocab_size":
                self.vocabulary = int(value)
            else:
                self.length = int(value)


def explain_logits(evidence: str, frames: str, shapes: Shapes) -> str | None:
    """The arithmetic, if the request is the fp32 logits.

    A size rounded to 0.01 GiB is near some multiple of any vocabulary, so the token count has to be a round one in a
    traceback that ends in the loss, or a batch of the length that the log states.
    """
    request = _REQUEST.search(evidence)
    if not request:
        return None
    unit = _UNITS[request[2].lower()]
    size = float(request[1]) * unit
    # The message rounds to two decimals, after the allocator has rounded up to 2 MiB.
    below, above = (0.005 * unit + 2**21, 0.005 * unit) if unit > 1 else (0, 0)
    in_loss = bool(_IN_LOSS.search(frames))
    granules = [shapes.length] if shapes.length and (in_loss or shapes.vocabulary or not frames) else []
    if in_loss:
        granules += [4096, 1024, 512]
    for granule in granules:
        for vocabulary in [shapes.vocabulary] if shapes.vocabulary else _VOCABULARIES:
            tokens = round(size / (4 * vocabulary * granule)) * granule
            if tokens and size - below <= tokens * vocabulary * 4 <= size + above:
                return (
                    f"That is the size of the logits in fp32: {tokens:,} tokens × {vocabulary:,} vocabulary × 4 bytes."
                )
    return "The traceback ends in the logits or the loss over them." if in_loss else None
