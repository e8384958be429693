"""Each command that graphcut suggests is whole, and runs."""

import re
import shlex
import shutil

import numpy as np
import onnx
import pytest
from conversions import convert, network
from helpers import DEMO, parse, save
from onnx import numpy_helper

import graphcut
from graphcut.report.charts import split_command
from graphcut.report.inspect import outline


def suggested(ran):
    """Return the words of each command, by what leads up to it."""
    found = re.findall(r"(?m)^\s*(.*?): graphcut (.*)$", ran.out + ran.err)
    return [(lead, shlex.split(command, comments=True)) for lead, command in found]


def test_a_mismatch_leads_to_its_sample_and_on_to_the_node(cli):
    text = "g (float[b,4] x) => (float[b,4] y) <float top = {%s}> { [cap] y = Min(x, top) }"
    np.savez("sample.npz", mine=[1])
    pair = save(text % "50", "my model.onnx"), save(text % "60", "other.onnx")
    ((_, keep),) = suggested(cli("validate", *pair, "--junit", "report.xml"))
    (_, again), (_, find) = suggested(cli(*keep))
    assert "in the sample 'sample2.npz'" in cli(*again).out and "mine" in np.load("sample.npz")
    assert "--junit" not in again and "cap" in cli(*find).out


def test_a_conversion_leads_to_a_limit_and_to_a_repair(cli):
    source = save(network())
    pair = source, save(convert(source, "dynamic"), "small.onnx")
    judge = suggested(cli("validate", *pair))[-1][1]
    assert "--min-cosine" in judge and "needs 0.99" in cli(*judge).out
    (repair,) = [words for _, words in suggested(cli("bisect", *pair)) if "--repair" in words]
    assert cli(*repair).code == 0 and onnx.load(repair[repair.index("--repair") + 1])


def test_a_clash_of_types_leads_to_the_edit_that_mends_it(cli):
    first = save("a (int32[n] x) => (int32[n] h) { h = Abs(x) }", "a.onnx")
    second = save("b (int64[n] h) => (int64[n] y) { y = Neg(h) }", "b.onnx")
    ((_, command),) = suggested(cli("merge", first, second))
    assert cli(*command).code == 0 == cli("merge", first, "b.edited.onnx").code


def test_inspect_names_each_job_that_applies(cli):
    model = parse("""g (float[1,512] x) => (float[1,1024] y) {
        y = Relu(h) h = MatMul(x, w) dead = Sin(x) }""")
    weight = np.random.default_rng(0).standard_normal((512, 1024), np.float32)
    model.graph.initializer.append(numpy_helper.from_array(weight, "w"))
    commands = [words for _, words in suggested(cli("inspect", save(model, "a b.onnx")))]
    named = {word for words in commands for word in words}
    assert {"prune", "convert", "--dynamic-batch", "--fix", "--nodes"} <= named
    for words in commands:
        assert cli(*words).code == 0, words


def test_inspect_suggests_no_edit_for_a_sound_dynamic_model(cli):
    source = save("g (float[n,4] x) => (float[n,4] y) { y = Relu(x) }")
    found = graphcut.inspect(source, run=False).suggestions
    assert not [line for line in found if line.startswith(("graphcut edit", "graphcut convert"))]


@pytest.mark.parametrize("row", [0, 2, -1])
def test_a_tag_from_the_page_cuts(cli, row):
    shutil.copy(DEMO, "demo.onnx")
    found = graphcut.inspect("demo.onnx", run=False)
    _, pattern, group = outline(found.modules)[row]
    command = shlex.split(split_command(pattern, group, found.nodes, "demo.onnx"))[1:]
    ran = cli(*command, "--dry-run", "--json")
    assert len(ran.json["parts"]) > 1 and not ran.err
