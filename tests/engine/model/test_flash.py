"""The FlashAttention branch with values, on a CPU: its operator is given a kernel that follows its contract."""

from itertools import pairwise

import pytest
import torch

from engine.model import attention
from engine.model.adapters import adapted
from engine.protocol import Plan
from engine.training.backward import Passes
from tests.engine import plain
from tests.engine.families import save_family


def varlen(query, key, value, bounds, key_bounds, scale, window, from_the_start=False):
    """Tensors are tokens, heads, width. Causal masks are aligned at each sequence's end, as FlashAttention 2's are."""
    assert bounds.dtype == key_bounds.dtype == torch.int32
    assert (bounds[-1], key_bounds[-1]) == (len(query), len(key))
    assert query.shape[-1] % 8 == 0 and all(tensor.stride(-1) == 1 for tensor in (query, key, value))
    head_of_key = torch.arange(query.shape[1]) // (query.shape[1] // key.shape[1])
    outputs = []
    for own, seen in zip(pairwise(bounds.tolist()), pairwise(key_bounds.tolist()), strict=True):
        queries = query[slice(*own)].transpose(0, 1)
        keys, values = (tensor[slice(*seen), head_of_key].transpose(0, 1) for tensor in (key, value))
        offset = 0 if from_the_start else keys.shape[1] - queries.shape[1]
        visible = torch.ones(queries.shape[1], keys.shape[1], dtype=torch.bool).tril(offset)
        if window is not None:
            visible = visible.triu(offset - window)
        weights = (queries @ keys.mT * scale).masked_fill(~visible, -torch.inf).softmax(-1)
        outputs.append((weights @ values).transpose(0, 1))
    return torch.cat(outputs)


@pytest.fixture
def flash(monkeypatch):
    """Sends packed attention to the operator, and returns the options of the stand-in and the windows it was given."""
    options, windows = {}, []

    def forward(query, key, value, bounds, key_bounds, _, __, dropout, causal, ___, *, scale, **sides):
        assert (dropout, causal, sides.get("window_size_right", 0)) == (0, True, 0)
        windows.append(sides.get("window_size_left"))
        output = varlen(query, key, value, bounds, key_bounds, scale, windows[-1], **options)
        return output, *(torch.zeros(0) for _ in range(4))

    def each_example(query, key, value, bounds, key_bounds, scale, window, _):
        return attention._flash(query, key, value, bounds, key_bounds, scale, window)

    monkeypatch.setattr(attention, "_each_example", each_example)
    with torch.library._scoped_library("aten", "IMPL") as library:
        library.impl("_flash_attention_forward", forward, "AutogradCPU")
        yield options, windows


def gradient_error(folder, shared):
    config = plain.config_for(folder / "model")
    base = plain.load_base(config)
    examples = plain.alike(plain.random_examples((37, 5, 22, 50)))
    with adapted(base.model, base.model_info.facts, config, []) as adapter:
        plain.stir(adapter)
        adapter.save(folder / "adapter")
        _, expected = plain.loss_and_gradient(
            plain.stock_model(folder / "model", folder / "adapter"), adapter, examples
        )
        passes = Passes(base, adapter, Plan(micro_batch_size=4, packed=True, shared=shared))
        with passes.training():
            passes.backward(examples)
        return plain.relative_error(adapter.gradients, expected)


@pytest.mark.parametrize("shared", [False, True])
@pytest.mark.parametrize(("family", "windows"), [("llama", {None}), ("mistral", {7}), ("gemma3_text", {7, None})])
def test_it_gives_the_stock_models_gradient(flash, tmp_path, family, windows, shared):
    save_family(tmp_path / "model", family)
    assert gradient_error(tmp_path, shared) < 1e-4
    assert set(flash[1]) == windows


def test_a_kernel_that_aligns_masks_at_the_start_would_be_noticed(flash, tmp_path):
    save_family(tmp_path / "model", "llama")
    flash[0]["from_the_start"] = True
    assert gradient_error(tmp_path, shared=True) > 0.1
