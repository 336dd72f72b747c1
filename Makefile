# Every target but gpu-check sets up .venv first, if it needs to. Choose the interpreter with `make PYTHON=python3.12 ...`.
PYTHON ?= python3
BIN := .venv/bin
INSTALLED := .venv/installed
STUBS_ROOT := .

.PHONY: demo test gpu-check lint format install proto check-proto constraints

demo: install
	$(BIN)/lora-cache demo

# For example: make test ARGS="-x tests/engine". Torch gets one thread in each process, or they would spin for each other.
test: install
	OMP_NUM_THREADS=1 $(BIN)/pytest --numprocesses 2 --dist loadfile $(ARGS)

# Installs and downloads nothing: it uses .venv if there is one, and otherwise the Python that has the machine's torch.
GPU_PYTHON ?= $(firstword $(wildcard $(BIN)/python) $(PYTHON))
gpu-check:
	@$(GPU_PYTHON) -c 'import sys, torch; sys.exit(not torch.cuda.is_available() and "gpu-check needs an NVIDIA GPU, and torch sees none")'
	HF_HUB_OFFLINE=1 $(GPU_PYTHON) -m pytest -rs tests/kernels/triton tests/sampling/test_device.py tests/gpu --ignore tests/kernels/triton/test_compiled.py
	PYTHONPATH=. $(GPU_PYTHON) benchmarks/gpu_speed.py

lint: install check-proto
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/lint-imports --no-cache
	$(BIN)/mypy

format: install
	$(BIN)/ruff check --fix .
	$(BIN)/ruff format .

install: $(INSTALLED)

$(BIN)/pip:
	@$(PYTHON) -c 'import sys; sys.exit(sys.version_info < (3, 11) and "lora-cache needs Python 3.11 or newer: set PYTHON")'
	$(PYTHON) -m venv .venv

$(INSTALLED): pyproject.toml constraints.txt | $(BIN)/pip
	$(BIN)/python -m pip install --constraint constraints.txt --editable '.[dev]'
	touch $@

proto: install
	PATH="$(CURDIR)/$(BIN):$$PATH" python -m grpc_tools.protoc --proto_path=proto \
		--python_out=$(STUBS_ROOT) --grpc_python_out=$(STUBS_ROOT) \
		--mypy_out=quiet:$(STUBS_ROOT) --mypy_grpc_out=quiet:$(STUBS_ROOT) proto/lora_cache/v1/*.proto
	PATH="$(CURDIR)/$(BIN):$$PATH" python -m grpc_tools.protoc --proto_path=proto \
		--python_out=$(STUBS_ROOT) --mypy_out=quiet:$(STUBS_ROOT) proto/server/kserve/kserve.proto

check-proto: install
	@fresh=$$(mktemp -d) && trap 'rm -r "$$fresh"' EXIT && $(MAKE) --silent proto STUBS_ROOT="$$fresh" && \
		diff -r -x __init__.py -x __pycache__ "$$fresh/lora_cache/v1" lora_cache/v1 && \
		diff --to-file=server/kserve "$$fresh"/server/kserve/* || \
		{ echo 'The gRPC stubs are out of date: run make proto'; exit 1; }

# Pins what .venv holds. To upgrade a package: .venv/bin/pip install --upgrade NAME && make constraints test
constraints:
	$(BIN)/python scripts/write_constraints.py
