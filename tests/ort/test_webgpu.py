"""What is particular to WebGPU, or needs a plugin. Run by `make test-webgpu`."""

import json
import os
import shutil
from collections import Counter
from contextlib import closing
from pathlib import Path

import numpy as np
import onnx
import onnxruntime_ep_webgpu
import pytest
from device_models import MODELS, assert_slices_stay_on_the_device, fitted
from helpers import X, manifest, parts_of, run, save
from test_device import ML, ROWS, SANDWICH, WIDE, assert_close

import graphcut
from graphcut.ir import walk
from graphcut.ort.sessions import Runtime
from graphcut.storage.read import read_model

pytestmark = pytest.mark.device("webgpu")
RELU = "g (float[4] x) => (float[4] y) { [relu] y = Relu(x) }"


def steps(path, feeds):
    """Return the nodes that a default session runs on WebGPU, in order."""
    runtime = Runtime("webgpu")
    try:
        with runtime.open(read_model(path), "default", profile=True) as session:
            session.run(feeds)
            return session.profile()
    finally:
        runtime.close()


def pins(path):
    return [node for node in onnx.load(path).graph.node if node.name.startswith("graphcut.pin.")]


@pytest.mark.skipif("swiftshader" not in os.environ.get("VK_ICD_FILENAMES", ""), reason="a GPU")
def test_every_report_says_that_the_driver_is_software(cli):
    source = save(RELU)
    graphcut.split(source, "out", parts=1, validate=False)
    np.savez("x.npz", **X)
    for command in (
        ["providers"],
        ["validate", source, "--provider", "WebGpuExecutionProvider"],
        ["bisect", source, "--providers", "cpu,webgpu"],
        ["run", "out", "--feeds", "x.npz", "--provider", "WebGPU"],
    ):
        ran = cli(*command)
        assert ran.code == 0 and "SwiftShader, a software driver on the CPU" in ran.out


def test_a_plugin_is_loaded_from_its_file_and_gets_its_options(cli):
    library = shutil.copy(onnxruntime_ep_webgpu.get_library_path(), "my plugin.so")
    source = save("g (float[4] x) => (float[4] y) { [relu] h = Relu(x)  [neg] y = Neg(h) }")
    flags = ["--plugin", library, "--provider-option", "forceCpuNodeNames=neg", "--json"]
    ran = cli("validate", source, "--provider", "webgpu", *flags)
    assert (ran.code, ran.json["provider"], ran.json["cpu_nodes"]) == (0, "webgpu", ["neg"])
    ran = cli("validate", source, "--provider", "qnn", *flags)
    assert ran.code == 3 and "the plugin has only webgpu" in ran.err
    assert "no device 7" in cli("validate", source, "--provider", "webgpu:7").err


def test_pins_hold_the_order_and_copy_nothing():
    source, feeds = save(WIDE, opsets=ML), {"x": X["x"][:1]}
    on_cpu = graphcut.topo(source, "cpu.onnx", mem_efficient=True, provider="cpu").output
    again = graphcut.topo(on_cpu, "out.onnx", mem_efficient=True, provider="webgpu").output
    before, sized, after = (steps(path, feeds) for path in (source, on_cpu, again))

    def early(run):
        order = [step.name for step in run]
        return max(order.index("a"), order.index("b")) < min(order.index("f"), order.index("h"))

    def copies(run):
        return sum(step.op.startswith("Memcpy") for step in run)

    assert early(after) and not early(before)
    assert copies(after) == copies(before) < copies(sized)


def test_an_accelerators_part_has_pins_only_for_a_control_edge():
    source = save(WIDE, opsets=ML)
    graphcut.split(source, "plain", for_provider="webgpu", mem_efficient=True)
    assert not pins("plain/accelerator.onnx")
    graphcut.split(source, "ordered", for_provider="webgpu", control_edges=[("b", "f")])
    order = [s.name for s in steps("ordered/accelerator.onnx", {"x": X["x"][:1]})]
    assert order.index("b") < order.index("f")
    assert "Size" not in {node.op_type for node in pins("ordered/accelerator.onnx")}


def test_a_scalar_is_pinned_by_a_view():
    source = save(WIDE.replace("ReduceMin(e)", "ReduceMin <keepdims = 0> (e)"), opsets=ML)
    result = graphcut.topo(source, provider="webgpu", control_edges=[("b", "f")])
    ran = steps(result.output, {"x": X["x"][:1]})
    order = [step.name for step in ran]
    assert order.index("b") < order.index("f") and not result.warnings
    assert {step.provider for step in ran} == {"WebGpuExecutionProvider"}
    again = graphcut.prune(result.output, provider="webgpu", validate=False).output
    assert [n.op_type for n in pins(again)] == [n.op_type for n in pins(result.output)]
    assert "Flatten" in {node.op_type for node in pins(again)}


def test_an_edge_between_two_providers_is_an_error_in_one_session():
    text = (
        "g (float[1, 4] x) => (float[1, 4] a, float[1, 4] b) { [a] a = Hardmax(x)  [b] b = Neg(x) }"
    )
    options = {"control_edges": [("a", "b")]}
    with pytest.raises(graphcut.InputError, match="joins two providers"):
        graphcut.topo(save(text), provider="webgpu", **options)
    split = graphcut.split("model.onnx", for_provider="webgpu", **options)
    assert sum("joins two providers" in warning for warning in split.warnings) == 1
    assert not graphcut.topo("model.onnx", provider="cpu", **options).warnings


def test_shape_arithmetic_makes_no_part_of_its_own():
    """WebGPU takes the Shape between the host's nodes, and leaves the rest of it to the CPU."""
    source = save("""g (float[N, 4] x) => (int64[2, M] y) <int64[1] zero = {0}, int64[1] rest = {-1}> {
        [shape] s = Shape(x)  [rows] n = Gather(s, zero)  [target] t = Concat <axis = 0> (n, rest)
        [fold] r = Reshape(x, t)  [max] h = Hardmax(r)
        [again] s2 = Shape(h)  [fill] ones = ConstantOfShape <value = float[1] {1}> (s2)
        [find] y = NonZero(ones) }""")
    graphcut.split(source, "out", for_provider="webgpu")
    assert parts_of("out") == {
        "accelerator": ["shape", "rows", "target", "fold"],
        "host": ["max", "again", "fill", "find"],
    }


def test_split_for_looks_into_bodies_and_functions():
    source = save(
        """g (float[1, 4] x, bool c) => (float[1, 4] y) {
            [call] f = local.F(x)  [mish] m = Mish(f)
            [if] y = If(c) <then_branch = t () => (float[1, 4] p) { p = Neg(m) },
                else_branch = e () => (float[1, 4] q) { [inner] q = Hardmax(m) }> }
        <domain: "local", opset_import: ["" : 21]> F (a) => (b) { [held] b = Hardmax(a) }""",
        opsets='"" : 21, "local" : 1',
    )
    result = graphcut.split(source, for_provider="webgpu", explain=True)
    assert {p.node: p.reason.partition(":")[0] for p in result.placements} == {
        "call": "it holds held",
        "mish": "supported",
        "if": "it holds inner",
    }


def test_a_model_that_loads_only_on_the_provider_gets_its_types_there(cli):
    """onnxruntime has this layout of MaxPool for devices only."""
    source = save(
        """g (float[1, 4, 4, 4] x) => (float[1, 4, 4, 4] y) {
            ["/a/pool"] h = com.ms.internal.nhwc.MaxPool <kernel_shape = [1, 1]> (x)
            ["/b/y"] y = Neg(h) }""",
        opsets='"" : 17, "com.ms.internal.nhwc" : 17',
    )
    assert "cannot be inferred" in cli("split", source, "--tags", "--provider", "cpu").err
    assert cli("split", source, "--tags", "--provider", "webgpu", "-o", "out").code == 0
    assert onnx.load("out/b.onnx").graph.input[0].type.tensor_type.elem_type == 1


def test_generated_indices_are_tested_on_the_cpu():
    """WebGPU's Gather, like CUDA's, accepts an index that is out of range."""
    source = save("""g (float[N] x) => (float[1] y) <int32[1] i = {1}> { y = Gather(x, i) }""")
    assert graphcut.validate(source, source, provider="webgpu", feeds={"x": X["x"][:1]}).ok
    result = graphcut.validate(source, source, provider="webgpu")
    assert result.ok and result.coverage.rejected and {"N": 1} not in result.dims


def test_a_manifest_does_not_choose_the_provider():
    graphcut.split(save(SANDWICH, opsets=ML), "out", for_provider="webgpu", validate=False)
    content = manifest("out")
    content["parts"][0]["device"] = "webgpu"
    Path("out/manifest.json").write_text(json.dumps(content))
    assert "webgpu" not in graphcut.run("out", ROWS).providers.values()


def test_ray_runs_parts_on_the_provider():
    source = save(SANDWICH, opsets=ML)
    graphcut.split(source, "out", for_provider="webgpu", validate=False)
    options = {"forceCpuNodeNames": "y"}
    with graphcut.Runner("out", provider="webgpu", provider_options=options, ray=True) as runner:
        assert list(runner.providers.values()) == ["webgpu", "cpu", "webgpu"]
        assert_close(run(source, ROWS), runner.run(ROWS))
        assert [*runner.cpu_nodes.values()] == [["y"]]


@pytest.fixture
def planned_ops():
    """Count the ops of the graph that a default session would run, copies included."""
    with closing(Runtime("webgpu")) as runtime:

        def count(path):
            with runtime.open(read_model(path), "default", save=True) as session:
                ran = onnx.load(session.folder / "optimised.onnx", load_external_data=False)
            return Counter(node.op_type for node in walk.all_nodes(ran))

        yield count


@pytest.mark.parametrize("name", [name for name in MODELS if name != "aligned corners"])
def test_a_fit_for_webgpu_copies_no_more_to_the_host(name, planned_ops):
    source, result = fitted(MODELS[name], "webgpu")
    assert planned_ops(result.output)["MemcpyToHost"] <= planned_ops(source)["MemcpyToHost"]


def test_each_tiling_that_webgpu_is_given_stays_on_it(planned_ops):
    assert_slices_stay_on_the_device("webgpu", planned_ops)
