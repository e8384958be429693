"""`fit --for`, with the device absent. What CUDA and WebGPU make of the results is in tests/ort."""

import onnx
import pytest
from device_models import MODELS, fitted
from helpers import save
from test_device import ML, WIDE

import graphcut
from graphcut.ir import walk

ATTENTION = MODELS["attention"]


def ops(path):
    return {node.op_type for node in walk.all_nodes(onnx.load(path))}


def metadata(path):
    return {entry.key: entry.value for entry in onnx.load(path).metadata_props}


def test_the_report_and_the_file_name_the_provider(cli):
    command = "fit", ATTENTION.save(), "--dim", "S=384", "--budget", "400KiB", "-o", "fit.onnx"
    ran = cli(*command, "--for", "CUDAExecutionProvider:1")
    assert ran.code == 0 and "fitted for cuda" in ran.out and "nothing ran on cuda" in ran.out
    assert "is within the budget" not in ran.out and "validated on cpu" in ran.out
    assert metadata("fit.onnx")["graphcut.fitted_for"] == "cuda"


def test_a_mistyped_provider_is_refused(cli):
    ran = cli("fit", ATTENTION.save(), "--for", "cudaa")
    assert ran.code == 2 and "nearest: cuda" in ran.err


def test_a_fused_attention_stays_whole():
    _, result = fitted(MODELS["fused attention"], "cuda")
    nodes = walk.all_nodes(onnx.load(result.output))
    (attention,) = (node for node in nodes if node.op_type == "Attention")
    assert walk.attribute(attention, "is_causal") and len(attention.input) == 3


@pytest.mark.parametrize("provider", ["tensorrt", "openvino"])
def test_a_provider_that_compiles_gets_no_control_flow(provider):
    _, result = fitted(ATTENTION, provider)
    assert not result.pins and not ops(result.output) & {"If", "Loop", "SequenceInsert", "Size"}


@pytest.mark.parametrize("provider", ["qnn", "coreml"])
def test_a_provider_of_fixed_sizes_gets_numbers_as_bounds(provider):
    fixed = ATTENTION._replace(text=ATTENTION.text.replace(",S", ",384"), dims={})
    source, result = fitted(fixed, provider)
    assert ops(result.output) - ops(source) <= {"Concat", "Constant", "Slice"}


def test_the_cpus_pins_are_replaced_or_removed():
    pinned = graphcut.topo(save(WIDE, opsets=ML), mem_efficient=True, provider="cpu").output
    assert "Size" in ops(pinned)
    options = {"use": "order", "provider": "cpu", "validate": False}
    webgpu = graphcut.fit(pinned, "webgpu.onnx", for_provider="webgpu", **options)
    assert webgpu.pins and "Size" not in ops(webgpu.output)
    assert not graphcut.fit(pinned, "qnn.onnx", for_provider="qnn", **options).pins


def test_loops_for_the_cpu_are_not_passed_off_as_fitted_for_a_gpu():
    _, result = fitted(ATTENTION, "cpu")
    assert metadata(result.output)["graphcut.fitted_for"] == "cpu" and "Loop" in ops(result.output)
    with pytest.raises(graphcut.InputError, match=r"fitted for cpu, and holds .*Loop"):
        graphcut.fit(result.output, for_provider="cuda", provider="cpu")


def test_bands_for_webgpu_have_no_pin_that_downloads_them():
    _, result = fitted(MODELS["bands"], "webgpu")
    assert result.pins and "Size" not in ops(result.output)


def test_slices_under_an_if_gain_by_the_estimate_too():
    """No session measures memory on WebGPU, so there the estimate decides."""
    options = {"dims": ATTENTION.dims, "provider": "cpu", "validate": False, "max_slowdown": 100}
    report = graphcut.fit(ATTENTION.save(), for_provider="cuda", **options).fit
    assert report.regions and report.estimated_after * 2 < report.estimated_before
