# Every target but gpu-check sets up .venv first, if it needs to. Choose the interpreter with `make PYTHON=python3.12 ...`.
PYTHON ?= python3
BIN := .venv/bin
INSTALLED := .venv/installed
PRODUCT_INSTALLED := .venv/product-installed
STUBS_ROOT := .

.PHONY: demo test test-slow test-real-weights test-oldest-triton gpu-emulation gpu-check lint format install proto check-proto constraints

demo: $(PRODUCT_INSTALLED)
	$(BIN)/lora-cache demo

# Torch gets one thread in each process, or they would spin for each other.
PYTEST := OMP_NUM_THREADS=1 $(BIN)/pytest --numprocesses 2 --dist loadfile

# For example: make test ARGS="-x tests/engine".
test: install
	$(PYTEST) -m 'not slow' $(ARGS)

test-slow: install
	$(PYTEST) -m slow $(ARGS)

# Not part of CI: it downloads 9 GB, and needs about 14 GB of RAM. See docs/models.md.
test-real-weights: install
	$(BIN)/pytest --capture=no tests/real_weights $(ARGS)

# The compile checks again, on the oldest Triton that pyproject.toml allows.
OLDEST_TRITON := .venv/triton-3.6.0
test-oldest-triton: install $(OLDEST_TRITON)
	PYTHONPATH=$(abspath $(OLDEST_TRITON)) $(BIN)/pytest tests/kernels/triton/test_compiled*.py $(ARGS)

.venv/triton-%: | $(BIN)/pip
	$(BIN)/python -m pip install --no-deps --target $@ triton==$*

# Runs the CUDA path on stand-in GPUs, and then checks that all of it ran. See docs/gpu-emulation.md.
EMULATED_TESTS := tests/emulation tests/kernels/triton/test_moves.py tests/sampling/test_device.py
gpu-emulation: export COVERAGE_FILE := $(CURDIR)/build/emulation/coverage
gpu-emulation: install
	rm -rf build/emulation && mkdir -p build/emulation
	OMP_NUM_THREADS=1 $(BIN)/coverage run -m pytest --numprocesses 2 --dist loadfile $(EMULATED_TESTS) $(ARGS)
	$(BIN)/python -m tests.support.emulation.cuda_coverage

# Installs and downloads nothing: it uses .venv if there is one, and otherwise the Python that has the machine's torch.
GPU_PYTHON ?= $(firstword $(wildcard $(BIN)/python) $(PYTHON))
gpu-check:
	$(GPU_PYTHON) scripts/gpu_check.py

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

$(PRODUCT_INSTALLED): pyproject.toml constraints.txt | $(BIN)/pip
	$(BIN)/python -m pip install --constraint constraints.txt --editable .
	touch $@

$(INSTALLED): pyproject.toml constraints.txt | $(BIN)/pip
	$(BIN)/python -m pip install --constraint constraints.txt --editable '.[dev]'
	touch $@ $(PRODUCT_INSTALLED)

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
