PYTHON ?= python3
BIN := .venv/bin

.PHONY: demo test test-all check bench soak

demo: .venv/installed
	$(BIN)/outlast drill --nproc-per-node 4 examples/gpt.py --steps 24

test: .venv/installed
	$(BIN)/python -m pytest -n 2 --dist worksteal -m "not long"

test-all: .venv/installed
	$(BIN)/python -m pytest -n 2 --dist worksteal

check: .venv/installed
	$(BIN)/ruff format --check .
	$(BIN)/ruff check .
	$(BIN)/mypy
	$(BIN)/lint-imports

bench: .venv/installed
	$(BIN)/pip install --quiet --editable '.[bench]'
	$(BIN)/python benchmarks/run.py

# Needs root, for the namespaces. FAULTS are split between a fixed and an elastic size.
FAULTS ?= 1000
SEED ?= 0
soak: .venv/installed
	cd tests && unshare --mount ../$(BIN)/python -m soak $(FAULTS) $(SEED)

.venv/installed: pyproject.toml
	$(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet --editable '.[dev]'
	$(BIN)/python -m compileall -q src  # As a real install does, also where Python may not cache.
	touch $@

# For the tests of --launcher paddle: the base install beside paddlepaddle, with no torch.
.venv-paddle: pyproject.toml
	$(PYTHON) -m venv $@
	$@/bin/pip install --quiet --editable . paddlepaddle==3.3.1 setuptools
	touch $@
