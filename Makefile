PYTHON ?= python3
# The variable lets a pyenv shim find that version; other installations ignore it.
PYTHON_3_12 ?= env PYENV_VERSION=3.12 python3.12
BIN := .venv/bin
NEWER := .cache/newer-jax
NEWER_TORCH := .cache/newer-torch
TUNED := .cache/triton-3.6
GPU := $(shell nvidia-smi -L 2>/dev/null | grep -m1 '^GPU')
# jax-triton lowers for CUDA without a GPU if the plugin is there. The other wheel has the oldest ptxas that it accepts.
PLUGIN = pip install -q --no-deps nvidia-cuda-nvcc==13.0.48 "jax-cuda13-plugin==$$($(1)/python -c 'import jaxlib.version as v; print(v.__version__)')"

.PHONY: demo test lint docs test-slow test-archs test-models test-newer-jax test-newer-torch test-installs bench

demo: .venv/frameworks
	$(BIN)/xkern check

test: .venv/ready
	$(BIN)/python -m pytest -q -n auto --maxprocesses 12 --dist loadgroup -m "not $(if $(GPU),alone,slow)"
	$(if $(GPU),$(BIN)/python -m pytest -q -m alone)

# Compiles every kernel for Hopper, and runs the trainings, the examples and the largest meshes. It needs no GPU.
test-slow: .venv/ready $(TUNED)/ready
	$(BIN)/python -m pytest -q -n auto -m "slow and not sweep"

# The long sweeps: compiles for four more generations of GPU, runs many more random cases over ranks, and fine-tunes.
test-archs: .venv/ready
	$(BIN)/python -m pytest -q -n auto -m sweep

lint: .venv/ready
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports --no-cache

docs: .venv/ready
	$(BIN)/python -m docs.reference
	$(BIN)/mkdocs build --strict

bench: .venv/ready
	$(BIN)/python -m benchmarks

# jax-triton 0.4 needs Python 3.12, so it gets an environment of its own. There XLA compiles for H100s that it lacks.
test-newer-jax: $(NEWER)/ready
	JAX_PLATFORMS=cpu $(NEWER)/bin/python -m tests.lower_jax 90
	$(NEWER)/bin/python -m tests.compile_jax

test-newer-torch: .venv/ready $(NEWER_TORCH)/ready
	PYTHONPATH=$(CURDIR)/$(NEWER_TORCH) $(BIN)/python -m pytest -q -n auto -m "not slow" -k "not jax" tests/hooks tests/release \
		tests/torch_api/test_agreement.py tests/torch_api/test_torch_ranks.py tests/project/test_private_calls.py

test-models: .venv/ready
	$(BIN)/python -m tests.sweep_models
	$(BIN)/python -m tests.sweep_kernels

test-installs:
	sh tests/installs.sh

.venv/frameworks: pyproject.toml
	$(PYTHON) -m venv .venv
	$(BIN)/pip install -q -e ".[torch,jax]" $(if $(GPU),"jax[cuda13]",torch==2.13.0)
	touch $@

.venv/ready: .venv/frameworks
	$(BIN)/pip install -q -e ".[dev]"
ifeq ($(GPU),)
	if [ "$$(uname)" = Linux ]; then $(BIN)/$(call PLUGIN,$(BIN)); fi
endif
	touch $@

# The Gluon kernels are tuned with this Triton, and .venv has the newest.
$(TUNED)/ready: .venv/ready
	$(BIN)/pip install -q --no-deps --upgrade --target $(TUNED) triton==3.6.0
	touch $@

$(NEWER_TORCH)/ready: .venv/ready
	$(BIN)/pip install -q --upgrade --target $(NEWER_TORCH) torch
	touch $@

# The plugin can lag behind jaxlib, and only the two of one version work together.
$(NEWER)/ready: pyproject.toml
	$(PYTHON_3_12) -m venv $(NEWER)
	$(NEWER)/bin/pip install -q --no-deps jax-cuda13-plugin
	version=$$($(NEWER)/bin/python -c 'import importlib.metadata as m; print(m.version("jax-cuda13-plugin"))'); \
	$(NEWER)/bin/pip install -q -e ".[jax]" "jax-triton>=0.4" "jax==$$version" "jaxlib==$$version" "jax-cuda13-pjrt==$$version"
	$(NEWER)/bin/$(call PLUGIN,$(NEWER)/bin)
	touch $@
