PYTHON ?= python3
TORCH ?= torch==2.13.0
BIN := .venv/bin
READY := .venv/ready

.PHONY: demo test lint gpu-check

$(READY): pyproject.toml
	$(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet "$(TORCH)"
	$(BIN)/pip install --quiet --editable ".[dev]"
	touch $@

demo: $(READY)
	$(BIN)/diffsamp sample google/ddpm-cifar10-32 --count 64 --out grid.png

test: $(READY)
	$(BIN)/pytest

lint: $(READY)
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

# Installs nothing, so that it runs offline in the GPU machine's own environment.
gpu-check: GPU_PYTHON ?= $(if $(wildcard $(READY)),$(BIN)/python,$(PYTHON))
gpu-check:
	$(GPU_PYTHON) -m pytest tests/test_cuda.py
	PYTHONPATH=.:kernels:$$PYTHONPATH $(GPU_PYTHON) benchmarks/gpu_check.py
