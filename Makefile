# Each target sets up what it needs in $(VENV). With VENV= it runs in the environment of $(PYTHON), as that is.
PYTHON ?= python3
VENV ?= .venv
# What pip is given for torch. On Linux the default has CUDA; for another build, add that build's --index-url.
TORCH ?= torch==2.13.0
MODEL ?= HuggingFaceTB/SmolLM2-135M
WORKERS ?= 2
RESULTS ?= perf/results
PAGE ?= build/dashboard.html
PICTURE ?= docs/dashboard.png
CHROMIUM ?= chromium
# The picture's filters, as the page's address shows them, such as search=backward
VIEW ?=
# The device of the test matrix: cpu, cuda, hpu, hpu-sim or triton-interpreter
DEVICE ?= cpu
# Further arguments for the target's command, such as: make test ARGS='-k window'
ARGS ?=

# A git ref may hold characters that mean something to make or the shell, so it travels in the environment, unexpanded.
unexport BASE
export ATTUNE_GATE_BASE := $(value BASE)

ifeq ($(VENV),)
PY := $(PYTHON)
else
PY := $(VENV)/bin/python
HAS_TORCH := $(VENV)/.torch-$(firstword $(shell echo '$(TORCH)' | cksum))
HAS_PACKAGE := $(VENV)/.package
HAS_TOOLS := $(VENV)/.tools
endif
# Most library files are never imported, so compiling is left to Python, which must be free to keep the result.
INSTALL := $(PY) -m pip install --quiet --no-compile
unexport PYTHONDONTWRITEBYTECODE
CLI := $(PY) -m optimum.commands.optimum_cli attune

.PHONY: help setup demo test compile matrix matrix-table sweep lint perf-gate perf-record perf-accept dashboard dashboard-picture

help: ## List the targets
	@awk -F ':.*## ' '/^[a-z-]+:.*## / { printf "make %-18s %s\n", $$1, $$2 }' Makefile

setup: $(HAS_TOOLS) ## Install the package and the development tools

demo: $(HAS_PACKAGE) ## Measure a small pretrained model, stock against patched
	$(CLI) bench $(MODEL) $(ARGS)

test: $(HAS_TOOLS) ## Run the tests
	$(PY) -m pytest -n $(WORKERS) --dist worksteal $(ARGS)

compile: $(HAS_TOOLS) ## Compile every kernel variant for every supported card; needs no GPU
	ATTUNE_COMPILE_ALL=1 $(PY) -m pytest -n $(WORKERS) --dist worksteal tests/backends/triton/test_compiles.py $(ARGS)

matrix: $(HAS_TOOLS) ## Run the test matrix on DEVICE, record its result, and rewrite the table
	$(PY) -m pytest --device=$(DEVICE) --matrix-results=perf/results/matrix $(ARGS); \
		status=$$?; $(PY) -m tests.matrix.table && exit $$status

matrix-table: $(HAS_TOOLS) ## Rewrite the table in docs/backends.md from the recorded results
	$(PY) -m tests.matrix.table

sweep: $(HAS_TOOLS) ## Hold every text model type against stock, and rewrite docs/supported-models.md
	$(PY) -m tests.sweep $(ARGS)

lint: $(HAS_TOOLS) ## Check style and types
	$(PY) -m ruff check .
	$(PY) -m ruff format --check .
	$(PY) -m mypy

perf-gate: $(if $(value BASE),$(HAS_TOOLS)) ## Fail if the working tree is slower than BASE=<git ref>
	$(if $(value BASE),,$(error name the revision to compare with: make perf-gate BASE=<git ref>))
	$(PY) -m perf.gate $(ARGS) -- "$$ATTUNE_GATE_BASE"

perf-record: $(HAS_TOOLS) ## Run the benchmarks and store their results
	$(PY) -m perf.record $(ARGS)

perf-accept: $(HAS_TOOLS) ## Accept recorded results as the baseline
	$(PY) -m perf.accept $(ARGS)

dashboard: $(HAS_PACKAGE) ## Write the recorded results as one HTML page
	$(CLI) dashboard $(RESULTS) -o $(PAGE) $(ARGS)

dashboard-picture: dashboard ## Write the README's picture of that page; needs Chromium
	$(CHROMIUM) --headless --disable-gpu --disable-background-networking --disable-lcd-text --hide-scrollbars \
		$(if $(filter 0,$(shell id -u)),--no-sandbox) --virtual-time-budget=3000 --window-size=1280,1150 \
		--screenshot=$(PICTURE) 'file://$(abspath $(PAGE))#$(VIEW)'

ifneq ($(VENV),)
$(HAS_TORCH):
	$(PYTHON) -m venv $(VENV)
	rm -f $(VENV)/.torch-*
	@# pip would keep another build of the same version.
	@$(PY) -m pip uninstall --quiet --yes torch 2>/dev/null
	$(INSTALL) $(TORCH)
	@if nvidia-smi >/dev/null 2>&1 && ! $(PY) -W ignore -c 'import torch; exit(not torch.cuda.is_available())'; then \
		echo "warning: this torch cannot use your GPU. Set TORCH to a build for your driver: see docs/cli.md" >&2; fi
	@touch $@

$(HAS_PACKAGE): $(HAS_TORCH) pyproject.toml
	$(INSTALL) --editable .
	@touch $@

$(HAS_TOOLS): $(HAS_PACKAGE)
	$(INSTALL) --editable '.[dev]'
	@touch $@
endif
