# Every target sets up what it needs: a virtual environment with an editable install of this checkout.

PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
INSTALLED := $(VENV)/.installed

.PHONY: demo test lint

# `make demo CSV=path` fits your own counts.
demo: $(INSTALLED)
	$(BIN)/python examples/lotka_volterra.py $(if $(CSV),"$(CSV)")

test: $(INSTALLED)
	$(BIN)/python -m pytest -n 2

lint: $(INSTALLED)
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

$(INSTALLED): pyproject.toml setup.py $(shell find src -name "*.[ch]")
	test -x $(BIN)/pip || $(PYTHON) -m venv $(VENV)
	$(BIN)/python -m pip install --quiet --disable-pip-version-check --editable ".[dev]"
	touch $@
