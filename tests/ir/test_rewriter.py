"""Each operation of the Rewriter, on a small graph in text."""

import numpy as np
import onnx
import onnxruntime
import pytest
from onnx import numpy_helper, parser

from graphcut.analysis.infer import symbolic_facts
from graphcut.errors import InputError
from graphcut.ir.builder import set_attributes
from graphcut.ir.functions import rename_calls
from graphcut.ir.model import Model
from graphcut.ir.proto import pb
from graphcut.ir.rewriter import Rewriter
from graphcut.ir.stored import loaded, stored
from graphcut.storage.weight_file import WeightFile

X = np.array([[-1, 2, -3]], np.float32)
CHAIN = """g (float[n,3] x) => (float[n,3] y) <float[n,3] a, float[n,3] b> {
    [neg] a = Neg(x)  [relu] b = Relu(a)  [abs] y = Abs(b) }"""
BRANCH = """g (float[n,3] x, bool c) => (float[n,3] y) {
    [id] a = Identity(x)
    [if] y = If(c) <then_branch = t () => (float[n,3] r) { r = Relu(a) },
                    else_branch = e () => (float[n,3] s) { inner = Neg(a)  s = Abs(inner) }> }"""


def parsed(text, imports=""):
    model = Model(parser.parse_model(f'<ir_version: 10, opset_import: ["": 18{imports}]> {text}'))
    symbolic_facts(model)
    return model


def run(model, **feeds):
    onnx.checker.check_model(model.proto, full_check=True)
    return onnxruntime.InferenceSession(model.proto.SerializeToString()).run(None, feeds)[0]


def steps(model):
    return [(node.name, node.op_type) for node in model.graph.node]


def test_a_replacement_takes_over_place_name_metadata_edges_and_facts():
    source = parsed(CHAIN)
    source.graph.node[1].metadata_props.add(key="scope", value="block")
    edit = Rewriter(source)
    edit.set_control_edges([("neg", "relu"), ("relu", "abs")])
    (relu,) = edit.find("Relu")
    new = edit.replace(relu)
    new.add("Max", new.add("Identity", "a"), new.constant(0, pb.TensorProto.FLOAT), output="b")
    model = edit.finish()
    assert [name for name, _ in steps(model)] == [
        "neg",
        "relu_Identity",
        "relu_Constant",
        "relu",
        "abs",
    ]
    assert all(node.metadata_props[0].value == "block" for node in model.graph.node[1:4])
    assert model.control_edges == [("neg", "relu_Identity"), ("relu", "abs")]
    assert symbolic_facts(model)["y"] is symbolic_facts(source)["y"]
    assert run(model, x=X).tolist() == [[1, 0, 3]]
    assert steps(source) == [("neg", "Neg"), ("relu", "Relu"), ("abs", "Abs")]


@pytest.mark.parametrize("operation", ["change", "replace"])
def test_the_reader_of_a_changed_cast_is_inferred_again(operation):
    edit = Rewriter(
        parsed("g (int32[n] x) => (int64[1] y) { a = Cast<to=1>(x) b = Neg(a) y = Shape(b) }")
    )
    (cast,) = edit.find("Cast")
    if operation == "change":
        set_attributes(edit.change(cast), to=pb.TensorProto.FLOAT16)
    else:
        edit.replace(cast).add("Cast", "x", output="a", to=pb.TensorProto.FLOAT16)
    assert symbolic_facts(edit.finish())["b"].element == pb.TensorProto.FLOAT16


def test_a_wider_input_drops_declarations_and_a_narrower_one_keeps_them():
    for dim, kept in ((2, ["a", "b"]), ("other", [])):
        edit = Rewriter(parsed(CHAIN))
        edit.set_inputs([onnx.helper.make_tensor_value_info("x", 1, [dim, 3])])
        model = edit.finish()
        assert [value.name for value in model.graph.value_info] == kept
        assert symbolic_facts(model)["y"].dims == (dim, 3)


def test_removed_nodes_hand_on_their_readers_order_and_output():
    edit = Rewriter(parsed(CHAIN).with_pins(["a", "b"]))
    edit.remove(edit.find("Relu", "Abs"))
    edit.replace_uses({"y": "b", "b": "a"})
    model = edit.finish()
    assert [op for _, op in steps(model)] == ["Neg", "Identity"]
    assert (model.pins, [v.name for v in model.graph.value_info]) == (("a",), ["a"])
    assert run(model, x=X).tolist() == (-X).tolist()

    edit = Rewriter(parsed(CHAIN))
    edit.set_control_edges([("neg", "relu"), ("relu", "abs")])
    edit.remove(edit.find("Relu"))
    edit.replace_uses({"b": "a"})
    assert edit.finish().control_edges == [("neg", "abs")]


def test_edits_reach_into_bodies():
    edit = Rewriter(parsed(BRANCH))
    edit.remove(edit.find("Identity"))
    edit.replace_uses({"a": "x"})
    (relu,) = edit.find("Relu")
    edit.replace(relu).add("Gelu", "a", output="r", domain="com.microsoft")
    edit.rename({"x": "inner"})
    model = edit.finish()
    assert run(model, inner=X, c=np.array(False)).tolist() == [[1, 2, 3]]
    assert run(model, inner=X, c=np.array(True))[0, 1] == pytest.approx(1.9545, abs=1e-4)
    with pytest.raises(InputError, match="an output 'y' already"):
        Rewriter(model).rename({"c": "y"})


def test_detached_ends_are_joined_by_inserted_nodes():
    edit = Rewriter(parsed(CHAIN))
    edit.prepend().add("Cast", "x", output=edit.detach("x"), to=pb.TensorProto.FLOAT)
    edit.append().add("Neg", edit.detach("y"), output="y")
    edit.set_inputs([onnx.helper.make_tensor_value_info("x", pb.TensorProto.INT8, ["n", 3])])
    model = edit.finish()
    assert run(model, x=X.astype(np.int8)).tolist() == [[-1, 0, -3]]
    assert [value.name for value in model.graph.value_info] == ["a", "b"]


def test_an_imported_graph_keeps_its_names_and_functions_apart():
    def calling(op):
        function = f'<domain: "f", opset_import: ["": 18]> F (i) => (o) {{ o = {op}(i) }}'
        graph = (
            "g (float[n,3] x) => (float[n,3] y) <float w = {2}> { [call] a = f.F(x) y = Mul(a, w) }"
        )
        return parsed(f"{graph} {function}", ', "f": 1')

    edit, other = Rewriter(calling("Neg")), calling("Relu").proto
    rename_calls(other.graph.node, edit.import_definitions(calling("Relu").proto))
    edit.import_graph(edit.append(), other.graph, {"x": edit.detach("y"), "y": "y"})
    assert run(edit.finish(), x=X).tolist() == [[4, 0, 12]]


def test_a_large_new_weight_goes_to_disk():
    array = np.arange(3000, dtype=np.float32).reshape(1000, 3)
    with WeightFile() as weights:
        weights.store(array + 1, "first")
        tensor = weights.store(array, "w")
        assert stored(tensor).length == array.nbytes and tensor.ByteSize() < 200
        assert np.array_equal(numpy_helper.to_array(loaded(tensor)), array)
