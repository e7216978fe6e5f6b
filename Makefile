PYTHON ?= python3
BIN := .venv/bin

.PHONY: demo test

demo: .venv/run-ready
	$(BIN)/lagrad demo

test: .venv/test-ready
	$(BIN)/pytest -q -n 4
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

.venv/run-ready: pyproject.toml constraints.txt
	$(PYTHON) -m venv .venv
	$(BIN)/pip install -q -c constraints.txt -e .
	touch $@

.venv/test-ready: .venv/run-ready
	$(BIN)/pip install -q -c constraints.txt -e '.[dev]'
	touch $@
