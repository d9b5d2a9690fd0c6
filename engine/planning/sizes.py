"""Chunk sizes that the engine works in, and that predictions therefore need."""

from collections.abc import Iterator
from contextlib import contextmanager

from engine.data.micro_batches import BatchLimit
from engine.protocol import Plan

TILE_TOKENS = 2048
ATTENTION_BLOCK = 512
# The CUDA context and its libraries, which PyTorch's allocator does not see.
CUDA_CONTEXT_BYTES = 2**30
# Not a context variable: a device runs the backward pass, and what that recomputes, in a thread of its own.
_ceilings: list[int] = []


@contextmanager
def small_pieces(tokens: int) -> Iterator[None]:
    """Make tiles, attention blocks and chunks of the loss so small that short examples cross their edges."""
    _ceilings.append(tokens)
    try:
        yield
    finally:
        _ceilings.pop()


def piece(tokens: int) -> int:
    """Return the size to work in now, given the usual one."""
    return min([tokens, *_ceilings])


def loss_rows(vocabulary: int, backend: str) -> int:
    """Return the tokens in one chunk of fp32 logits: 512 MiB of them on CUDA, 48 MiB elsewhere."""
    return piece(max(32, (512 if backend == "cuda" else 48) * 2**20 // (4 * vocabulary) // 32 * 32))


def training_limit(plan: Plan) -> BatchLimit:
    return BatchLimit(plan.micro_batch_size, plan.pass_tokens)


def _widened(plan: Plan, times: int, most_tokens: int) -> BatchLimit:
    """Widen a limit for scoring, which keeps no block's activations and so has room for several times as much."""
    if plan.checkpointing != "none" or plan.micro_batch_size == 1:
        return training_limit(plan)
    return BatchLimit(times * plan.micro_batch_size, min(most_tokens, times * (plan.pass_tokens or most_tokens)))


def scoring_limit(plan: Plan, backend: str) -> BatchLimit:
    """Return the micro-batch limit for scoring. Large ones keep a GPU busy, but only overflow a CPU's cache."""
    return _widened(plan, 4, 2**14 if backend == "cuda" else 2**11)


def generation_limit(plan: Plan) -> BatchLimit:
    """Return the micro-batch limit for generation. It counts the tokens whose keys and values are cached."""
    return _widened(plan, 8, 2**15)
