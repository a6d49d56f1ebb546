PYTHON ?= python3
BIN := .venv/bin
EXPERIMENTS := speed start_up compiler long_loops sparse_memory out_of_core redone_work \
	coordinator_scale chaos search_speed coarse_search optimizer_accuracy predictions \
	rsvd_saving table_1 bidding_again deadline backtest replayed_runs notices stalls partition \
	static_schedule queue queue_crashes \
	$(addprefix figure_,01 05 06 07 08 09 10 11 12 13 14)

.PHONY: demo test lint experiments

demo: .venv/installed
	$(BIN)/cumulon demo

# Without cached bytecode, each of the tests' hundreds of processes would compile its imports again.
# Idle BLAS threads sleep at once, because spinning takes the cores of the other tests.
test: .venv/installed
	PYTHONDONTWRITEBYTECODE= OPENBLAS_THREAD_TIMEOUT=4 $(BIN)/pytest -n 3 --dist loadfile

lint: .venv/installed
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

experiments: .venv/installed
	set -e; for name in $(EXPERIMENTS); do $(BIN)/python -m experiments.$$name; done

.venv/installed: setup.cfg pyproject.toml
	$(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet --editable '.[dev]'
	touch $@
