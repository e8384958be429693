"""Run by `make test-gpu`. Each test fails, and does not skip, when CUDA does not run."""

import pytest
from helpers import DEMO

import graphcut

pytestmark = pytest.mark.gpu


def test_one_model_on_cuda_equals_itself_on_the_cpu():
    result = graphcut.validate(DEMO)
    assert result.ok and result.provider == "cuda" and result.device != "CPU"


def test_auto_takes_cuda():
    assert graphcut.validate(DEMO, DEMO).provider == "cuda"


def test_a_split_is_checked_on_cuda():
    result = graphcut.split(DEMO, "out", provider="cuda").validation
    assert result.ok and result.provider == "cuda"


def test_memory_is_measured_on_cuda():
    result = graphcut.topo(DEMO, "out.onnx", mem_efficient=True, provider="cuda")
    assert result.validation.ok
    assert 0 < result.memory.measured_after < result.memory.measured_before
