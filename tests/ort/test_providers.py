"""Providers, other environments and custom ops, as far as they can be tested with no device."""

import contextlib
import copy
import os
import shutil
import sys
import sysconfig
import venv
from pathlib import Path
from xml.etree import ElementTree

import numpy as np
import onnx
import onnxruntime
import pytest
from helpers import DEMO, DEMO_FEEDS, X, assert_same, parts_of, run, save
from hypothesis import given
from hypothesis import strategies as st

import graphcut
from graphcut.execute.folder import Folder
from graphcut.ort import child, devices
from graphcut.ort.assignment import read_assignment
from graphcut.ort.finder import Setup
from graphcut.ort.sessions import Runtime
from graphcut.ort.worker import Worker
from graphcut.plan.dag import Dag
from graphcut.plan.partition.alternate import alternate, settled

NEG = 'g (float[4] x) => (float[4] y) { ["/a/h"] h = Abs(x)  ["/b/y"] y = Neg(h) }'
#: NegPos is an op of onnxruntime-extensions, whose types ONNX cannot infer.
CUSTOM = """g (float[4] x) => (float[4] y) {
    [before] h = Neg(x)  [custom] low, high = ai.onnx.contrib.NegPos(h)  [after] y = Sub(high, low) }"""


def environment(folder, *packages):
    """Return the interpreter of a new environment that has only these packages."""
    venv.create(folder, symlinks=True)
    site = Path(sysconfig.get_path("purelib", vars={"base": folder}))
    for package in packages:
        source = Path(package.__file__).parent
        for found in source.parent.glob(f"{source.name}*"):
            if found.suffix != ".dist-info" and found.stem == source.name:
                (site / found.name).symlink_to(found)
    (site / "noisy.pth").write_text("import sys; print('a greeting from a start-up script')\n")
    return Path(folder) / "bin" / "python"


@pytest.fixture(scope="module")
def python(tmp_path_factory):
    return environment(tmp_path_factory.mktemp("other env"), np, onnxruntime)


@pytest.fixture
def extensions():
    library = pytest.importorskip("onnxruntime_extensions").get_library_path()
    return save(CUSTOM, "custom.onnx", opsets='"" : 17, "ai.onnx.contrib" : 1'), library


@pytest.mark.parametrize(
    ("flags", "code", "cause"),
    [
        (["--provider", "OpenVINOExecutionProvider"], 3, "it needs onnxruntime-openvino"),
        (["--provider", "vitisai"], 3, "--plugin"),
        (["--provider", "cdua"], 2, "nearest: cuda"),
        (["--provider", "cpu:1"], 2, "unknown provider"),
        (["--provider-option", "a=1"], 2, "name the provider"),
        (["--provider", "qnn", "--provider-option", "cuda:a=1"], 2, "cuda, which is not used"),
        (["--provider", "acme", "--plugin", DEMO], 3, "acme does not work here"),
        (["--provider", "acme", "--plugin", "absent.so"], 2, "no file 'absent.so'"),
        (["--custom-ops", DEMO], 2, "cannot load custom ops"),
        (["--python", "absent"], 2, "no executable"),
        (["--python", sys.prefix], 2, "name its interpreter"),
        (["--python", shutil.which("true")], 3, "does not start as Python"),
    ],
)
def test_what_is_missing_or_mistyped_is_named(cli, flags, code, cause):
    ran = cli("validate", DEMO, DEMO, *flags)
    assert ran.code == code and cause in ran.err


def test_the_list_says_what_works_and_why_the_rest_does_not(cli, no_cuda):
    ran = cli("providers", "--json")
    listed = {each["name"]: each for each in ran.json["providers"]}
    assert (ran.code, ran.json["auto"]) == (0, "cpu")
    assert ran.json["onnxruntime"] == onnxruntime.__version__ and listed["cpu"]["works"]
    assert not listed["cuda"]["works"] and listed["cuda"]["problem"]
    assert "onnxruntime-openvino" in listed["openvino"]["needs"]


def test_a_package_is_imported_only_for_its_own_provider(cli, monkeypatch):
    Path("onnxruntime_ep_acme.py").write_text("open('imported', 'w')\nraise OSError('no board')")
    monkeypatch.setenv("PYTHONPATH", os.getcwd())
    source = save(NEG, opsets='"" : 21, "acme" : 1')
    assert cli("split", source, "--tags", "-o", "out").code == 0
    assert not Path("imported").exists()
    ran = cli("validate", source, "--provider", "acme")
    assert ran.code == 3 and "no board" in ran.err


def test_another_environment_needs_only_onnxruntime_and_numpy(cli, python):
    source = save(NEG)
    ran = cli("validate", source, "--python", python, "--provider", "cpu")
    assert ran.code == 0 and f"of {python}) against graphcut's own cpu" in ran.out
    found = graphcut.bisect(source, python=python, provider="cpu")
    assert (found.compared, found.python, found.nodes) == ("providers", str(python), 2)
    result = graphcut.split(source, "out", python=python, mem_efficient=True).validation
    assert result.ok and result.python == str(python) and not result.across_runtimes
    with graphcut.Runner("out", python=python) as runner:
        assert_same(run(source, X), runner.run(X))
        assert runner._parts._worker.call(eval, "__import__('sys').prefix") == str(
            python.parents[1]
        )


def test_our_onnxruntime_never_stands_in_for_a_missing_one(cli, tmp_path):
    ran = cli("topo", DEMO, "-o", "out.onnx", "--python", environment(tmp_path / "bare", np))
    assert ran.code == 3 and "No module named 'onnxruntime'" in ran.err


def test_arrays_cross_to_the_child_whole():
    grid = np.arange(12, dtype=">i4").reshape(3, 4)
    values = [grid.T, grid[::2, ::-1], np.float16(2), np.array(True), np.zeros((0, 2))]
    values += [np.array([["a", "é"]], object), np.array(["ab", ""]), {1: [grid]}]
    with contextlib.closing(Worker()) as worker:
        echoed = worker.call(copy.copy, values)
    np.testing.assert_equal(echoed, values)
    assert [(v.dtype, v.shape) for v in echoed[:-1]] == [(v.dtype, v.shape) for v in values[:-1]]


def test_other_random_numbers_are_unchecked_and_hide_no_fault(cli, python, monkeypatch):
    """The other environment is given another seed, as another provider draws other numbers."""

    def opened(runtime, model, *arguments, provider=None, real=Runtime.open, **options):
        runtime.seed = int(bool(provider and provider.environment.python))
        return real(runtime, model, *arguments, provider=provider, **options)

    monkeypatch.setattr(Runtime, "open", opened)
    text = """g (float[4] x) => (float[4] y, float[4] z) {
        r = RandomNormalLike(x)  y = Add(x, r)  z = Abs(x) }"""
    ran = cli("validate", save(text), "--python", python, "--provider", "cpu", "--json")
    assert (ran.code, ran.json["status"]) == (3, "unchecked")
    assert "'y' cannot be compared: random ops" in ran.err
    assert [(o["name"], o["ok"]) for o in ran.json["outputs"]] == [("z", True)]
    graphcut.split("model.onnx", "out", parts=1, validate=False)
    wrong = save(text.replace("Abs", "Neg"), "wrong.onnx")
    assert graphcut.validate("model.onnx", wrong, provider="cpu").status == "mismatch"


def test_a_model_is_split_around_a_custom_op(cli, extensions, python):
    source, library = extensions
    ran = cli("validate", source, source)
    assert ran.code == 3 and "name its library with --custom-ops" in ran.err
    ran = cli("split", source, "--unsupported", "NegPos", "--custom-ops", library, "-o", "out")
    assert ran.code == 0 and list(parts_of("out").values()) == [["before"], ["custom"], ["after"]]
    with pytest.raises(graphcut.CheckError, match="--custom-ops"):
        graphcut.run("out", X)
    with graphcut.Runner("out", custom_ops=library) as runner:
        assert_same({"y": np.abs(X["x"])}, runner.run(X))
    assert graphcut.validate(source, python=python, provider="cpu", custom_ops=[library]).ok


def test_the_options_that_a_cuda_session_is_given(monkeypatch, tmp_path):
    """Only the arguments are checked: nothing runs on CUDA."""
    graphcut.split(DEMO, "out", max_memory="90KiB", feeds=DEMO_FEEDS, validate=False)
    monkeypatch.setattr(devices, "built_in", lambda: {"cuda": "CUDAExecutionProvider"})
    monkeypatch.setattr(onnxruntime, "preload_dlls", lambda: None)
    cuda = Setup(options={"cuda:use_tf32": "1", "qnn:other": "1"}).provider("cuda:1")
    folder = Folder(Path("out"))
    spec = folder.loadable({p.name: cuda for p in folder.manifest.parts}, 0, tmp_path)[0].spec
    _, (first, second) = devices.attach(cuda, spec.use, child.session_options(spec))
    assert second == "CPUExecutionProvider" and first == (
        "CUDAExecutionProvider",
        {
            "arena_extend_strategy": "kSameAsRequested",
            "cudnn_conv_use_max_workspace": "0",
            "cudnn_conv_algo_search": "HEURISTIC",
            "use_tf32": "1",
            "device_id": "1",
        },
    )


def test_the_log_says_where_nodes_went_when_the_session_cannot():
    log = [
        "ORT optimization- Force fallback to CPU execution for node: rows because the CPU is faster",
        "Node placements",
        " Node(s) placed on [CUDAExecutionProvider]. Number of nodes: 2",
        "  Relu (a (1))",
        "  MemcpyToHost (Memcpy)",
        " Node(s) placed on [CPUExecutionProvider]. Number of nodes: 3",
        "  Gather (rows)",
        "  Det ()",
        "  Size (graphcut.pin.0)",
    ]
    found = read_assignment(object(), log)
    assert (found.taken, found.preferred) == ([("a (1)", "Relu")], ["rows"])
    assert found.labels == ["rows", "an unnamed Det"]


def test_a_string_is_never_pinned():
    source = save("""g (float[4] x) => (string[4] s, float[4] y) {
        [text] s = Cast <to = 8> (x)  [y] y = Neg(x) }""")
    result = graphcut.topo(source, control_edges=[("y", "text")])
    pins = [n for n in onnx.load(result.output).graph.node if n.name.startswith("graphcut.pin.")]
    assert [list(pin.input) for pin in pins] == [["y"]]
    with pytest.raises(graphcut.InputError, match="cannot enforce"):
        graphcut.topo(source, control_edges=[("text", "y")])


def test_explain_groups_the_hosts_nodes_by_reason(cli):
    source = save("""g (float[4] x) => (float[4] y) {
        [n0] a = Erf(x)  [n1] b = Sin(a)  [n2] c = Neg(b)  [n3] d = Erf(c)  [n4] y = Sin(d) }""")
    out = cli("split", source, "--unsupported", "Erf,Sin", "--explain", "--dry-run").out
    assert [row.split()[0] for row in out.splitlines()[1:6]] == ["n0", "n3", "n1", "n4", "n2"]


@given(st.data())
def test_nodes_that_may_be_anywhere_cost_no_part(data):
    size = data.draw(st.integers(1, 7))
    reads = [tuple(data.draw(st.sets(st.integers(0, n), max_size=2))) for n in range(size)]
    dag = Dag(reads, [(n + 1,) for n in range(size)], size + 1, [size], [])
    device = data.draw(st.lists(st.integers(0, 1), min_size=size, max_size=size))
    anywhere = sorted(data.draw(st.sets(st.integers(0, size - 1), max_size=3)))

    def parts(chosen):
        return len(alternate(dag, chosen, range(size), [1] * (size + 1)).labels)

    choices = (
        [bits >> anywhere.index(n) & 1 if n in anywhere else d for n, d in enumerate(device)]
        for bits in range(1 << len(anywhere))
    )
    assert parts(settled(dag, device, anywhere)) == min(map(parts, choices))


def test_a_junit_failure_has_text(cli):
    cli("validate", save(NEG), save(NEG.replace("Abs", "Neg"), "b.onnx"), "--junit", "r.xml")
    assert "'y' of model differs" in ElementTree.parse("r.xml").find(".//failure").text
