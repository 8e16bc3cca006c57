PYTHON ?= python3
BIN := .venv/bin
# Compiling all that is installed takes minutes. Python caches what is imported instead.
unexport PYTHONDONTWRITEBYTECODE

.PHONY: demo test test-all check bench soak

demo: .venv/installed
	$(BIN)/outlast drill --nproc-per-node 4 examples/gpt.py --steps 24

test: .venv/installed
	$(BIN)/python -m pytest -n 3 --dist worksteal -m "not long"

test-all: .venv/installed
	$(BIN)/python -m pytest -n 3 --dist worksteal

check: .venv/installed
	$(BIN)/ruff format --check .
	$(BIN)/ruff check .
	$(BIN)/mypy
	$(BIN)/lint-imports

bench: .venv/installed
	$(BIN)/pip install --quiet --no-compile --editable '.[bench]'
	$(BIN)/python benchmarks/run.py

# Needs root, for the namespaces. Each of the two sizes gets FAULTS; `make -j2` runs both at once.
FAULTS ?= 500
SEED ?= 0
soak: soak-fixed soak-elastic

soak-%: .venv/installed
	cd tests && unshare --mount ../$(BIN)/python -m soak $* $(FAULTS) $(SEED)

.venv/installed: pyproject.toml
	$(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet --no-compile --editable '.[dev]'
	$(BIN)/python -c 'import torch._dynamo, outlast.worker.warm, outlast.cli.run'
	touch $@

# For the tests of --launcher paddle: the base install beside paddlepaddle, with no torch.
.venv-paddle: pyproject.toml
	$(PYTHON) -m venv $@
	$@/bin/pip install --quiet --no-compile --editable . paddlepaddle==3.3.1 setuptools
	touch $@
