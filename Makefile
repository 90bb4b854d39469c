# Every target sets up what it needs: a virtual environment with an editable install of this checkout.

PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
INSTALLED := $(VENV)/.installed
PEERS := $(VENV)/.peers

.PHONY: demo peers test test-models lint

# `make demo CSV=path` fits your own counts.
demo: $(INSTALLED)
	$(BIN)/python examples/lotka_volterra.py $(if $(CSV),"$(CSV)")

test: $(INSTALLED)
	$(BIN)/python -m pytest -n 2

# Downloads DistilGPT2, and compares the example's logits and gradients with those of transformers.
test-models: peers
	$(BIN)/python -m pytest -m download -s

lint: $(INSTALLED)
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

# Adds PyTorch and transformers. Until then, `make test` skips the comparisons with them.
peers: $(PEERS)

$(PEERS): $(INSTALLED)
	$(BIN)/python -m pip install --quiet --disable-pip-version-check --editable ".[peers]"
	touch $@

$(INSTALLED): pyproject.toml setup.py $(shell find src -name "*.[ch]")
	test -x $(BIN)/pip || $(PYTHON) -m venv $(VENV)
	$(BIN)/python -m pip install --quiet --disable-pip-version-check --editable ".[dev]"
	touch $@
