PYTHON ?= python3
BIN := .venv/bin

.PHONY: demo test lint experiments

demo: .venv/installed
	$(BIN)/cumulon demo

test: .venv/installed
	$(BIN)/pytest -n 2 --dist loadfile

lint: .venv/installed
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

experiments: .venv/installed
	$(BIN)/python -m experiments.speed
	$(BIN)/python -m experiments.compiler
	$(BIN)/python -m experiments.long_loops
	$(BIN)/python -m experiments.sparse_memory
	$(BIN)/python -m experiments.out_of_core
	$(BIN)/python -m experiments.redone_work
	$(BIN)/python -m experiments.coordinator_scale
	$(BIN)/python -m experiments.chaos
	$(BIN)/python -m experiments.search_speed
	$(BIN)/python -m experiments.rsvd_saving

.venv/installed: setup.cfg pyproject.toml
	$(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet --editable '.[dev]'
	touch $@
