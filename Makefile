PYTHON ?= python3
BIN := .venv/bin
# The timed ones need an idle machine, so they come first.
TIMED := speed estimators graph_speed micro_partitions start_up long_loops mini_batches sparse_memory in_memory out_of_core large_cholesky large_graph streaming coordinator_scale coordination \
	search_speed static_schedule predictions accuracy figure_09 figure_10 replayed_runs notices stalls partition queue whole_bill
UNTIMED := aws_saving cpu_bits type_search compiler sparse_estimates coarse_search optimizer_accuracy rsvd_saving table_1 bidding_again \
	deadline zones backtest zone_backtest hourglass graph_rounds $(addprefix figure_,01 05 06 07 08 11 12 13 14) redone_work queue_crashes spot_only chaos
EXPERIMENTS := $(TIMED) $(UNTIMED)

.PHONY: demo test test-broad test-browser test-slow lint docs experiments

demo: .venv/installed
	$(BIN)/cumulon demo

# Without cached bytecode, each of the tests' hundreds of processes would compile its imports again.
# Idle BLAS threads sleep at once, because spinning takes the cores of the other tests.
# Files start in the order of collection, so the long integration tests come first.
PYTEST := PYTHONDONTWRITEBYTECODE= OPENBLAS_THREAD_TIMEOUT=4 \
	$(BIN)/pytest -n 3 --dist loadfile --no-loadscope-reorder

test: .venv/installed
	$(PYTEST) -m "not slow and not broad and not browser"

test-broad: .venv/installed
	$(PYTEST) -m "broad and not slow" tests/integration

# One process, so that all share a browser. SCREENSHOTS=folder keeps a picture of each page.
test-browser: .venv/installed
	$(PYTEST) -n 0 -m "browser and not slow" tests/browser

test-slow: .venv/installed
	$(PYTEST) -m slow

lint: .venv/installed
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

# The manual as a site, in build/manual. Any warning, such as a broken link, fails it.
docs: .venv/installed
	NO_MKDOCS_2_WARNING=1 $(BIN)/mkdocs build

# One that lacks its traces, or root, does not stop the others.
experiments: .venv/installed
	@for name in $(EXPERIMENTS); do \
		echo "== $$name"; $(BIN)/python -m experiments.$$name || failed="$$failed $$name"; \
	done; test -z "$$failed" || { echo "These failed:$$failed"; false; }

# pip can search for over ten minutes for a boto3 that suits s3fs. uv takes seconds.
.venv/installed: setup.cfg pyproject.toml
	$(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet uv
	$(BIN)/uv pip install --quiet --python .venv --editable '.[dev]'
	touch $@
