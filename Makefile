PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin

.PHONY: setup example test lint docs

setup: $(VENV)/installed

$(VENV)/installed: pyproject.toml requirements-dev.txt
	$(PYTHON) -m venv $(VENV)
	$(BIN)/python -m pip install --quiet --disable-pip-version-check -r requirements-dev.txt -e .
	touch $@

example: setup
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
