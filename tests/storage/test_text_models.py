"""Models in ONNX's text serialisations."""

import os
from pathlib import Path

import numpy as np
import onnx
import pytest
from cases import CASES, write_case
from helpers import DEMO, X, assert_same, parse, run, save
from onnx import helper, numpy_helper

import graphcut
from graphcut.storage import textual

pytestmark = pytest.mark.filterwarnings("ignore:The onnxtxt format is experimental")
each_format = pytest.mark.parametrize("suffix", [".onnxtxt", ".textproto", ".json"])
SMALL = """g (float[4] x) => (float[4] y) <float[4] w = {0.1, 2, 3, 4}> {
    ["/a/h"] h = Mul(x, w)  ["/b/y"] y = Elu<alpha = 0.123456789>(h) }"""


def run_text(path, feeds):
    return run(save(onnx.load(path), "binary.onnx"), feeds)


def test_the_suffixes_are_onnxs():
    known = onnx.serialization.registry._extension_to_format
    assert {suffix: form for suffix, form in known.items() if form != "protobuf"} == textual.FORMATS


@each_format
def test_commands_read_and_write_text(cli, suffix):
    source, expected = save(SMALL, f"m{suffix}"), run(save(SMALL), X)
    ran = cli("topo", source, "-o", f"out{suffix}")
    assert (ran.code, ran.err) == (0, "")
    assert_same(expected, run_text(f"out{suffix}", X))
    assert_same(expected, run(graphcut.prune(source, validate=False).output, X))
    assert graphcut.split(source, "parts").validation.exact
    assert cli("bisect", source, f"out{suffix}").code == 0
    assert cli("inspect", source, "--json").json["nodes"] == 2
    assert cli("validate", source, save(SMALL.replace("Mul", "Add"), f"wrong{suffix}")).code == 1


@each_format
def test_every_case_is_written_faithfully_or_refused(suffix, tmp_path):
    refused = set()
    for name in CASES:
        source = write_case(name, tmp_path)
        try:
            text = graphcut.topo(source, f"{name}{suffix}", validate=False).output
        except graphcut.InputError as error:
            assert "write an .onnx file instead" in str(error)
            refused.add(name)
            continue
        again = graphcut.topo(text, "again.onnx", validate=False).output
        assert_same(run(source, CASES[name]().feeds), run(again, CASES[name]().feeds))
    lossy = {"sparse-initializer", "non-utf8-attributes"}
    assert refused == (lossy if suffix == ".onnxtxt" else set())


@each_format
def test_weights_move_between_text_and_a_data_file(suffix):
    model = parse("g (float[512] x) => (float[512] y) { y = Sum(x, raw, typed) }")
    numbers = np.random.default_rng(0).random(512, np.float32)
    model.graph.initializer.append(numpy_helper.from_array(numbers, "raw"))
    model.graph.initializer.append(helper.make_tensor("typed", 1, [512], numbers * 2))
    feeds, expected = {"x": numbers}, run(save(model), {"x": numbers})
    inline = graphcut.topo("model.onnx", f"inline{suffix}", validate=False).output
    result = graphcut.topo(inline, f"external{suffix}", storage="external")
    weights = onnx.load(result.output, load_external_data=False).graph.initializer
    assert result.validation.exact and all(weight.external_data for weight in weights)
    assert_same(expected, run_text(inline, feeds))
    assert_same(expected, run_text(result.output, feeds))


def test_names_that_onnx_prints_and_cannot_parse():
    model = parse(
        "g (float[4] x) => (float[4] y) { k = Constant<value = float {2}>()  y = Mul(x, k) }"
    )
    model.graph.node[0].attribute[0].t.name = "0/scale.w"
    result = graphcut.topo(save(model), "out.onnxtxt")
    assert result.validation.exact and "names of bodies and constants" in result.warnings[0]


def test_dropped_annotations_are_named(cli, tmp_path):
    source = write_case("metadata-everywhere", tmp_path)
    assert "doc_string" in cli("topo", source, "-o", "out.onnxtxt", "--no-validate").err
    assert cli("topo", source, "-o", "out.json", "--no-validate").err == ""


def test_a_data_file_that_a_text_model_reads_is_kept():
    graphcut.topo(DEMO, "m.onnx", storage="external", validate=False)
    onnx.save(onnx.load("m.onnx", load_external_data=False), "copy.json")
    graphcut.topo(save(SMALL), "m.onnx", validate=False)
    assert onnx.load("copy.json").graph.initializer


def test_files_as_users_save_them():
    text = save(SMALL, "m.onnxtxt").read_text()
    Path("windows.ONNXTXT").write_text(text, encoding="utf-8-sig", newline="\r\n")
    Path("binary.json").write_bytes(save(SMALL).read_bytes())
    for name in ("windows.ONNXTXT", "binary.json"):
        assert_same(run("model.onnx", X), run(graphcut.topo(name, validate=False).output, X))


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("m.onnxtxt", b"<ir_version: 10>\ng (float x) => (float y) { y = Neg(x }", "line: 2"),
        ("m.onnxtxt", b"<ir_version: 99999999999999999999999>", "not an ONNX model in onnxtxt"),
        ("m.textproto", b"ir_version: 10\ngraph { nod {} }", 'no field named "nod"'),
        ("m.textproto", b"graph {" + b"node { attribute { g {" * 2000, "nested too deep"),
        ("m.json", b'{"format": 1}', 'no field named "format"'),
        ("m.json", b'{"graph": ' + b" " * 9999 + b"]", "line 1"),
        ("m.json", b"{}", "holds no graph"),
        ("m.json", "{}".encode("utf-16"), "not UTF-8"),
        ("m.txt", b"<ir_version: 10>", "needs the suffix"),
    ],
    ids=range(9),
)
def test_bad_text_is_explained(cli, name, content, message):
    Path(name).write_bytes(content)
    ran = cli("topo", name)
    assert ran.code == 2 and message in ran.err and name in ran.err and len(ran.err) < 600


def test_text_past_the_limit_is_neither_read_nor_written(cli, monkeypatch):
    source = save(SMALL, "m.json")
    monkeypatch.setattr(textual, "MAX_TEXT_MODEL", 100)
    for arguments in ([source], [DEMO, "-o", "out.json"]):
        assert "the limit for a model in text" in cli("topo", *arguments).err
    assert os.listdir() == ["m.json"]


def test_other_json_is_not_overwritten(cli):
    Path("config.json").write_text('{"layers": 3}')
    assert cli("topo", DEMO, "-o", "config.json").code == 2
    assert Path("config.json").read_text() == '{"layers": 3}'
