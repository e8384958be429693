"""Run by `make test-gpu`. Each test fails, and does not skip, when CUDA does not run."""

import numpy as np
import pytest
from helpers import DEMO, DEMO_FEEDS, run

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


def test_parts_run_on_cuda_and_the_cpu():
    graphcut.split(DEMO, "out", validate=False)
    with graphcut.Runner("out", provider="cuda", on={"head": "cpu"}) as runner:
        actual = runner.run(DEMO_FEEDS)
        assert runner.providers == {"embed": "cuda", "encoder": "cuda", "head": "cpu"}
    np.testing.assert_allclose(
        actual["logits"], run(DEMO, np.load(DEMO_FEEDS))["logits"], atol=1e-2
    )


def test_bisect_finds_no_culprit_between_the_cpu_and_cuda():
    result = graphcut.bisect(DEMO, providers="cpu,cuda")
    assert result.provider == "cuda" and not result.culprits
