import onnx
import pytest
from helpers import manifest, parts_of, save

import graphcut


def qdq(name):
    return (
        f'["{name}.q"] {name}q = QuantizeLinear({name}, s, z)  '
        f'["{name}.dq"] {name}d = DequantizeLinear({name}q, s, z)'
    )


# `a` has two readers, and the Relu after `neg` was not folded into its Q.
MODEL = f"""g (float[64] x) => (float[64] yd) <float s = {{0.1}}, uint8 z = {{99}}> {{ {qdq("x")}
    ["tanh"] a = Tanh(xd)  {qdq("a")}  ["erf"] b = Erf(ad)  {qdq("b")}
    ["neg"] n = Neg(bd)  ["relu"] c = Relu(n)  {qdq("c")}  ["add"] y = Add(cd, ad)  {qdq("y")} }}"""


def crossing_types(folder):
    parts = [onnx.load(f"{folder}/{part['file']}") for part in manifest(folder)["parts"]]
    inputs = (value for part in parts for value in part.graph.input if value.name != "x")
    return {value.type.tensor_type.elem_type for value in inputs}


@pytest.mark.parametrize("ops", [{"unsupported": "Erf,Neg"}, {"supported": "Tanh,Relu,Add"}])
def test_groups_stay_whole_and_only_bytes_cross(ops):
    result = graphcut.split(save(MODEL), "out", **ops)
    assert result.validation.exact
    assert list(parts_of("out").values()) == [
        ["x.q", "x.dq", "tanh", "a.q"],
        ["a.dq", "erf", "b.q", "b.dq", "neg", "relu", "c.q"],
        ["a.dq", "c.dq", "add", "y.q", "y.dq"],
    ]
    assert crossing_types("out") == {onnx.TensorProto.UINT8}


@pytest.mark.parametrize(("op", "parts"), [("Tanh", 2), ("Add", 2), ("Tanh,Erf,Neg,Add", 1)])
def test_no_part_holds_a_pair_alone(op, parts):
    assert len(graphcut.split(save(MODEL), "out", unsupported=op).parts) == parts
    assert crossing_types("out") <= {onnx.TensorProto.UINT8}


def test_a_quantiser_that_is_named_unsupported_goes_to_the_host():
    result = graphcut.split(save(MODEL), "out", unsupported="QuantizeLinear", explain=True)
    hosted = {row.node for row in result.placements if row.device == "host"}
    assert hosted == {"x.q", "a.q", "b.q", "c.q", "y.q", "y.dq"} and result.validation.exact


def test_a_dequantised_output_that_a_later_part_reads():
    text = MODEL.replace("(float[64] yd)", "(float[64] yd, float[64] ad)")
    assert graphcut.split(save(text), "out", unsupported="Erf").validation.exact
    assert crossing_types("out") == {onnx.TensorProto.UINT8}


@pytest.mark.parametrize("parts", [2, 3])
def test_parts_by_size_are_cut_between_q_and_dq(parts):
    assert graphcut.split(save(MODEL), "out", parts=parts).validation.exact
    assert crossing_types("out") == {onnx.TensorProto.UINT8}
