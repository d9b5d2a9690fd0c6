"""CUDA graphs of a fixed-size pass, one for each size and kind of work, in one memory pool.

Only the forward and backward pass is captured. The update acts on one flat tensor, so it is cheap to launch, and the
schedule, the loss scale and the NaN guard stay ordinary code.

Graphs captured on one stream share its cuBLAS workspace, and destroying any of them frees it under the others. So a
process has one set of graphs at a time, and a set is only ever dropped whole.
"""

import weakref
from collections.abc import Callable, Hashable
from dataclasses import dataclass
from functools import cache

import torch
from torch import Tensor

from engine.runtime.meter import Meter

Inputs = dict[str, Tensor]
# Each holds some device memory of its own, beside the pool.
_MOST_GRAPHS = 128


@dataclass(frozen=True)
class _Captured:
    graph: torch.cuda.CUDAGraph
    inputs: Inputs
    loss: Tensor
    working_bytes: int


class Graphs:
    def __init__(self, meter: Meter) -> None:
        self._meter = meter
        self._pool = torch.cuda.graph_pool_handle()
        self._captured: dict[Hashable, _Captured] = {}
        _sets.add(self)

    def drop(self) -> None:
        """Free the graphs now, not when the garbage collector comes to them.

        Each size is captured again when it is next needed.
        """
        if self._captured:
            torch.cuda.synchronize()
            for captured in self._captured.values():
                captured.graph.reset()
            self._captured.clear()
        self._pool = torch.cuda.graph_pool_handle()  # a pool ends with its last graph

    def run(self, work: Callable[[Inputs], Tensor], inputs: Inputs, kind: Hashable = None) -> Tensor:
        """Replay the graph for this `kind` of work and these shapes, or capture one if there is none.

        The result is valid only until the next call.
        """
        size = kind, *(tensor.shape for tensor in inputs.values())
        if size not in self._captured:
            return self._run_and_capture(work, inputs, size)
        captured = self._captured[size]
        for name, tensor in inputs.items():
            captured.inputs[name].copy_(tensor)
        captured.graph.replay()
        # The allocator does not count what a replay works in.
        self._meter.count_unseen(captured.working_bytes)
        return captured.loss

    def _run_and_capture(self, work: Callable[[Inputs], Tensor], inputs: Inputs, size: Hashable) -> Tensor:
        """Run the work as the warm-up, then capture it. Capturing executes nothing, so gradients are added once."""
        for other in set(_sets) - {self}:
            other.drop()
        if len(self._captured) == _MOST_GRAPHS:
            self.drop()
        inputs = {name: tensor.clone() for name, tensor in inputs.items()}
        stream = _capture_stream()
        stream.wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(stream):
            loss = work(inputs)
        torch.cuda.synchronize()
        self._meter.reset(floor=self._meter.peak())
        before = torch.cuda.memory_allocated()
        graph = torch.cuda.CUDAGraph()
        try:
            with torch.cuda.graph(graph, pool=self._pool, stream=stream):
                captured_loss = work(inputs)
        except BaseException:
            graph.reset()  # or the traceback would keep it, to be destroyed at some later time
            self.drop()
            raise
        self._captured[size] = _Captured(graph, inputs, captured_loss, torch.cuda.max_memory_allocated() - before)
        return loss


_sets: weakref.WeakSet[Graphs] = weakref.WeakSet()


@cache
def _capture_stream() -> torch.cuda.Stream:
    # cuBLAS keeps a workspace for every stream that it has seen.
    return torch.cuda.Stream()
