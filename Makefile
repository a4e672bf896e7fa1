PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
INSTALL := $(BIN)/python -m pip install --quiet --disable-pip-version-check

.PHONY: setup example test lint docs

setup: $(VENV)/installed

# The product alone, without TensorFlow, PyTorch and the tools for development.
$(VENV)/product: pyproject.toml requirements-dev.txt
	$(PYTHON) -m venv $(VENV)
	$(INSTALL) --no-compile -c requirements-dev.txt -e .
	touch $@

$(VENV)/installed: pyproject.toml requirements-dev.txt
	$(PYTHON) -m venv $(VENV)
	$(INSTALL) -r requirements-dev.txt -e .
	touch $(VENV)/product $@

example: $(VENV)/product
	mkdir -p build
	$(BIN)/onnxferry from-lbann examples/digits -o build/digits.onnx
	$(BIN)/python examples/digits/classify.py build/digits.onnx

test: setup
	$(BIN)/python -m pytest -q -n 2

lint: setup
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports --no-logo

# Rewrites the generated tables. A test fails while one is stale.
docs: setup
	$(BIN)/python -m tools.generate_docs
