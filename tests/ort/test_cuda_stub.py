"""The real CUDA provider's placement and copies, over stand-ins that compute no values.

Nothing here is a run on CUDA. Values are checked on the CPU.
"""

import multiprocessing
import shutil
from concurrent.futures import ProcessPoolExecutor
from dataclasses import replace

import numpy as np
import onnx
import pytest
from cuda_stub import build, count
from device_models import MODELS, assert_slices_stay_on_the_device, fitted
from helpers import X, save
from slicing import feeds_for
from test_device import LAYER_FEEDS, ML, SANDWICH, WIDE, layers

import graphcut
from graphcut.api.context import open_context
from graphcut.api.options import WriteOptions
from graphcut.ir.hidden import with_hidden_shapes
from graphcut.ort.finder import Finder
from graphcut.storage.read import read_model

pytestmark = pytest.mark.skipif(
    not (build.provider_library().exists() and shutil.which("gcc") and shutil.which("objdump")),
    reason="it needs onnxruntime-gpu for Linux, gcc and objdump",
)
RELU = "g (float[4] x) => (float[4] y) { y = Relu(x) }"


@pytest.fixture(scope="module", autouse=True)
def _stand_ins(tmp_path_factory):
    """Every process that starts from here on loads them."""
    build.build(folder := tmp_path_factory.mktemp("stub"))
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("LD_LIBRARY_PATH", str(folder))
        yield


@pytest.fixture(scope="module")
def ask(_stand_ins):
    """Call a function of `count`, in a process that has the stand-ins."""
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        yield lambda function, *arguments: pool.submit(function, *arguments).result()


@pytest.fixture
def traffic(ask, tmp_path):
    return lambda path, feeds: ask(count.traffic, tmp_path / path, feeds)


@pytest.fixture
def untried(monkeypatch):
    """Skip graphcut's trial of CUDA, which the stand-ins fail as they compute nothing."""
    monkeypatch.setattr(Finder, "attempt", lambda _, p: (replace(p, device="stand-ins"), True))


def test_auto_never_takes_the_stand_ins_for_a_gpu(cli):
    """To graphcut they are a GPU and its libraries, on which CUDA fails."""
    source = save(RELU)
    graphcut.split(source, "parts", parts=1, provider="cpu", validate=False)
    np.savez("x.npz", **X)
    for command in (
        ["validate", source, source],
        ["bisect", source, source],
        ["topo", source],
        ["fit", source],
        ["run", "parts", "--feeds", "x.npz"],
    ):
        ran = cli(*command)
        assert ran.code == 3 and "--provider cpu" in ran.err, command
        assert "validated" not in ran.out
    assert cli("validate", source, source, "--provider", "cuda").code == 3
    assert cli("validate", source, source, "--provider", "cpu").code == 0
    listed = graphcut.providers()
    assert listed.auto == "none" and [p.name for p in listed.providers if p.works] == ["cpu"]


@pytest.mark.parametrize("name", MODELS)
def test_a_fit_for_cuda_copies_no_more_to_the_host(name, ask, traffic, tmp_path):
    case = MODELS[name]
    source, result = fitted(case, "cuda")
    old, new = (ask(count.planned_ops, tmp_path / path) for path in (source, result.output))
    assert new["MemcpyToHost"] <= old["MemcpyToHost"]
    assert not [op for op in new if op == "Loop" or "Sequence" in op]
    for sizes in () if case.convolves else case.all_sizes:
        feeds = feeds_for(onnx.load(source), sizes)
        before, after = traffic(source, feeds), traffic(result.output, feeds)
        assert after.to_host.calls <= before.to_host.calls
        assert after.to_host.bytes <= before.to_host.bytes


def test_a_fit_for_the_cpu_would_wait_for_the_host(traffic):
    """Otherwise the test above could not fail."""
    case = MODELS["attention"]
    source, result = fitted(case, "cpu")
    feeds = feeds_for(onnx.load(source), case.dims)
    assert traffic(result.output, feeds).to_host.calls > traffic(source, feeds).to_host.calls


def test_each_tiling_that_cuda_is_given_stays_on_it(ask, tmp_path):
    assert_slices_stay_on_the_device("cuda", lambda path: ask(count.planned_ops, tmp_path / path))


def test_pins_and_hidden_shapes_copy_nothing(traffic):
    source, feeds = save(WIDE, opsets=ML), {"x": np.ones(1, np.float32)}
    pinned = graphcut.topo(source, mem_efficient=True, provider="cpu")
    assert pinned.pins
    hidden = save(with_hidden_shapes(read_model(pinned.output)).as_written(), "hidden.onnx")
    before = traffic(source, feeds)
    for path in (pinned.output, hidden):
        assert traffic(path, feeds).to_host == before.to_host


@pytest.mark.usefixtures("untried")
def test_parts_keep_their_values_on_the_device(traffic):
    source = save(layers(3))
    split = graphcut.split(source, "out", provider="cpu", validate=False)
    assert traffic(f"out/{split.parent}", LAYER_FEEDS) == traffic(source, LAYER_FEEDS)
    with graphcut.Runner("out", provider="cuda") as runner:
        assert runner.run(LAYER_FEEDS)["x3"].shape == (2, 32)
        assert runner.kept_on_device == ["x1", "x2"]


@pytest.mark.usefixtures("untried")
def test_split_for_cuda_leaves_only_what_it_lacks_to_the_host(ask, tmp_path):
    source = graphcut.fit(save(SANDWICH, opsets=ML), provider="cpu", validate=False).output
    result = graphcut.split(source, "out", for_provider="cuda", explain=True, validate=False)
    assert [part.device for part in result.parts] == ["accelerator", "host", "accelerator"]
    assert [p.node for p in result.placements if "does not take" in p.reason] == ["step"]
    assert any("fitted for cpu" in warning for warning in result.warnings)
    for part in result.parts[::2]:
        assert not ask(count.planned_ops, tmp_path / "out" / part.file)["MemcpyToHost"]


@pytest.mark.usefixtures("untried")
def test_naming_the_provider_fits_for_it():
    case = MODELS["attention"]
    options = {"dims": case.dims, "budget": case.budget, "validate": False}
    result = graphcut.fit(case.save(), provider="cuda", **options)
    assert result.fit.provider == "cuda" and result.fit.regions
    assert all(region.unrolled for region in result.fit.regions)
    again = graphcut.split(result.output, "out", for_provider="cuda", validate=False)
    assert not any("fitted for" in warning for warning in again.warnings)


@pytest.mark.usefixtures("untried")
def test_the_peak_on_the_device_has_its_kernels_scratch():
    """The kernel projects queries, keys and values, each as large as its one output."""
    text = """g (float[1,256,64] x, float[64,192] w, float[192] b) => (float[1,256,64] y) {
        y = com.microsoft.Attention<num_heads=2>(x, w, b) }"""
    source = save(text, opsets='"" : 17, "com.microsoft" : 1')
    with open_context(source, {"provider": "cuda"}, WriteOptions) as context:
        seen = context.probe.observe(context.reference, run=True)
    assert not context.warnings
    assert seen.measured.peak >= 4 * 256 * 64 * 4
