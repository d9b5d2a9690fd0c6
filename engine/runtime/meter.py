"""Measuring a trial's own peak memory, and holding it to `limits.memory`."""

import ctypes
import gc
import os
import sys
from collections.abc import Sequence
from pathlib import Path

import psutil
import torch

from engine.failures.modes import TrialError
from engine.runtime import sharing
from engine.units import format_bytes

_STATUS = Path("/proc/self/status")
_CLEAR_REFS = Path("/proc/self/clear_refs")
_M_TRIM_THRESHOLD = -1
_M_MMAP_THRESHOLD = -3


def _call_glibc(name: str, *arguments: int) -> None:
    if sys.platform == "linux":
        function = getattr(ctypes.CDLL(None), name, None)
        if function:
            function(*arguments)


def _status_bytes(field: str) -> int:
    return int(_STATUS.read_text().partition(f"{field}:")[2].split()[0]) * 1024


class Meter:
    """The allocator's peak on CUDA, samples on MPS, and the process's resident memory on a CPU."""

    def __init__(self, device: torch.device) -> None:
        self._device = device
        self._gpus = [device]
        self._process = psutil.Process()
        # Linux keeps an exact peak that can be reset; elsewhere we sample.
        self._exact = device.type == "cpu" and os.access(_CLEAR_REFS, os.W_OK)
        self._highest = 0
        self._limit: int | None = None

    def follow(self, gpus: Sequence[torch.device]) -> None:
        """Measure and cap each of these from now on. The peak is the fullest one's."""
        self._gpus = list(gpus)

    def release(self) -> None:
        """Hand freed memory back, so that the next trial's peak does not include the last one's."""
        gc.collect()
        if self._device.type != "cpu":
            getattr(torch, self._device.type).empty_cache()
        _call_glibc("malloc_trim", 0)

    def tune_heap(self, frugal: bool) -> None:
        """Have malloc return freed pages at once if `frugal`, or else keep them.

        Reusing them is quicker, but the gaps between tensors can cost more memory than recomputing saves.
        """
        if self._device.type == "cpu":
            _call_glibc("mallopt", _M_MMAP_THRESHOLD, 2**19 if frugal else 2**25)
            _call_glibc("mallopt", _M_TRIM_THRESHOLD, 2**22 if frugal else 2**30)

    def reset(self, floor: int = 0) -> None:
        self._highest = floor
        if self._device.type == "cuda":
            for gpu in self._gpus:
                torch.cuda.reset_peak_memory_stats(gpu)
        elif self._exact:
            _CLEAR_REFS.write_text("5")

    def peak(self) -> int:
        if self._device.type == "cuda":
            now = max(torch.cuda.max_memory_allocated(gpu) for gpu in self._gpus)
        elif self._device.type == "mps":
            now = torch.mps.current_allocated_memory()
        else:
            now = _status_bytes("VmHWM") if self._exact else self._process.memory_info().rss
        self._highest = max(self._highest, now)
        return self._highest

    def taken(self) -> tuple[int, ...]:
        """Return what other processes hold now on each of the GPUs that it follows."""
        if self._device.type != "cuda":
            return ()
        try:
            return tuple(map(sharing.taken_now, self._gpus))
        except RuntimeError:  # an earlier CUDA error fails every call
            return ()

    def count_unseen(self, size: int) -> None:
        """Count CUDA memory that is in use now without the allocator's knowledge."""
        self._highest = max(self._highest, torch.cuda.memory_allocated() + size)

    def cap(self, limit: int | None) -> None:
        """Make an allocation past the limit raise. A CPU is only watched until `cap_allocations`."""
        self._limit = limit
        if self._device.type == "cuda":
            for gpu in self._gpus:
                total = torch.cuda.get_device_properties(gpu).total_memory
                torch.cuda.set_per_process_memory_fraction(min(1.0, (limit or total) / total), gpu)
        elif self._device.type == "mps":
            total = torch.mps.recommended_max_memory()
            torch.mps.set_per_process_memory_fraction(min(1.0, (limit or total) / total))
        else:
            self._limit_data(None)

    def cap_allocations(self) -> None:
        """Enforce the limit on a CPU. Call it once the model has run: under the cap, starting threads fails."""
        if self._exact and self._limit:
            # Address space that is reserved but untouched, such as thread stacks, is not the trial's memory.
            self._limit_data(self._limit + max(0, _status_bytes("VmData") - _status_bytes("RssAnon")))

    @staticmethod
    def _limit_data(size: int | None) -> None:
        if sys.platform == "linux":
            import resource

            hard = resource.getrlimit(resource.RLIMIT_DATA)[1]
            if size is None:
                soft = hard
            else:
                soft = size if hard == resource.RLIM_INFINITY else min(size, hard)
            resource.setrlimit(resource.RLIMIT_DATA, (soft, hard))

    def check(self) -> None:
        if self._device.type == "cpu" and self._limit:
            peak = self.peak()
            if peak > self._limit:
                raise self._past_limit(peak)

    def watch(self) -> TrialError | None:
        """Sample the peak, and return an error if a CPU is past its limit. Another thread calls this often."""
        if self._device.type != "cuda" and not self._exact:
            self.peak()
        if self._device.type == "cpu" and self._limit:
            memory = self._process.memory_info()
            # Pages of a memory-mapped checkpoint can be dropped at any time.
            own = memory.rss - getattr(memory, "shared", 0)
            if own > self._limit:
                return self._past_limit(own)
        return None

    @staticmethod
    def _past_limit(used: int) -> TrialError:
        return TrialError("oom_host", f"the worker reached {format_bytes(used)} of RAM")
