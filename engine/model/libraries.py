"""Imports the model libraries without their stray requests. Import this before any of them."""

import logging
import sys

# On some CPUs, importing bitsandbytes downloads and runs a kernel from the Hub. Hiding `kernels` prevents it.
_kernels = sys.modules.get("kernels")
sys.modules["kernels"] = None  # type: ignore[assignment]
logging.getLogger("bitsandbytes").setLevel(logging.ERROR)  # it warns for every int8 layer of every pass
try:
    import bitsandbytes
finally:
    del sys.modules["kernels"]
    if _kernels:
        sys.modules["kernels"] = _kernels
# On macOS it would fetch another at the first 4-bit operation, unless it believes that it has tried already.
_on_mps = sys.modules.get("bitsandbytes.backends.mps.ops")
if _on_mps:
    _on_mps._kernel_load_failed = True  # type: ignore[attr-defined]

import peft  # noqa: E402
import transformers  # noqa: E402

transformers.logging.disable_progress_bar()

__all__ = ["bitsandbytes", "peft", "transformers"]
