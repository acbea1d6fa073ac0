PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin

.PHONY: demo test lint docs

demo: $(VENV)/demo.installed
	$(BIN)/python examples/engine.py

test: $(VENV)/dev.installed
	$(BIN)/python -m pytest -q -n logical --maxprocesses 4 --dist worksteal

lint: $(VENV)/dev.installed
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

docs: $(VENV)/dev.installed
	$(BIN)/sphinx-build -W --keep-going -q docs docs/_build

$(VENV)/%.installed: pyproject.toml constraints.txt
	$(PYTHON) -m venv $(VENV)
	$(BIN)/pip install -q --disable-pip-version-check -c constraints.txt -e ".[$*]"
	touch $@
