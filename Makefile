PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
INSTALLED := $(VENV)/.installed
PARALLEL := --numprocesses auto --maxprocesses 4 --dist worksteal

.PHONY: install run test test-slow test-services test-gpu test-versions lint bench reference

install: $(INSTALLED)

$(INSTALLED): pyproject.toml constraints.txt $(wildcard plugins/*/pyproject.toml)
	$(PYTHON) -m venv $(VENV)
	$(BIN)/pip install --quiet --constraint constraints.txt --editable '.[dev]' \
		--editable plugins/sdca --editable plugins/huggingface
	touch $@

run: install
	$(BIN)/pipeline train $(ARGS)

test: install
	$(BIN)/pytest $(PARALLEL) -m 'not slow and not service and not gpu' $(ARGS)

test-slow: install
	$(BIN)/pytest $(PARALLEL) -m 'slow and not service and not gpu' $(ARGS)

test-services: install
	VENV=$(VENV) bash .ci/servers
	$(BIN)/pytest -m service $(ARGS)

test-gpu: install
	$(BIN)/python -c 'import sys, torch; torch.accelerator.is_available() or sys.exit("No GPU found.")'
	$(BIN)/pytest -m gpu $(ARGS)
	$(BIN)/python benchmarks/steps.py --accelerator gpu --repeats 2
	$(BIN)/python benchmarks/stacks.py --accelerator gpu --repeats 1

test-versions: install
	BIN=$(BIN) bash .ci/versions $(ARGS)

lint: install
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

bench: install
	$(BIN)/python benchmarks/targets.py $(ARGS)

reference: install
	$(BIN)/python docs/write_options.py
