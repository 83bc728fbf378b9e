PYTHON ?= python3
BIN := .venv/bin
# The releases that the tests and the published figures use.
PINS := torch==2.13.0 transformers==5.15.0

.PHONY: demo test lint

demo: .venv/installed
	$(BIN)/purm demo --out runs/demo

test: .venv/installed-dev
	$(BIN)/pytest

lint: .venv/installed-dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports
	$(BIN)/shellcheck .ci/run $$(find examples launch -name '*.sh' -o -name '*.sbatch')

.venv/installed: pyproject.toml setup.py
	$(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet $(PINS) --editable .
	touch $@

.venv/installed-dev: .venv/installed
	$(BIN)/pip install --quiet $(PINS) --editable '.[dev]'
	touch $@
