"""How many of a model's blocks each GPU gets.

It depends on the weights alone, so that trials of every rank and length share one loaded base model.
"""

from collections.abc import Sequence

from engine.config import ModelConfig
from engine.facts import ModelFacts
from engine.planning.predict import part_of, weight_bytes
from engine.planning.sizes import loss_rows

# The share of a GPU that the weights may take in a job that only scores or generates. Splitting is slower, so one GPU
# may be fuller.
_FULLEST_ALONE = 0.92
_FULLEST_SPLIT = 0.8


def split_layers(model: ModelConfig, facts: ModelFacts, devices: int) -> tuple[int, ...]:
    """Return `Plan.layers`. The first GPU gets fewer blocks, since it has the embeddings, the head and the logits."""
    devices = min(devices, facts.layers)
    if devices == 1:
        return ()
    outside = weight_bytes(model, part_of(facts, 0, is_first=True))
    block = (weight_bytes(model, facts) - outside) / facts.layers
    extra_blocks = (outside + 8 * loss_rows(facts.vocabulary, "cuda") * facts.vocabulary) / block
    first = max(1, round((facts.layers + extra_blocks) / devices - extra_blocks))
    first = min(first, facts.layers - devices + 1)
    each, more = divmod(facts.layers - first, devices - 1)
    return first, *[each + 1] * more, *[each] * (devices - 1 - more)


def layers_for_inference(model: ModelConfig, facts: ModelFacts, memories: Sequence[int]) -> tuple[int, ...]:
    """Return the split over the fewest of these GPUs that have room for the weights, or else over all."""
    if weight_bytes(model, facts) <= _FULLEST_ALONE * memories[0]:
        return ()
    layers: tuple[int, ...] = ()
    for devices in range(2, len(memories) + 1):
        layers = split_layers(model, facts, devices)
        parts = [weight_bytes(model, part_of(facts, blocks, is_first=at == 0)) for at, blocks in enumerate(layers)]
        if all(part <= _FULLEST_SPLIT * memory for part, memory in zip(parts, memories, strict=False)):
            break
    return layers
