PYTHON ?= python3
BIN := .venv/bin
READY := .venv/.ready

.PHONY: train test lint bench

# The main job, on the embedded sample unless told otherwise: make train ARGS="data.path=my-tables"
train: $(READY)
	$(BIN)/python train.py data=stage2 model=diffuser $(ARGS)

test: $(READY)
	$(BIN)/pytest -n 2 --dist loadfile $(ARGS)

lint: $(READY)
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

bench: $(READY)
	$(BIN)/pip install --quiet --constraint constraints.txt --group bench
	$(BIN)/python -m scripts.bench $(ARGS)

$(READY): pyproject.toml constraints.txt
	test -x $(BIN)/pip || $(PYTHON) -m venv .venv
	$(BIN)/python -m pip install --quiet "pip>=25.1"
	$(BIN)/pip install --quiet --constraint constraints.txt --editable . --group test
	touch $@
