PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
export ORT_DISABLE_TELEMETRY := 1

.PHONY: demo test lint test-browser test-gpu bench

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
	$(BIN)/pytest --quiet --numprocesses auto --maxprocesses 8 -m 'not browser'

test-gpu: $(VENV)/installed
	$(BIN)/pip install --quiet --disable-pip-version-check --editable '.[cuda]'
	$(BIN)/pytest --quiet --gpu -m gpu

test-browser: $(VENV)/installed
	$(BIN)/pytest --quiet -m browser

# The peers bring the CPU onnxruntime, which must not share an environment with the GPU one.
$(VENV)-peers/installed: benchmarks/peers.txt
	$(PYTHON) -m venv $(VENV)-peers
	$(VENV)-peers/bin/pip install --quiet --disable-pip-version-check --requirement $<
	touch $@

bench: $(VENV)/installed $(VENV)-peers/installed
	$(BIN)/python benchmarks/bench.py --peers $(VENV)-peers/bin/python $(BENCH)
