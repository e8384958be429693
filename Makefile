PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
export ORT_DISABLE_TELEMETRY := 1

.PHONY: demo test lint test-gpu

$(VENV)/installed: pyproject.toml
	$(PYTHON) -m venv $(VENV)
	$(BIN)/pip install --quiet --disable-pip-version-check --editable '.[dev]'
	touch $@

demo: $(VENV)/installed
	$(BIN)/graphcut split fixtures/demo.onnx --tags --prune --mem-efficient -o build/demo_split
	$(BIN)/graphcut validate fixtures/demo.onnx build/demo_split

lint: $(VENV)/installed
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports --no-cache

test: lint
	$(BIN)/pytest --quiet --numprocesses auto --maxprocesses 8

test-gpu: $(VENV)/installed
	$(BIN)/pip install --quiet --disable-pip-version-check --editable '.[cuda]'
	$(BIN)/pytest --quiet --gpu -m gpu
