"""The serving programs that `.ci/install-serving-programs` installs."""

import os
from pathlib import Path

import pytest

_CACHE = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache")
FOLDER = Path(os.environ.get("FINESWEEP_TEST_PROGRAMS") or _CACHE / "finesweep-serving")
BIN, LLAMA_CPP, TRANSFORMERS_4 = FOLDER / "conda" / "bin", FOLDER / "llama.cpp", FOLDER / "transformers4"
needs_programs = pytest.mark.skipif(
    not (FOLDER / "installed-by").exists(),
    reason="Ollama, llama.cpp and transformers 4.57 are not installed; .ci/install-serving-programs does that",
)
