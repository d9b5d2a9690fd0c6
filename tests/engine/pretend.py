"""A pretend accelerator: the `meta` device, which has shapes and no values, watched for what a real one would mind."""

import contextlib
import itertools
import sys
import traceback
from dataclasses import dataclass, field
from unittest import mock

import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from engine.facts import Device
from engine.model import attention
from engine.planning.sizes import ATTENTION_BLOCK
from engine.training import graphs

aten = torch.ops.aten
_ROOM = {"memory": 2**40, "host_memory": 2**40}
A100 = Device(backend="cuda", name="A100", native_bf16=True, flash_attention=True, **_ROOM)
T4 = Device(backend="cuda", name="T4", **_ROOM)
MAC = Device(backend="mps", name="M3", native_bf16=True, **_ROOM)

# These do not promote their inputs to one type, as arithmetic does.
_OF_ONE_TYPE = {"mm", "addmm", "bmm", "baddbmm", "mv", "dot", "_grouped_mm", "convolution", "index_add", "index_add_"}
_OF_ONE_TYPE |= {"scatter_add", "scatter_add_", "index_put", "index_put_", "_flash_attention_forward"}


def sdpa_kernel(device, query, key, value, mask):
    """The conditions under which PyTorch picks each of its kernels, from its `sdp_utils.cpp`."""
    if device.backend == "mps":  # it has a fused kernel, but not for the backward pass
        return "math"
    half, widths = query.dtype != torch.float32, {query.shape[-1], value.shape[-1]}
    if device.flash_attention and half and mask is None and len(widths) == 1 and max(widths) <= 256:
        return "flash"
    aligned = all(width % (8 if half else 4) == 0 for width in widths)
    typed = query.dtype != torch.bfloat16 or device.native_bf16
    return "efficient" if query.shape[1] == key.shape[1] and aligned and typed else "math"


@dataclass
class Seen:
    faults: list = field(default_factory=list)
    """What would raise on the device, or corrupt its memory."""
    waits: list = field(default_factory=list)
    kernels: set = field(default_factory=set)
    squared: bool = False
    """Some tensor grew with the square of the length."""
    replays: int = 0


class Accelerator(TorchDispatchMode):
    """Whatever is read back from it is 1."""

    def __init__(self, device):
        super().__init__()
        self.device, self.seen, self.capturing = device, Seen(), False
        self._pinned, self._workspace = [], 0

    def _note(self, notes, what):
        frames = (f for f in reversed(traceback.extract_stack()) if "/torch/" not in f.filename)
        caller = next(frame for frame in frames if frame.filename != __file__)
        notes.append(f"{what} in {caller.name} ({caller.filename.rpartition('/')[2]}:{caller.lineno})")

    def _wait(self, what):
        self._note(self.seen.faults if self.capturing else self.seen.waits, what)

    def __torch_dispatch__(self, function, types, arguments=(), options=None):
        options, name = options or {}, function.overloadpacket.__name__
        tensors = [leaf for leaf in tree_leaves((arguments, options)) if isinstance(leaf, torch.Tensor)]
        if name in ("_to_copy", "copy_"):
            return self._copy(function, arguments, options)
        if not any(tensor.is_meta for tensor in tensors):
            return function(*arguments, **options)
        if any(tensor.is_cpu and tensor.dim() for tensor in tensors):
            self._note(self.seen.faults, f"mixed devices: {name}")
        if name in _OF_ONE_TYPE and len({t.dtype for t in tensors if t.is_floating_point()}) > 1:
            self._note(self.seen.faults, f"mixed types: {name}")
        if torch.Tag.data_dependent_output in function.tags:
            self._wait(name)
            return 1.0 if name == "_local_scalar_dense" and tensors[0].is_floating_point() else True
        if name.startswith("index") and any(t.dtype == torch.bool for t in tensors[1:]):
            self._wait(f"{name} by a mask")
        elif torch.Tag.dynamic_output_shape in function.tags and name != "index" and not options.get("output_size"):
            self._wait(name)
        if name == "_flash_attention_forward":
            self._flash(*tensors)
        if name == "_grouped_mm":
            # Below Hopper it reads each expert's share back. That path takes any type, and `meta` only bf16.
            self._wait("the experts' shares")
            return function(tensors[0].bfloat16(), tensors[1].bfloat16(), tensors[2]).to(tensors[0].dtype)
        result = function(*arguments, **options)
        if isinstance(result, torch.Tensor) and result.dim() > 1:
            rows, columns = result.shape[-2:]
            # The sides of a weight are round numbers, and the lengths in these tests are not.
            self.seen.squared |= rows == columns > ATTENTION_BLOCK and rows % 32 != 0
        return result

    def _copy(self, function, arguments, options):
        into = arguments[0] if function is aten.copy_.default else None
        source = arguments[into is not None]
        target = torch.device(options.get("device") or source.device) if into is None else into.device
        if source.is_meta and target.type == "cpu":
            self._wait("a copy to the host")
            ones = torch.ones(source.shape, dtype=options.get("dtype") or source.dtype)
            return ones if into is None else into.copy_(ones)
        if source.is_cpu and target.type == "meta" and self.device.backend == "cuda":
            queued = options.get("non_blocking") or arguments[2:] == (True,)
            if self.capturing or not (queued and any(source is pinned for pinned in self._pinned)):
                self._wait("a copy from the host")
        return function(*arguments, **options)

    def _flash(self, query, key, value, bounds, _):
        self.seen.kernels.add("varlen")
        (width, *others) = {tensor.shape[-1] for tensor in (query, key, value)}
        takes = not others and width % 8 == 0 and width <= 256 and query.shape[1] % key.shape[1] == 0
        if not (self.device.flash_attention and takes and query.dtype != torch.float32 and bounds.dtype == torch.int32):
            self._note(self.seen.faults, f"FlashAttention cannot take {query.dtype} heads of {[width, *others]}")

    def _sdpa(self, stock, query, key, value, attn_mask=None, **options):
        if attn_mask is not None and not attn_mask.is_meta:
            self._note(self.seen.faults, "mixed devices: attention's mask")
        if len({query.dtype, key.dtype, value.dtype}) > 1:
            self._note(self.seen.faults, "mixed types: attention")
        self.seen.kernels.add(kernel := sdpa_kernel(self.device, query, key, value, attn_mask))
        if kernel == "math":
            return stock(query, key, value, attn_mask, **options)
        key, value = (tensor.repeat_interleave(query.shape[1] // key.shape[1], 1) for tensor in (key, value))
        return aten._scaled_dot_product_efficient_attention(query, key, value, None, True)[0]

    def _graph(self):
        """As in PyTorch, the end of any graph frees the cuBLAS workspace that all graphs of its stream point into."""
        accelerator = self

        class Graph:
            workspace = None

            def replay(self):
                accelerator.seen.replays += 1
                if self.workspace != accelerator._workspace:
                    accelerator._note(accelerator.seen.faults, "a replay into a freed workspace")

            def reset(self):
                accelerator._workspace += self.workspace is not None
                self.workspace = None

            __del__ = reset

        return Graph()

    @contextlib.contextmanager
    def _capture(self, graph, pool, stream):
        self.capturing = True
        try:
            yield
        finally:
            self.capturing, graph.workspace = False, self._workspace

    @contextlib.contextmanager
    def plugged_in(self, patch):
        """`patch` is pytest's `monkeypatch`."""

        def pin(tensor):
            self._pinned.append(tensor.clone())
            return self._pinned[-1]

        def tensor(data, *, device=None, **options):  # straight onto `meta`, it would copy nothing
            return stock_tensor(data, **options).to(device) if device else stock_tensor(data, **options)

        def sdpa(*arguments, **options):
            return self._sdpa(stock_sdpa, *arguments, **options)

        stock_tensor, stock_sdpa = torch.tensor, torch.nn.functional.scaled_dot_product_attention
        patch.setattr(torch.Tensor, f"is_{self.device.backend}", property(lambda tensor: tensor.is_meta))
        patch.setattr(torch.Tensor, "pin_memory", pin)
        patch.setattr(torch, "tensor", tensor)
        patch.setattr(torch.nn.functional, "scaled_dot_product_attention", sdpa)
        patch.setattr(attention, "scaled_dot_product_attention", sdpa)
        patch.setattr(sys.modules["torch.optim.adam"], "_device_dtype_check_for_fused", lambda *_: None)
        patch.setattr(graphs, "_capture_stream", mock.Mock)
        for name, function in {
            "CUDAGraph": self._graph,
            "graph": self._capture,
            "graph_pool_handle": itertools.count().__next__,
            "current_stream": mock.Mock,
            "stream": contextlib.nullcontext,
            "synchronize": lambda: self._wait("synchronize"),
            "memory_allocated": int,
            "max_memory_allocated": int,
        }.items():
            patch.setattr(torch.cuda, name, function)
        patch.setattr(torch.mps, "get_rng_state", torch.get_rng_state)
        patch.setattr(torch.mps, "set_rng_state", torch.set_rng_state)
        with self:
            yield self
