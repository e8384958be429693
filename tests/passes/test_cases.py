"""Every situation in fixtures/cases.py, through prune, topo, split and validate."""

import onnx
import pytest
from cases import CASES, CHECKER_REJECTS, NONDETERMINISTIC, write_case
from helpers import assert_same, manifest, real_names, run, run_by_hand

import graphcut

pytestmark = pytest.mark.parametrize("name", CASES)


def prepared(name, tmp_path):
    (tmp_path / "in").mkdir()
    return write_case(name, tmp_path / "in"), CASES[name]()


def same_by_hand(name, source, feeds, actual):
    expected = run(source, feeds)
    if name in NONDETERMINISTIC:
        expected, actual = ({"zero": side["zero"]} for side in (expected, actual))
    assert_same(expected, actual)


def test_prune(name, tmp_path):
    source, case = prepared(name, tmp_path)
    result = graphcut.prune(source, feeds=case.feeds)
    assert result.validation.ok and result.validation.exact
    assert len(real_names(result.output)) == case.live_nodes
    assert onnx.load(result.output).graph.input == case.model.graph.input
    onnx.checker.check_model(result.output)
    same_by_hand(name, source, case.feeds, run(result.output, case.feeds))


def test_topo_changes_nothing_in_a_sorted_model(name, tmp_path):
    source, case = prepared(name, tmp_path)
    output = graphcut.topo(source, validate=False).output
    onnx.checker.check_model(output)
    assert sorted(real_names(output)) == sorted(node.name for node in case.model.graph.node)
    if name not in CHECKER_REJECTS:
        assert onnx.load(output) == onnx.load(source)


def test_topo_for_memory(name, tmp_path):
    source, case = prepared(name, tmp_path)
    result = graphcut.topo(source, mem_efficient=True, feeds=case.feeds)
    assert result.validation.ok and result.validation.exact
    assert result.memory.measured_after <= result.memory.measured_before
    assert len(real_names(result.output)) == len(case.model.graph.node)
    onnx.checker.check_model(result.output)


def test_split(name, tmp_path):
    source, case = prepared(name, tmp_path)
    tags = {"a": "op:Relu", "b": "op:Mul"} if name == "unnamed-nodes" else True
    result = graphcut.split(source, "out", tags=tags, feeds=case.feeds)
    assert result.validation.ok and result.validation.exact
    assert len(result.parts) > 1
    for file in ["parent.onnx", *(part["file"] for part in manifest("out")["parts"])]:
        if name != "unknown-rank-at-cut" or file == "parent.onnx":
            onnx.checker.check_model(f"out/{file}", full_check=name != "sparse-initializer")
    same_by_hand(name, source, case.feeds, run("out/parent.onnx", case.feeds))
    if name != "bfloat16-at-cut":  # numpy cannot carry it
        same_by_hand(name, source, case.feeds, run_by_hand("out", case.feeds))


def test_validate_with_generated_inputs(name, tmp_path):
    source, _ = prepared(name, tmp_path)
    result = graphcut.validate(source, source)
    if name == "non-utf8-attributes":  # onnxruntime cannot return the string that 2 maps to
        assert (result.status, result.samples) == ("match", 2)
    else:
        assert result.ok and result.exact and result.samples >= 3
