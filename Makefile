# Every target sets up what it needs: a virtual environment with an editable install of this checkout.

PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
INSTALLED := $(VENV)/.installed
INSTALL := $(BIN)/python -m pip install --quiet --disable-pip-version-check --editable
GPU_TESTS := backends/cuda compiler/test_random_programs.py graph linalg nn optim primitives random sparse transforms
CUPY := from pullback.backends.cuda.driver import cupy

.PHONY: bench bench-gpu demo docs gpu-present growth lint peers search search-script serve-docs test test-aarch64 test-asan test-gpu test-huge test-long test-models test-tsan

# `make demo CSV=path` fits your own counts.
demo: $(VENV)/.demo
	$(BIN)/python examples/lotka_volterra.py $(if $(CSV),"$(CSV)")

test: $(INSTALLED)
	$(BIN)/python -m pytest -n 2

# Downloads DistilGPT2, and compares the example's logits and gradients with those of transformers.
test-models: peers
	$(BIN)/python -m pytest -m download -s

# Tries random programs for that long. `SEED=n` repeats a run.
MINUTES ?= 60
search: $(INSTALLED)
	PYTHONPATH=tests $(BIN)/python tests/compiler/test_random_programs.py $(MINUTES) $(SEED)

# The same for `pb.script`, with random Python functions.
search-script: $(INSTALLED)
	PYTHONPATH=tests $(BIN)/python tests/scripting/test_random_functions.py $(MINUTES) $(SEED)

test-asan: $(INSTALLED)
	PYTHON=$(BIN)/python tools/sanitize.sh address

test-tsan: $(INSTALLED)
	PYTHON=$(BIN)/python tools/sanitize.sh thread

# The maths, the casts and some random programs on an emulated Arm processor. `ARGS=...` goes to pytest in their place.
test-aarch64:
	PYTHON=$(PYTHON) tools/aarch64.sh $(ARGS)

# Arrays of more than 2**31 elements.
test-huge: $(INSTALLED)
	$(BIN)/python -m pytest -m huge

# The rest of the benchmarks' rows, on the emulated GPU.
test-long: $(INSTALLED)
	$(BIN)/python -m pytest -n 2 -m long

lint: $(INSTALLED)
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports --no-cache

# Writes the site to build/site. Its search needs a server, such as that of `make serve-docs`.
docs: $(INSTALLED)
	$(BIN)/mkdocs build --strict

serve-docs: $(INSTALLED)
	$(BIN)/mkdocs serve

# Adds PyTorch and transformers. Until then, `make test` skips the comparisons with them.
peers: $(VENV)/.peers

# `make bench ARGS=names` runs only those rows; with an option among them, only race.py runs.
# First calls are timed, so the bytecode must be there already.
RACES := race $(if $(filter -%,$(ARGS)),,integrators fits eager waiting limit)
bench: $(VENV)/.bench
	$(BIN)/python -m compileall -q src
	status=0; for race in $(RACES); do $(BIN)/python benchmarks/$$race.py $(ARGS) || status=1; done; exit $$status

# Times programs at two sizes, and fails if a time grows faster than its work. `ARGS=names` runs only those.
growth: $(INSTALLED)
	$(BIN)/python benchmarks/growth.py $(ARGS)

# These two need an NVIDIA GPU, and the network only the first time. Each worker of the tests is left 4 GB of the GPU.
test-gpu: gpu-present $(VENV)/.cuda
	workers=$$($(BIN)/python -c "$(CUPY); print(max(1, cupy().cuda.Device().mem_info[0] >> 32))") && \
	OPENBLAS_NUM_THREADS=1 PULLBACK_NUM_THREADS=2 \
	$(BIN)/python -m pytest -n auto --maxprocesses $$workers -m "not download and not huge" --device cuda $(addprefix tests/,$(GPU_TESTS))

bench-gpu: gpu-present $(VENV)/.bench-gpu
	$(BIN)/python -c "$(CUPY); cupy()"
	$(BIN)/python benchmarks/race.py --module benchmarks/gpu.py $(or $(ARGS),gpu)

gpu-present:
	@nvidia-smi -L 2>/dev/null || { echo "This needs an NVIDIA GPU, and nvidia-smi lists none." >&2; exit 1; }

$(VENV)/.peers $(VENV)/.bench $(VENV)/.cuda $(VENV)/.bench-gpu: $(VENV)/.%: $(INSTALLED)
	$(INSTALL) ".[$*]"
	touch $@

$(INSTALLED): EXTRA := dev
$(VENV)/.demo: EXTRA := plot
$(INSTALLED) $(VENV)/.demo: pyproject.toml setup.py $(shell find src -name "*.[ch]")
	test -x $(BIN)/pip || $(PYTHON) -m venv $(VENV)
	$(INSTALL) ".[$(EXTRA)]"
	touch $@
