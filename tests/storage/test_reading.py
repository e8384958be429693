"""The wire reader, external data, and files that are no model."""

import random
import re
import tracemalloc
from pathlib import Path

import numpy as np
import onnx
import pytest
from google.protobuf.message import DecodeError
from helpers import DEMO, parse, save
from onnx import helper, numpy_helper

import graphcut
from graphcut.storage import wire, write
from graphcut.storage.read import read_proto


def weights_everywhere():
    """Return a model with a large weight in each place that can hold one."""
    model = parse(
        """g (float[512] x, bool c) => (float[512] y) {
            ["/a/k"] k = Constant()  ["/a/h"] h = Sum(x, k, w, f)
            ["/b/if"] r = If(c) <then_branch = a () => (float[512] t) { t = Add(h, inner) },
                                 else_branch = b () => (float[512] e) { e = Neg(h) }>
            ["/b/y"] y = local.F(r) }
        <domain: "local", opset_import: ["" : 21]> F (u) => (v) { k = Constant()  v = Mul(u, k) }""",
        '"" : 21, "local" : 1',
    )

    def big(name, start):
        return numpy_helper.from_array(np.arange(start, start + 512, dtype=np.float32), name)

    typed = helper.make_tensor("f", onnx.TensorProto.FLOAT, [512], range(512))
    model.graph.initializer.extend([big("w", 1), typed])
    model.graph.node[0].attribute.append(helper.make_attribute("value", big("k", 2)))
    model.graph.node[2].attribute[0].g.initializer.append(big("inner", 3))
    model.functions[0].node[0].attribute.append(helper.make_attribute("value", big("fk", 4)))
    return model


def save_external(path, **options):
    Path(path).parent.mkdir(parents=True, exist_ok=True)
    onnx.save(
        weights_everywhere(), path, save_as_external_data=True, convert_attribute=True, **options
    )
    return Path(path)


def test_a_round_trip_gives_the_same_model_and_holds_no_weight():
    source = save(weights_everywhere())
    assert len(read_proto(source)[1]) < 2048 < source.stat().st_size / 5
    output = graphcut.topo(source, validate=False).output
    assert onnx.load(output).SerializeToString() == source.read_bytes()


def test_memory_does_not_grow_with_the_weights():
    model = parse('g (float[1] x) => (float[N] y) { ["/a/h"] h = Neg(x)  ["/b/y"] y = Add(h, w) }')
    model.graph.initializer.append(numpy_helper.from_array(np.ones(2**24, np.float32), "w"))
    source = save(model)
    graphcut.split(DEMO, "warm", validate=False)
    tracemalloc.start()
    graphcut.split(source, "out", validate=False)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 2**23
    assert onnx.load("out/parent.onnx").graph.initializer == model.graph.initializer


def mutated(data, rng):
    data = bytearray(data)
    # Weights are most of the file, so aim at the bytes around them.
    words = re.finditer(rb"[a-zA-Z/]{2,}|[\x22\x4a]\x80\x10", data)
    places = [at for word in words for at in range(max(word.start() - 6, 2), word.end() + 2)]
    for _ in range(rng.randint(1, 3)):
        at = rng.choice(places) + rng.randint(-2, 2)
        junk = rng.choice(
            [rng.randbytes(1), b"\xff" * 9, b"\x0b\x0c", b"\x25\0\0\0\0", b"\x4a\x00", b""]
        )
        data[at : at + (len(junk) if rng.random() < 0.85 else rng.randrange(3))] = junk
    if rng.random() < 0.1:
        data += data[: rng.choice([len(data), rng.randrange(len(data))])]
    return bytes(data)


def test_the_reader_agrees_with_protobuf_on_any_bytes():
    original, rng, agreed = weights_everywhere().SerializeToString(), random.Random(0), 0
    path = Path("fuzz.onnx")
    for number in range(3000):
        data = mutated(original, rng) if number % 10 else rng.randbytes(rng.randrange(64))
        path.write_bytes(data)
        try:
            expected = onnx.ModelProto.FromString(data)
        except DecodeError:
            expected = None
        try:
            proto, _ = read_proto(path)
        except graphcut.InputError:
            assert expected is None or not expected.HasField("graph") or not expected.opset_import
            continue
        pieces = wire.fragments(proto.SerializeToString())
        again = b"".join(p.read() if hasattr(p, "read") else p for p in pieces)
        assert onnx.ModelProto.FromString(again).SerializeToString() == expected.SerializeToString()
        agreed += 1
    assert agreed > 300


def test_a_damaged_model_never_gives_a_traceback(cli):
    original, rng = weights_everywhere().SerializeToString(), random.Random(1)
    for number in range(400):
        Path("fuzz.onnx").write_bytes(mutated(original, rng))
        command = ["topo", "--prune"] if number % 2 else ["split", "--tags", "--dry-run"]
        assert cli(command[0], "fuzz.onnx", *command[1:], "--no-validate").code in (0, 2)


@pytest.mark.parametrize("one_file", [True, False])
def test_external_data_stays_external_aligned_and_minimal(one_file):
    source = save_external("in/m.onnx", all_tensors_to_one_file=one_file, location="sub.bin")
    assert graphcut.split(source, "out").validation.exact
    for part, weights in (("a", 2), ("b", 2), ("parent", 4)):
        assert Path(f"out/{part}.onnx.data").stat().st_size == 2048 * weights + len(write.DATA_MARK)
    entries = onnx.load("out/a.onnx", load_external_data=False).graph.initializer[0].external_data
    assert {e.key: e.value for e in entries} == {
        "location": "a.onnx.data",
        "offset": "0",
        "length": "2048",
    }


def test_weights_of_odd_sizes_are_aligned():
    model = parse("g () => (float[N] y) { y = Concat <axis = 0> (a, b, c) }")
    sizes = {"a": 257, "b": 259, "c": 1025}
    model.graph.initializer.extend(
        numpy_helper.from_array(np.ones(n, np.float32), k) for k, n in sizes.items()
    )
    assert graphcut.topo(save(model), "out.onnx", storage="external").validation.exact
    written = onnx.load("out.onnx", load_external_data=False).graph.initializer
    assert [int(tensor.external_data[1].value) for tensor in written] == [0, 1088, 4096]


def test_storage_can_be_changed_both_ways(cli):
    source = save(weights_everywhere())
    assert cli("topo", source, "--external-data", "-o", "e.onnx").code == 0
    assert Path("e.onnx").stat().st_size < 2048
    assert cli("topo", "e.onnx", "--inline", "-o", "i.onnx").code == 0
    assert (
        not Path("i.onnx.data").exists()
        and onnx.load("i.onnx").functions == onnx.load(source).functions
    )


def test_a_model_near_the_limit_moves_to_external_data(monkeypatch):
    monkeypatch.setattr(write, "MAX_INLINE", 4096)
    assert graphcut.topo(save(weights_everywhere()), "out.onnx").validation.exact
    assert Path("out.onnx.data").exists()
    monkeypatch.setattr(write, "MAX_FILE", 4096)
    with pytest.raises(graphcut.InputError, match="leave out --inline"):
        graphcut.topo("out.onnx", "again.onnx", storage="inline")


def test_a_model_in_the_hugging_face_cache():
    save_external("cache/blobs/m.onnx", location="m.data")
    Path("cache/snapshots/rev").mkdir(parents=True)
    for name, blob in (("m.onnx", "1111"), ("m.data", "2222")):
        Path("cache/blobs", name).rename(f"cache/blobs/{blob}")
        Path("cache/snapshots/rev", name).symlink_to(f"../../blobs/{blob}")
    assert graphcut.split("cache/snapshots/rev/m.onnx", "out").validation.exact


@pytest.mark.parametrize(
    "location", ["../secret", "sub/../../secret", "..\\secret", "ABSOLUTE", "link", "folder/secret"]
)
def test_data_outside_the_folder_is_refused(cli, location):
    source = save_external("in/m.onnx", location="m.data")
    Path("in/m.data").rename("secret")
    Path("in/link").symlink_to("../secret")
    Path("in/folder").symlink_to("..")
    model = onnx.load(source, load_external_data=False)
    model.graph.initializer[0].external_data[0].value = location.replace(
        "ABSOLUTE", str(Path("secret").absolute())
    )
    source.write_bytes(model.SerializeToString())
    ran = cli("topo", source, "--no-validate")
    assert ran.code == 2 and "leaves the model's folder" in ran.err


def test_a_missing_or_short_data_file_is_named(cli):
    source = save_external("m.onnx", location="m.data")
    Path("m.data").write_bytes(bytes(100))
    assert "m.data is too short" in cli("prune", source).err
    Path("m.data").unlink()
    assert "m.data is missing" in cli("prune", source).err


def nested(depth):
    """Return the bytes of a model whose If bodies nest `depth` deep."""

    def field(number, data):
        return bytes([number << 3 | 2]) + wire.varint(len(data)) + data

    graph = b""
    for _ in range(depth):
        graph = field(1, field(4, b"If") + field(5, field(1, b"then_branch") + field(6, graph)))
    return b"\x08\x08" + field(7, graph) + field(8, b"\x10\x11")


def graph_bytes(body):
    return parse(f"g (float[4] x) => (float[4] y) {{ {body} }}").SerializeToString()


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (b"", "empty"),
        (DEMO.read_bytes()[:5000], "truncated"),
        (b"version https://git-lfs.github.com/spec/v1\noid sha256:00\n", "Git LFS pointer"),
        (b"PK\x03\x04" + bytes(60), "PyTorch"),
        (b"\x80\x02\x8a\x0a" + bytes(60), "PyTorch"),
        (b'\x10\0\0\0\0\0\0\0{"a":{}}', "safetensors"),
        (b"\x14\0\0\0ORTM" + bytes(60), ".ort"),
        (b"<html>not found</html>", "not an ONNX model"),
        (graph_bytes('["p"] y = Neg(h)  ["q"] h = Add(x, y)'), "cycle\n       p -> q -> p"),
        (graph_bytes('["p"] y = Neg(lost)'), "'lost' is read by p"),
        (graph_bytes("h = Neg(x)"), "'y' is an output"),
        (
            graph_bytes('["p"] y = Neg(x)  ["q"] y = Exp(x)'),
            "'y' is defined twice; it is written by p, q",
        ),
        (nested(40), "nested too deep"),
        (nested(3000), "nested too deep"),
    ],
    ids=range(14),
)
def test_bad_input_exits_2_with_the_cause(cli, content, message):
    Path("bad.onnx").write_bytes(content)
    for command in (["topo"], ["split", "--tags"], ["validate", DEMO]):
        ran = cli(command[0], "bad.onnx", *command[1:])
        assert ran.code == 2 and message in ran.err and "bad.onnx" in ran.err
    assert [path.name for path in Path().iterdir()] == ["bad.onnx"]


def test_bodies_at_the_limit_are_read():
    Path("deep.onnx").write_bytes(nested(31))
    assert graphcut.topo("deep.onnx", validate=False).output.read_bytes() == nested(31)


def test_functions_that_call_each_other_are_refused(cli):
    text = """g (float[4] x) => (float[4] y) { y = local.F(x) }
        <domain: "local", opset_import: ["local" : 1]> F (u) => (v) { v = local.F(u) }"""
    ran = cli("prune", save(text, opsets='"" : 21, "local" : 1'))
    assert ran.code == 2 and "call each other" in ran.err


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ('"format": 1', '"format": 2', "newer"),
        ('"head.onnx"', '"../head.onnx"', "not inside"),
        ('"parts"', '"p"', "'parts'"),
    ],
)
def test_a_manifest_that_cannot_be_used(cli, old, new, message):
    graphcut.split(DEMO, "out", validate=False)
    path = Path("out/manifest.json")
    path.write_text(path.read_text().replace(old, new))
    ran = cli("validate", DEMO, "out")
    assert ran.code == 2 and message in ran.err
