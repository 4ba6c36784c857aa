# Each target sets up what it needs in $(VENV) on first use.
PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
INSTALL := $(BIN)/python -m pip install --quiet --disable-pip-version-check -c constraints.txt
PYTEST := $(BIN)/python -m pytest -n auto --maxprocesses 8 --dist worksteal

.PHONY: help demo test test-quick test-compile test-gpu test-install test-hub test-manual test-s3 lint bench bench-long bench-mixture bench-lora

help:
	@echo 'make demo          train a small GPT on two processes, and sample from it'
	@echo 'make test          all the tests; ARGS=... goes to pytest'
	@echo 'make test-quick    those that start no processes and are fast'
	@echo 'make test-compile  plans compiled for NVIDIA GPUs with none at hand; installs 4 GB'
	@echo 'make test-gpu      cuDNN and training on one GPU, with $(PYTHON) as it is'
	@echo 'make test-install  train outside the checkout, from a wheel and from a git URL'
	@echo 'make test-hub      models against transformers; downloads PyTorch and four models'
	@echo 'make test-manual   every shell command of the manual, in a fresh clone'
	@echo 'make test-s3       buckets, on MinIO; installs that with micromamba if it is not on PATH'
	@echo 'make lint          ruff, mypy and import-linter'
	@echo 'make bench         step times beside plain JAX and PyTorch; ARGS=--help for options'
	@echo 'make bench-long    a Llama on 4,096 tokens beside transformers'
	@echo 'make bench-mixture a small Mixtral beside plain JAX and transformers'
	@echo 'make bench-lora    LoRA on SmolLM2-135M beside transformers with PEFT'

demo: $(VENV)/.has-package
	$(BIN)/meshwright train gpt-tiny --processes 2 --cpu-devices 1 --steps 600

test: $(VENV)/.has-tools
	$(PYTEST) $(ARGS)

test-quick: $(VENV)/.has-tools
	$(PYTEST) -m 'not slow' $(ARGS)

# In an environment of its own, so that no other test can come to need a CUDA package.
test-compile:
	$(MAKE) VENV=$(VENV)-cuda $(VENV)-cuda/.has-cuda
	$(VENV)-cuda/bin/python -m pytest tests_compile $(ARGS)

# It installs nothing: a GPU machine has its own build of JAX, and often no network.
test-gpu:
	PYTHONPATH="$(CURDIR)/src$${PYTHONPATH:+:$$PYTHONPATH}" $(PYTHON) -m pytest -rfEsP tests_gpu $(ARGS)

test-install: $(VENV)/.has-tools
	.ci/check-install $(BIN)/python

# In an environment of its own, as transformers needs an older tokenizers than the constraints pin.
test-hub:
	$(MAKE) VENV=$(VENV)-hub $(VENV)-hub/.has-transformers
	$(VENV)-hub/bin/python -m pytest tests_hub $(ARGS)

test-manual: $(VENV)/.has-tools
	$(BIN)/python -m pytest tests_manual $(ARGS)

test-s3: $(VENV)/.has-tools $(if $(shell command -v minio),,$(VENV)-s3/bin/minio)
	PATH="$$PATH:$(abspath $(VENV)-s3/bin)" $(BIN)/python -m pytest tests_s3 $(ARGS)

lint: $(VENV)/.has-tools
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

bench: $(VENV)/.has-peers
	$(BIN)/python -m benchmarks $(ARGS)

bench-long:
	$(MAKE) VENV=$(VENV)-hub $(VENV)-hub/.has-transformers
	$(VENV)-hub/bin/python -m benchmarks meshwright-long transformers-long --processes 1 $(ARGS)

bench-mixture:
	$(MAKE) VENV=$(VENV)-hub $(VENV)-hub/.has-transformers
	$(VENV)-hub/bin/python -m benchmarks $(addsuffix -mixture,meshwright jax transformers) --processes 1 $(ARGS)

bench-lora:
	$(MAKE) VENV=$(VENV)-hub $(VENV)-hub/.has-transformers
	$(VENV)-hub/bin/python -m benchmarks meshwright-lora transformers-lora --processes 1 $(ARGS)

$(BIN)/pip:
	@$(PYTHON) -c 'import sys; sys.exit(sys.version_info < (3, 11))' || \
		{ echo 'Meshwright needs Python 3.11 or newer. Name one: make PYTHON=python3.12' >&2; exit 1; }
	$(PYTHON) -m venv $(VENV)

$(VENV)-s3/bin/minio:
	micromamba create --quiet --yes --prefix $(abspath $(VENV)-s3) --channel conda-forge minio-server

$(VENV)/.has-package: pyproject.toml constraints.txt | $(BIN)/pip
	$(INSTALL) -e .
	@touch $@

$(VENV)/.has-tools: pyproject.toml constraints.txt | $(BIN)/pip
	$(INSTALL) -e '.[dev]'
	@touch $@

$(VENV)/.has-cuda: pyproject.toml constraints.txt | $(BIN)/pip
	$(INSTALL) -e '.[cuda]' pytest pytest-timeout
	@touch $@

$(VENV)/.has-torch: $(VENV)/.has-package
	$(INSTALL) torch==2.13.0
	@touch $@

$(VENV)/.has-peers: $(VENV)/.has-torch
	$(INSTALL) -e '.[keras]' psutil $(if $(shell nvidia-smi -L 2>/dev/null),'jax[cuda13]')
	@touch $@

$(VENV)/.has-transformers: $(VENV)/.has-torch
	$(INSTALL) huggingface_hub pillow safetensors pytest pytest-timeout
	$(BIN)/python -m pip install --quiet --disable-pip-version-check transformers==5.27.1 peft==0.22.0
	@touch $@
