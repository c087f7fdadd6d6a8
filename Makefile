PYTHON ?= python3
TORCH ?= torch==2.13.0
BIN := .venv/bin
READY := .venv/ready

.PHONY: demo test lint gpu-check plans comfyui

$(READY): pyproject.toml
	$(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet "$(TORCH)"
	$(BIN)/pip install --quiet --editable ".[dev]"
	touch $@

demo: $(READY)
	$(BIN)/diffsamp sample google/ddpm-cifar10-32 --count 64 --out grid.png --overwrite

PYTEST := OMP_NUM_THREADS=1 $(BIN)/pytest --numprocesses logical --maxprocesses 4 --dist worksteal
test: $(READY)
	$(PYTEST)
	SIMULATE_DEVICE=1 $(PYTEST) tests/devices

lint: $(READY)
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports --no-cache

# Installs nothing, so that it runs offline in the GPU machine's own environment.
gpu-check: GPU_PYTHON ?= $(if $(wildcard $(BIN)/python),$(BIN)/python,$(PYTHON))
gpu-check:
	$(GPU_PYTHON) -m pytest tests/devices
	PYTHONPATH=.:kernels:$$PYTHONPATH $(GPU_PYTHON) benchmarks/gpu_check.py

comfyui: $(READY)
	$(BIN)/pip install --quiet --no-deps --upgrade --target build/comfyui/bundled .
	cp comfyui/__init__.py comfyui/pyproject.toml build/comfyui

plans: $(READY)
	$(BIN)/python benchmarks/shipped_plans.py 5x1 7x1 10x1 5x8 7x8
