PYTHON ?= python3
VENV ?= .venv
NEXT_VENV ?= .venv-next
DEVICE ?= $(if $(shell nvidia-smi -L 2>/dev/null),cuda,cpu)

BIN := $(VENV)/bin
READY := $(VENV)/ready-$(DEVICE)
DEMO := --standalone --nproc-per-node 2 examples/dlrm_zch.py

# The newer of the two supported stacks. pyproject.toml's extras hold the older one.
NEXT_BIN := $(NEXT_VENV)/bin
NEXT_READY := $(NEXT_VENV)/ready-$(DEVICE)
NEXT_FBGEMM := $(if $(filter cuda,$(DEVICE)),fbgemm-gpu,fbgemm-gpu-cpu)
NEXT_STACK := torch==2.14.1 $(NEXT_FBGEMM)==1.9.0 pyre-extensions tensordict torchmetrics==1.0.3 tqdm

.PHONY: setup demo gpu-check lint test test-unit setup-next test-next

setup: $(READY)

$(READY): pyproject.toml
	$(PYTHON) -m venv $(VENV)
	$(BIN)/pip install --quiet --editable ".[$(DEVICE),dev]"
	$(BIN)/pip install --quiet --no-deps torchrec==1.8.0
	touch $@

demo: setup
	$(BIN)/torchrun $(DEMO)

# For example: make gpu-check PARTS="training memory"
gpu-check: setup
	$(BIN)/python -m benchmarks.gpu_check $(PARTS)

# mypy needs the checkout under its package name to follow relative imports.
lint: setup
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	mkdir -p $(VENV)/typing && ln -sfn "$(CURDIR)" $(VENV)/typing/shardwright
	MYPYPATH=$(VENV)/typing $(BIN)/mypy -p shardwright.planner -p shardwright.sharders -p shardwright.kernels

test: lint
	$(BIN)/pytest --numprocesses 2 --dist loadfile

test-unit: setup
	$(BIN)/pytest tests -m unit --numprocesses 2 --dist loadfile

$(NEXT_READY): Makefile
	$(PYTHON) -m venv $(NEXT_VENV)
	$(NEXT_BIN)/pip install --quiet $(NEXT_STACK)
	$(NEXT_BIN)/pip install --quiet --no-deps torchrec==1.9.2
	touch $@

# Not editable, so that a package missing from the wheel fails. What an earlier build left could hide that.
setup-next: $(NEXT_READY)
	rm -rf build shardwright.egg-info
	$(NEXT_BIN)/pip install --quiet ".[dev]"

# This stack comes with Triton, whose interpreter runs the GPU kernels.
test-next: setup-next
	$(NEXT_BIN)/torchrun $(DEMO)
	$(NEXT_BIN)/pytest --override-ini python_files=test_contracts.py
	$(NEXT_BIN)/pytest tests/kernels -k triton
