"""Chunk sizes that the engine works in, and that predictions therefore need."""

from collections.abc import Iterator
from contextlib import contextmanager

from engine.protocol import Plan

TILE_TOKENS = 2048
ATTENTION_BLOCK = 512
# The CUDA context and its libraries, which PyTorch's allocator does not see.
CUDA_CONTEXT_BYTES = 2**30
# Not a context variable: a device runs the backward pass, and what that recomputes, in a thread of its own.
_ceilings: list[int] = []


@contextmanager
def small_pieces(tokens: int) -> Iterator[None]:
    """Makes tiles, attention blocks and chunks of the loss so small that short examples cross their edges."""
    _ceilings.append(tokens)
    try:
        yield
    finally:
        _ceilings.pop()


def piece(tokens: int) -> int:
    """The size to work in now, given the usual one."""
    return min([tokens, *_ceilings])


def loss_rows(vocabulary: int, backend: str) -> int:
    """Tokens in one chunk of fp32 logits: 512 MiB of them on CUDA, 48 MiB elsewhere."""
    return piece(max(32, (512 if backend == "cuda" else 48) * 2**20 // (4 * vocabulary) // 32 * 32))


def scoring_examples(plan: Plan, backend: str) -> int:
    """With no gradients to keep, a GPU has room for more examples in a pass, and needs more to be kept busy."""
    roomy = backend == "cuda" and plan.checkpointing == "none" and plan.micro_batch_size > 1
    return plan.micro_batch_size * (4 if roomy else 1)
