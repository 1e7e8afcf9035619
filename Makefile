PYTHON ?= python3
BIN := .venv/bin
# Installing again compiles the kernels again.
INSTALLED_FROM := pyproject.toml constraints.txt setup.py $(wildcard app/batchfeed/kernels/*.[ch])

.PHONY: run demo test bench torch lint format constraints

run: .venv/.run
	$(BIN)/batchfeed serve $(ARGS)

demo: .venv/.run
	$(BIN)/batchfeed demo

test: .venv/.dev
	$(BIN)/pytest --numprocesses auto --maxprocesses 4 $(ARGS)

# Installs the peers into .peers (or BENCH_PEERS) when first run. ARGS=--help lists the options.
bench: .venv/.dev
	$(BIN)/python -m benchmarks.throughput $(ARGS)

# PyTorch, JAX, the training frameworks and the table libraries are large, so their tests skip until this has been run.
torch: | $(BIN)/pip
	$(BIN)/pip install --quiet --constraint constraints.txt torch==2.13.0
	$(BIN)/pip install --quiet --constraint constraints.txt torch==2.13.0 accelerate lightning torchdata transformers
	$(BIN)/pip install --quiet --constraint constraints.txt datasets jax pandas polars

lint: .venv/.dev
	$(BIN)/ruff check
	$(BIN)/ruff format --check
	$(BIN)/mypy
	$(BIN)/lint-imports

format: .venv/.dev
	$(BIN)/ruff format
	$(BIN)/ruff check --fix

# Pins what is installed. To upgrade: empty constraints.txt, delete .venv, and run this.
constraints: .venv/.dev torch
	$(BIN)/pip freeze --exclude-editable --all --exclude pip --exclude torch > constraints.txt

$(BIN)/pip:
	@$(PYTHON) -c 'import sys; sys.exit(sys.version_info < (3, 11) and "batchfeed needs Python 3.11 or later; try make PYTHON=python3.11")'
	$(PYTHON) -m venv .venv

.venv/.run: $(INSTALLED_FROM) | $(BIN)/pip
	$(BIN)/pip install --quiet --constraint constraints.txt --editable .
	@touch $@

.venv/.dev: $(INSTALLED_FROM) | $(BIN)/pip
	$(BIN)/pip install --quiet --constraint constraints.txt --editable '.[dev]'
	@touch $@ .venv/.run
