PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin

.PHONY: demo demo-stop test lint bench

demo: $(VENV)/.demo-installed
	@$(BIN)/python examples/demo.py

demo-stop:
	@$(BIN)/python examples/demo.py --stop

test: $(VENV)/.dev-installed
	$(BIN)/pytest -n 3 $(ARGS)

lint: $(VENV)/.dev-installed
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

bench: $(VENV)/.bench-installed
	$(BIN)/python -m benchmarks $(ARGS)

# One stamp for each dependency group in pyproject.toml.
$(VENV)/.%-installed: pyproject.toml
	@$(PYTHON) -c 'import sys; sys.version_info >= (3, 10) or sys.exit("Python 3.10 or later is needed: make PYTHON=...")'
	test -x $(BIN)/pip || $(PYTHON) -m venv $(VENV)
	$(BIN)/pip install --quiet 'pip>=25.1'
	$(BIN)/pip install --quiet --editable '.[server]' --group $*
	@touch $@
