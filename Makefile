# The package runs on later versions too, but onnxruntime and smt have no builds for them yet.
PYTHON ?= python$(shell cat .python-version)
VENV ?= .venv
BIN := $(VENV)/bin
# Python compiles what it imports, once, which is far less than pip would compile.
unexport PYTHONDONTWRITEBYTECODE

.PHONY: demo test lint docs gpu

demo: $(VENV)/demo.installed
	@$(BIN)/python examples/engine.py

test: $(VENV)/dev.installed
	$(BIN)/python -m pytest -q -n logical --maxprocesses 4 --dist worksteal

lint: $(VENV)/dev.installed
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

docs: $(VENV)/dev.installed
	$(BIN)/sphinx-build -W --keep-going -q docs docs/_build

# Runs in your own Python, which must have CUDA and the dev extra.
gpu: PYTHON = python3
gpu:
	$(PYTHON) -c "import torch; assert torch.cuda.is_available(), 'this torch sees no GPU'"
	$(PYTHON) -m pytest -q tests/devices/test_main_paths.py
	$(PYTHON) -m benchmarks.devices

$(VENV)/%.installed: pyproject.toml constraints.txt
	@echo "Installing into $(VENV), which takes a few minutes the first time."
	@$(PYTHON) -m venv $(VENV)
	@$(BIN)/pip install -qq --no-compile --disable-pip-version-check -c constraints.txt -e ".[$*]"
	@touch $@
