"""Mapped weights, judged by plain onnxruntime and by the independent measure of a process."""

import json
import re
import subprocess
import sys
from pathlib import Path

import numpy as np
import onnx
import pytest
from helpers import parse, run, save
from onnx import numpy_helper

import graphcut
from graphcut import InputError
from graphcut.ir import mapped, walk
from graphcut.passes.memory.weights.divide import Divider
from graphcut.passes.memory.weights.share import read_in_place, shared
from graphcut.storage.read import read_model
from graphcut.storage.weight_file import WeightFile
from graphcut.storage.write import write_model

MIB = 1 << 20
RNG = np.random.default_rng(0)
MEASURE = Path(__file__).parents[2] / "benchmarks" / "ort_private.py"


def normal(*shape, dtype=np.float32):
    return RNG.normal(0, 0.05, shape).astype(dtype)


def model_of(text, opsets='"" : 17', **weights):
    proto = parse(text, opsets)
    proto.graph.initializer.extend(numpy_helper.from_array(w, name) for name, w in weights.items())
    return save(proto)


def written(model):
    write_model(model, Path("out.onnx"), "external")
    onnx.checker.check_model("out.onnx", full_check=True)
    return onnx.load("out.onnx", load_external_data=False)


def assert_same(feeds, result="out.onnx", atol=1e-5):
    expected = run("model.onnx", feeds, optimise=True)
    for optimise in (False, True):
        for name, got in run(result, feeds, optimise=optimise).items():
            assert got.shape == expected[name].shape
            np.testing.assert_allclose(got, expected[name], atol=atol)


def language_model(width=256, words=12_000, layers=8):
    """Its head is stored a second time, transposed."""
    body = "".join(f"m{n} = MatMul(h{n}, w{n}) h{n + 1} = Tanh(m{n}) " for n in range(layers))
    text = f"""g (int64[B,S] ids) => (float[B,S,{words}] y) {{
        h0 = Gather(table, ids) {body} y = MatMul(h{layers}, head) }}"""
    table = normal(words, width)
    inner = {f"w{n}": normal(width, width) for n in range(layers)}
    return model_of(text, table=table, head=table.T.copy(), **inner)


def ids(*shape):
    return {"ids": RNG.integers(0, 100, shape)}


@pytest.mark.skipif(sys.platform != "linux", reason="only Linux tells private memory")
def test_a_process_stays_within_the_limit(processes):
    np.savez("feeds.npz", **ids(1, 4))
    report = graphcut.fit(language_model(), "out.onnx", feeds="feeds.npz", max_memory="13MiB").fit
    printed = subprocess.check_output(
        [sys.executable, MEASURE, "feeds.npz", "model.onnx", "out.onnx"]
    )
    before, after = (json.loads(line)["private_bytes"] for line in printed.splitlines())
    assert after <= 13 * MIB < before / 2 and report.within_max_memory
    assert report.process_after.private_bytes == pytest.approx(after, abs=2 * MIB)
    assert report.weights.shared_bytes == 12_000 * 256 * 4 and report.weights.divided == 1
    on_disk = sum(file.stat().st_size for file in Path().glob("out.onnx*"))
    assert report.process_after.file_bytes == pytest.approx(on_disk, abs=1000)
    old, new = (onnx.load(name, load_external_data=False) for name in ("model.onnx", "out.onnx"))
    assert (new.graph.input, new.graph.output) == (old.graph.input, old.graph.output)
    for shape in ((3, 5), (0, 2), (2, 0)):
        assert_same(ids(*shape))

    # Another kind of CPU packs in another way, and so finds none of the stored forms.
    data = Path("out.onnx").read_bytes()
    other, forms = re.subn(rb"\+\d{10}", b"+1234567890", data)
    Path("other.onnx").write_bytes(other)
    assert forms
    assert_same(ids(1, 3), "other.onnx")

    # Other commands see a plain graph, and keep the file as it is.
    assert not any(mapped.PREFIX in node.name for node in read_model("out.onnx").graph.node)
    graphcut.topo("out.onnx", "sorted.onnx", validate=False)
    assert Path("sorted.onnx.data").stat().st_size == Path("out.onnx.data").stat().st_size

    # A second fit starts afresh.
    again = graphcut.fit(
        "out.onnx", "again.onnx", feeds="feeds.npz", max_memory="1GiB", validate=False
    )
    assert again.fit.weights is None and b"prepacked" not in Path("again.onnx").read_bytes()


def test_estimates_alone_refuse_or_advise():
    options = {"dims": {"B": 1, "S": 4}, "validate": False}
    with pytest.raises(
        InputError, match=r"(?s)lowest found is .* as estimated.*onnxruntime itself"
    ):
        graphcut.fit(language_model(), "out.onnx", max_memory="1MiB", **options)
    with pytest.raises(InputError, match="--inline keeps them from being mapped"):
        graphcut.fit("model.onnx", "out.onnx", max_memory="16MiB", storage="inline", **options)
    with pytest.raises(InputError, match="limits a process on the CPU"):
        graphcut.fit("model.onnx", "out.onnx", max_memory="16MiB", for_provider="cuda", **options)
    assert not Path("out.onnx").exists()
    report = graphcut.fit("model.onnx", "out.onnx", **options).fit
    assert report.next_command == "graphcut fit model.onnx --dim B=1 --dim S=4 --external-data"
    assert report.weights is None and not Path("out.onnx.data").exists()
    report = graphcut.fit("model.onnx", "out.onnx", storage="external", **options).fit
    assert report.weights.packed_bytes and not report.process_after.measured
    graphcut.fit("out.onnx", "gpu.onnx", for_provider="cuda", **options)
    assert not re.search(rb"prepacked|graphcut\.mapped", Path("gpu.onnx").read_bytes())


def test_views_serve_bodies_and_are_read_back_as_marks():
    text = """g (float[N,32] x, int64 n, bool c) => (float[N,32] y) {
        first = MatMul(x, w)
        y = Loop<body = b (int64 i, bool go, float[N,32] h) => (bool on, float[N,32] next) {
            on = Identity(go)  next = MatMul(h, w) }>(n, c, first) }"""
    plain = read_model(model_of(text, w=normal(32, 32)))
    proto = written(plain.with_storage(mapped.mark))
    products = [n for n in walk.all_nodes(proto) if n.op_type == "MatMul"]
    assert [node.input[1].startswith(mapped.PREFIX) for node in products] == [True, True]
    assert_same({"x": normal(3, 32), "n": np.array(2), "c": np.array(True)})
    back = read_model("out.onnx")
    assert back.graph.node == plain.graph.node and mapped.is_marked(back.graph.initializer[0])
    write_model(back, Path("inline.onnx"), "inline")
    assert onnx.load("inline.onnx").graph == onnx.load("model.onnx").graph


WIDENED = {
    "cast": ("w{n} = Cast<to=1>(s{n})", np.float16),
    "dequantised": ("w{n} = DequantizeLinear(s{n}, scale)", np.int8),
}


@pytest.mark.parametrize("kind", WIDENED)
def test_weights_are_widened_one_at_a_time(kind):
    widen, dtype = WIDENED[kind]
    body = "".join(widen.format(n=n) for n in range(6))
    body += "".join(f" m{n} = Mul(h{n}, w{n}) h{n + 1} = ReduceSum(m{n})" for n in range(6))
    stored = {f"s{n}": RNG.integers(-3, 3, (256, 256)).astype(dtype) for n in range(6)}
    text = f"g (float[1,1] h0) => (float[1,1] h6) {{ {body} }}"
    model = read_model(model_of(text, scale=np.float32(1e-2), **stored))
    written(model.with_storage(lambda t: mapped.mark(t) if t.name in stored else None))
    assert graphcut.inspect("out.onnx").peak_bytes.measured in range(2 * 256 * 1024, 3 * 256 * 1024)


PRODUCTS = {
    "matmul": ("y = MatMul(x, w)", {"w": normal(32, 200)}),
    "gemm": ("y = Gemm<transB=1, alpha=2.0>(x, w, b)", {"w": normal(200, 32), "b": normal(200)}),
    "transposed": ("t = Transpose(w) y = MatMul(x, t)", {"w": normal(200, 32)}),
    "cast": ("c = Cast<to=1>(w) y = MatMul(x, c)", {"w": normal(32, 200, dtype=np.float16)}),
    "dequantised": (
        "d = DequantizeLinear<axis=1>(w, s) y = MatMul(x, d)",
        {"w": RNG.integers(-9, 9, (32, 200), np.int8), "s": normal(200)},
    ),
    "4 bits": (
        "y = com.microsoft.MatMulNBits<K=32, N=200, bits=4, block_size=16>(x, w, s)",
        {"w": RNG.integers(0, 255, (200, 2, 8), np.uint8), "s": normal(400)},
    ),
    "lookup": ("m = ArgMax<axis=1, keepdims=0>(x) y = Gather(w, m)", {"w": normal(32, 200)}),
}


@pytest.mark.parametrize("kind", PRODUCTS)
def test_a_divided_weight_computes_the_same(kind):
    body, weights = PRODUCTS[kind]
    text = f"g (float[N,32] x) => (float[N,200] y) {{ {body} }}"
    model = read_model(model_of(text, '"" : 17, "com.microsoft" : 1', **weights))
    with WeightFile() as file:
        proto = written(Divider(file).divided(model, 1000, lambda _: True))
    assert len(proto.graph.node[-1].input) == 4 and "w" not in {
        t.name for t in proto.graph.initializer
    }
    assert_same({"x": normal(5, 32)}, atol=2e-2 if kind == "dequantised" else 1e-5)


def test_only_equal_weights_are_shared():
    w = normal(40, 40)
    nearly = w.T.copy()
    nearly[20, 20] += 1
    text = """g (float[N,40] x) => (float[N,40] y) {
        a = MatMul(x, w)  b = MatMul(a, same)  c = MatMul(b, flipped)  y = MatMul(c, nearly) }"""
    model = read_model(model_of(text, w=w, same=w, flipped=w.T.copy(), nearly=nearly))
    proto = written(read_in_place(shared(model)))
    assert 2 * w.nbytes <= Path("out.onnx.data").stat().st_size < 3 * w.nbytes
    assert "Transpose" not in {node.op_type for node in proto.graph.node}
    assert_same({"x": normal(3, 40)})


def test_a_large_model_is_never_loaded_whole(monkeypatch, processes):
    monkeypatch.setattr("graphcut.ort.machine._LARGE", 12 * MIB)
    result = graphcut.fit(language_model(), "out.onnx", feeds=ids(1, 4), max_memory="16MiB")
    assert not result.fit.process_before.measured and result.fit.seconds_before is None
    assert (
        result.fit.process_after.private_bytes <= 16 * MIB and result.validation.status == "match"
    )


def test_split_divides_a_weight_that_no_part_can_hold():
    result = graphcut.split(
        language_model(layers=1), "parts", max_memory="9MiB", dims={"B": 1, "S": 4}
    )
    assert all(part.measured_bytes <= 9 * MIB for part in result.parts)
    assert result.validation.status == "match" and "divided 2 weights" in result.warnings[0]
