"""Data sets: each way of naming samples, and checks that run them in batches."""

import tracemalloc

import numpy as np
import onnx
import pytest

import graphcut
from graphcut.errors import InputError
from graphcut.inputs import samples
from graphcut.inputs.feeds import load_feeds


def model(body, inputs="float[n,4] x"):
    head = '<ir_version: 8, opset_import: ["" : 17]>'
    return onnx.parser.parse_model(f"{head} g ({inputs}) => (float[n,4] y) {{ {body} }}")


RELU, ABS = model("y = Relu(x)"), model("y = Abs(x)")


def row(value, rows=1):
    return np.tile(np.float32([value, 1, 2, 3]), (rows, 1))


def loaded(feeds, proto=RELU):
    return load_feeds(feeds, proto.graph.input, proto.graph.input)


def test_every_way_to_name_samples_gives_them_in_order(tmp_path):
    (tmp_path / "arrays").mkdir()
    for number in range(12):
        np.savez(tmp_path / f"s{number}.npz", x=row(number))
        np.save(tmp_path / "arrays" / f"{number}.npy", row(number))
    (tmp_path / "s3.npz").rename(tmp_path / "s3.NPZ")
    (tmp_path / "._s1.npz").write_text("what macOS leaves behind")
    buffer = row(0)

    def reusing_one_buffer():
        for buffer[0, 0] in range(12):
            yield {"x": buffer}

    for feeds in (
        tmp_path,
        str(tmp_path / "s*"),
        tmp_path / "arrays",
        tmp_path / "**" / "*.npy",
        map(row, range(12)),
        reusing_one_buffer(),
    ):
        found = loaded(feeds)
        for _ in range(2):
            assert [values["x"][0, 0] for values in found] == list(range(12))


def test_bad_feeds_are_named(tmp_path):
    np.savez(tmp_path / "good.npz", x=row(1))
    np.savez(tmp_path / "wide.npz", x=np.ones((1, 5)))
    np.save(tmp_path / "one.npy", row(1))
    (tmp_path / "empty").mkdir()
    for feeds, message in (
        (tmp_path, r"wide.npz: the input 'x' has shape \[1, 5\]"),
        (tmp_path / "*.pb", "matches no file"),
        (tmp_path / "empty", "holds no .npz or .npy file"),
        (iter([]), "hold no sample"),
        (iter([{"x": row(1)}, 7]), "feeds are a path"),
    ):
        with pytest.raises(InputError, match=message):
            list(loaded(feeds))
    with pytest.raises(InputError, match=r"one\.npy is one array, and the model takes 2 inputs"):
        list(loaded(tmp_path / "one.npy", model("y = Add(x, z)", "float[n,4] x, float[n,4] z")))


@pytest.mark.parametrize(
    ("limits", "ok"), [({}, False), ({"min_top1": 0.8}, True), ({"min_top1": 0.95}, False)]
)
def test_batches_give_the_verdict_of_the_whole(tmp_path, monkeypatch, limits, ok):
    """Only the second sample has another winner, so its own batch is below either share."""
    for number in range(10):
        np.savez(tmp_path / f"{number}.npz", x=row(-3.5 if number == 1 else 30 * (number % 2)))
    whole = graphcut.validate(RELU, ABS, feeds=tmp_path, **limits)
    monkeypatch.setattr(samples, "_BATCH_BYTES", 70)
    batched = graphcut.validate(RELU, ABS, feeds=tmp_path, **limits)
    assert batched == whole and batched.ok == ok and batched.samples == 10
    if not ok:
        assert batched.failing_sample.name == str(tmp_path / "1.npz")
        assert batched.failing_sample.feeds["x"][0, 0] == -3.5


def test_memory_does_not_grow_with_the_samples(tmp_path, monkeypatch):
    monkeypatch.setattr(samples, "_BATCH_BYTES", 1 << 20)
    peaks = []
    for total in (8, 48):
        for number in range(total):
            np.savez(tmp_path / f"{number}.npz", x=row(number, 8192))
        tracemalloc.start()
        assert graphcut.validate(RELU, ABS, feeds=tmp_path).samples == total
        peaks.append(tracemalloc.get_traced_memory()[1])
        tracemalloc.stop()
    assert peaks[1] < peaks[0] + (2 << 20)  # the further samples and results are 10 MiB


def test_bisect_finds_a_fault_that_only_a_late_sample_shows():
    given = [{"x": row(-1 if number == 30 else 1)} for number in range(40)]
    assert [culprit.op for culprit in graphcut.bisect(RELU, ABS, feeds=iter(given)).culprits] == [
        "Abs"
    ]
