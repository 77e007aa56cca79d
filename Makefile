# Every target but gpu-check sets up .venv by itself.

PYTHON ?= python3
BIN := .venv/bin
PIP := $(BIN)/python -m pip install --quiet --disable-pip-version-check
COMPILED_SOURCES := $(shell $(PYTHON) refflow/_compiled/__init__.py)
C_BUILD := setup.py refflow/_fast/units.py pyproject.toml $(shell find refflow/_fast/csrc cuda_src/shared -type f) $(COMPILED_SOURCES)
C_AND_CUDA = $(shell find refflow cuda_src tests -name '*.[ch]' -o -name '*.cu' -o -name '*.cuh')

.PHONY: demo docs test test-plain test-all test-peers bench bench-sweep gpu-check lint format generate clean

## Label a photo with ResNet-50 (make demo IMAGE=my.jpg), then catch a subtly wrong kernel.
demo: .venv/demo.stamp
	@$(BIN)/python examples/classify.py $(if $(IMAGE),"$(IMAGE)"); labelled=$$?; \
	echo; $(BIN)/python examples/catch_a_kernel.py && exit $$labelled

## Run the tests. The CUDA kernels run on a stand-in driver, so no GPU is needed.
test: .venv/dev.stamp
	tests/with-standin-gpu $(BIN)/python -m pytest -n auto --maxprocesses 8 --dist worksteal $(ARGS)

## Run the tests of dispatch and autograd again, with the compiled modules as plain Python.
test-plain: .venv/dev.stamp
	REFFLOW_PURE_PYTHON=1 $(BIN)/python -m pytest -n auto tests/core tests/autograd tests/acceptance \
		--ignore tests/autograd/test_random_programs.py

## Also run PyTorch's own database of op samples, on both CPU backends.
## Also export more of the oracle's cases to ONNX, compile all of them, and run 30,000 random programs.
## Also compile the kernels for macOS, and test them on Arm: see docs/fast-backend.md for the tools.
## Also load NVIDIA's libraries, which take 3 GB.
test-all: test .venv/nvidia.stamp
	tests/with-standin-gpu .venv/nvidia/bin/python -m pytest tests/cuda_backend/libraries/test_bindings.py
	$(BIN)/python tests/scoreboard/scoreboard ops --backend reference --at-least 98
	$(BIN)/python tests/scoreboard/scoreboard ops --backend fast --at-least 98
	$(BIN)/python -m pytest -m thorough tests/ops/sparse tests/project tests/oracle
	REFFLOW_ALL_CASES=1 $(BIN)/python -m pytest -n auto tests/onnx_export/test_ops.py
	REFFLOW_ALL_CASES=1 tests/with-standin-gpu $(BIN)/python -m pytest -n auto tests/graph/test_every_op.py tests/autograd/test_random_programs.py
	$(BIN)/python tests/cross-compile macos
	$(BIN)/python tests/cross-compile arm tests/fast/kernels

## Check that the oracle finds the known faults of Paddle, JAX, MLX and tinygrad. It needs clang.
## Also run pretrained models of timm and transformers without torch, which downloads 3 GB.
## Also run other libraries that depend on torch, after `refflow install-as-torch`.
## Also run the slower tests of many processes, such as every op on global tensors.
test-peers: .venv/dev.stamp .venv/peers.stamp .venv/torchless.stamp .venv/libraries.stamp
	REFFLOW_LIBRARIES_PYTHON=$(CURDIR)/.venv/libraries/bin/python \
	REFFLOW_TORCHLESS_PYTHON=$(CURDIR)/.venv/torchless/bin/python \
	REFFLOW_TRITON_PATH=$(CURDIR)/.venv/triton \
	REFFLOW_PEERS_PYTHON=$(CURDIR)/.venv/peers/bin/python $(BIN)/python -m pytest tests/peers $(ARGS)
	tests/with-standin-gpu $(BIN)/python -m pytest -m thorough tests/distributed

## Race refflow against PyTorch on the CPU. ARGS="--only models" or ARGS=--quick narrows it.
bench: .venv/dev.stamp
	$(BIN)/python benchmarks/race $(ARGS)

## Time every op beside PyTorch, worst gaps first. It takes hours; ARGS="--sample 1000" takes minutes.
bench-sweep: .venv/dev.stamp
	$(BIN)/python benchmarks/sweep $(ARGS)

## On a machine with a GPU: test, then race, and write build/gpu-check.md. It installs nothing.
gpu-check:
	$(PYTHON) benchmarks/gpu_check.py $(ARGS)

## Build the documentation as a site, in build/site. A broken link or quotation fails it.
docs: .venv/dev.stamp
	NO_MKDOCS_2_WARNING=1 $(BIN)/mkdocs build --strict

lint: .venv/dev.stamp
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/clang-format --dry-run --Werror $(C_AND_CUDA)
	$(BIN)/mypy
	$(BIN)/lint-imports
	$(BIN)/python scripts/generate_types.py --check

format: .venv/dev.stamp
	$(BIN)/ruff check --fix-only .
	$(BIN)/ruff format .
	$(BIN)/clang-format -i $(C_AND_CUDA)

## Rewrite the signatures that editors and mypy see, after an op was added or changed.
generate: .venv/dev.stamp
	$(BIN)/python scripts/generate_types.py

clean:
	rm -rf .venv build dist *.egg-info refflow/_fast/*.so refflow/_compiled/*.so

$(BIN)/python:
	$(PYTHON) -m venv .venv

.venv/demo.stamp: $(C_BUILD) | $(BIN)/python
	@echo "Installing refflow into .venv; compiling its C takes a minute or two."
	REFFLOW_THIS_CPU_ONLY=1 $(PIP) --editable ".[examples]"
	@touch $@

# The other frameworks get an environment of their own, which `--python` reaches.
.venv/peers.stamp: tests/peers/requirements.txt | $(BIN)/python
	$(BIN)/python -m venv .venv/peers
	.venv/peers/bin/python -m pip install --quiet --disable-pip-version-check --requirement $<
	$(PIP) --no-deps --upgrade --target .venv/triton triton==3.9.0
	@touch $@

# What a user of timm and transformers has, with no torch. The tests run refflow from this folder.
.venv/torchless.stamp: tests/peers/torchless.txt tests/compat/without-deps.txt | $(BIN)/python
	$(BIN)/python -m venv .venv/torchless
	$(PIP:$(BIN)/%=.venv/torchless/bin/%) --requirement $<
	$(PIP:$(BIN)/%=.venv/torchless/bin/%) --no-deps --requirement tests/compat/without-deps.txt
	@touch $@

# What the `cuda` extra installs. The tests run refflow from this folder.
.venv/nvidia.stamp: pyproject.toml | $(BIN)/python
	$(BIN)/python -m venv .venv/nvidia
	$(PIP:$(BIN)/%=.venv/nvidia/bin/%) pytest ".[cuda]"
	@touch $@

# Libraries that declare torch, which refflow stands in for. It runs from this folder here too.
.venv/libraries.stamp: tests/peers/libraries.txt | .venv/dev.stamp
	$(BIN)/python -m venv .venv/libraries
	$(PIP:$(BIN)/%=.venv/libraries/bin/%) cffi ml_dtypes numpy opt_einsum rich safetensors scipy typer
	.venv/libraries/bin/python -m refflow install-as-torch
	$(PIP:$(BIN)/%=.venv/libraries/bin/%) --requirement $<
	@touch $@

# The tests need the C kernels, so here a failure to build them is an error.
.venv/dev.stamp: $(C_BUILD) tests/compat/without-deps.txt | $(BIN)/python
	$(PIP) torch==2.13.0
	REFFLOW_REQUIRE_C=1 $(PIP) --editable ".[dev,distributed,examples]"
	$(PIP) --no-deps --requirement tests/compat/without-deps.txt
	$(BIN)/python -m compileall -q -j0 refflow
	@touch $@ .venv/demo.stamp
