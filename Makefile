PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
export ORT_DISABLE_TELEMETRY := 1

.PHONY: demo test lint lint-action test-browser test-cuda-stub test-walkthrough \
  test-device test-gpu test-webgpu test-providers bench

$(VENV)/installed: pyproject.toml
	$(PYTHON) -m venv $(VENV)
	$(BIN)/pip install --quiet --disable-pip-version-check --editable '.[dev]'
	$(BIN)/python -m compileall -q graphcut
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
	$(BIN)/pytest --quiet --numprocesses auto --maxprocesses 8 --dist worksteal \
	  -m 'not browser and not device' --ignore tests/ort/test_cuda_stub.py \
	  --ignore tests/cli/test_walkthrough.py

# The real CUDA provider's placement and copies, over stand-ins that compute no values.
test-cuda-stub: $(VENV)/installed
	$(BIN)/pytest --quiet tests/ort/test_cuda_stub.py

test-walkthrough: $(VENV)/installed
	$(BIN)/pytest --quiet tests/cli/test_walkthrough.py

lint-action: $(VENV)/installed
	actionlint
	$(BIN)/pytest --quiet tests/cli/test_action.py -k actionlint

# The device suite, on any provider: make test-device PROVIDER=qnn DEVICE_PYTHON=qnn/bin/python
DEVICE_SUITE = $(BIN)/pytest --quiet --numprocesses 2 tests/ort/test_device.py
test-device: $(VENV)/installed
	$(DEVICE_SUITE) --provider=$(PROVIDER) --python=$(DEVICE_PYTHON)

test-gpu: $(VENV)/installed
	$(BIN)/pip install --quiet --disable-pip-version-check --editable '.[cuda]'
	$(DEVICE_SUITE) --provider=cuda

# WebGPU on the software driver that comes with Chromium or Chrome. It needs libvulkan.so.1.
BROWSERS := /usr/lib/chromium /usr/lib/chromium-browser /usr/lib64/chromium-browser /opt/google/chrome
SWIFTSHADER ?= $(firstword $(wildcard $(BROWSERS:=/vk_swiftshader_icd.json)))
test-webgpu: $(VENV)/installed
	@test -n "$(SWIFTSHADER)" || { echo "set SWIFTSHADER to Chromium's vk_swiftshader_icd.json" >&2; exit 2; }
	ORT_WEBGPU_EP_ALLOW_SOFTWARE_ADAPTER=1 VK_ICD_FILENAMES="$(SWIFTSHADER)" \
	  XDG_RUNTIME_DIR="$${XDG_RUNTIME_DIR:-$(abspath $(VENV))}" \
	  $(DEVICE_SUITE) tests/ort/test_webgpu.py --provider=webgpu

# Other builds of onnxruntime, each in an environment of its own, for --python.
RUNTIME_openvino := onnxruntime-openvino
RUNTIME_oldest := onnxruntime==1.23.*
$(VENV)-ort-%/installed:
	$(PYTHON) -m venv $(@D)
	$(@D)/bin/pip install --quiet --disable-pip-version-check '$(RUNTIME_$*)'
	touch $@

test-providers: test-webgpu $(VENV)-ort-openvino/installed $(VENV)-ort-oldest/installed
	$(DEVICE_SUITE) --provider=openvino --python=$(VENV)-ort-openvino/bin/python
	$(DEVICE_SUITE) --provider=cpu --python=$(VENV)-ort-oldest/bin/python

test-browser: $(VENV)/installed
	$(BIN)/pytest --quiet -m browser

# The peers bring the CPU onnxruntime, which must not share an environment with the GPU one.
$(VENV)-peers/installed: benchmarks/peers.txt
	$(PYTHON) -m venv $(VENV)-peers
	$(VENV)-peers/bin/pip install --quiet --disable-pip-version-check --requirement $<
	touch $@

bench: $(VENV)/installed $(VENV)-peers/installed
	$(BIN)/python benchmarks/bench.py --peers $(VENV)-peers/bin/python $(BENCH)
