"""Chunk sizes that the engine works in, and that predictions therefore need."""

from engine.protocol import Plan

TILE_TOKENS = 2048
ATTENTION_BLOCK = 512
# The CUDA context and its libraries, which PyTorch's allocator does not see.
CUDA_CONTEXT_BYTES = 2**30


def loss_rows(vocabulary: int, backend: str) -> int:
    """Tokens in one chunk of fp32 logits: 512 MiB of them on CUDA, 48 MiB elsewhere."""
    return max(32, (512 if backend == "cuda" else 48) * 2**20 // (4 * vocabulary) // 32 * 32)


def scoring_examples(plan: Plan, backend: str) -> int:
    """With no gradients to keep, a GPU has room for more examples in a pass, and needs more to be kept busy."""
    roomy = backend == "cuda" and plan.checkpointing == "none" and plan.micro_batch_size > 1
    return plan.micro_batch_size * (4 if roomy else 1)
