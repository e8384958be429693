"""Each op's tiling rule, against the op on whole tensors."""

import re

import pytest
from helpers import run
from slicing import assert_computes_the_same, dataflow, feeds_for, regions, sliced
from tiling_cases import CASES, PLANNED, SIZES, build

from graphcut.ir.ops.table import TABLE


@pytest.mark.parametrize(("inputs", "constants", "body", "axes", "opset"), CASES)
def test_slices_equal_the_whole(inputs, constants, body, axes, opset):
    proto = build(inputs, constants, body, opset)
    model, flow = dataflow(proto, PLANNED)
    last = flow.order[-1]
    seed = flow.order[0] if re.search("Reduce|Global", body) else last
    found = [region for region in regions(flow, seed) if last in region.members]
    assert len(found) == axes
    for number, region in enumerate(found):
        for forbidden in ((), ("Loop",))[: 1 + ("[H] x" not in inputs)]:
            result = sliced(model, flow, region, 3 + number, forbidden)
            assert_computes_the_same(proto, result, SIZES)


@pytest.mark.parametrize(
    ("inputs", "constants", "body", "_axes", "opset"), [c for c in CASES if "ai.onnx.ml" in c.id]
)
def test_the_shapes_of_classical_ops_are_those_that_run(inputs, constants, body, _axes, opset):
    proto = build(inputs, constants, body, opset)
    _, flow = dataflow(proto, PLANNED)
    for name, value in run(proto, feeds_for(proto, PLANNED)).items():
        assert flow.sized[name].shape == value.shape


def test_every_rule_has_a_case():
    protos = (build(*case.values[:3], case.values[4]) for case in CASES)
    tested = {(node.domain, node.op_type) for proto in protos for node in proto.graph.node}
    ruled = {key for key, op in TABLE.items() if op.tile and key[0] != "ai.onnx"}
    # Upsample ends at opset 9, whose Slice takes only numbers: test_fit.py has a static model.
    assert ruled - tested == {("", "Upsample")}
