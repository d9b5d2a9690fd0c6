PYTHON ?= python3
BIN := .venv/bin
# `make gpu-check RUN=python3` uses an environment that is already there, and so needs no network.
RUN ?= $(BIN)/python
READY := $(if $(filter $(BIN)/python,$(RUN)),.venv/dev-ready)
GPU_PARTS := gpu-tests gpu-two gpu-memory gpu-long gpu-1b gpu-1b-instruction gpu-8b gpu-8b-batch-16 gpu-8b-nf4 gpu-8b-24gib

.PHONY: demo lint check test gpu-check has-gpu $(GPU_PARTS)

demo: .venv/ready
	$(BIN)/finesweep run experiments/quickstart.yaml
	@echo "(finesweep is in $(BIN); '. $(BIN)/activate' puts it on your PATH.)"

lint: .venv/dev-ready
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/lint-imports --no-logo
	$(BIN)/mypy

check: lint
	$(BIN)/pytest -q -rfE -n 2 --dist loadgroup -m "not e2e and not slow"

test: lint
	$(BIN)/pytest -q -rfEs -n 2 --dist loadgroup

# Each part is meant to take under ten minutes, and can be made alone. All add their figures to gpu-check.md.
gpu-check: has-gpu
	$(RUN) -m benchmarks.gpu_check $(GPU_PARTS)

$(GPU_PARTS): has-gpu
	$(RUN) -m benchmarks.gpu_check $@

has-gpu: $(READY)
	@$(RUN) -c "import sys, torch; sys.exit(0 if torch.cuda.is_available() else 'PyTorch sees no CUDA device')"

.venv/ready: pyproject.toml constraints.txt
	$(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet -c constraints.txt -e .
	touch $@

.venv/dev-ready: .venv/ready
	$(BIN)/pip install --quiet -c constraints.txt -e '.[dev]'
	touch $@
