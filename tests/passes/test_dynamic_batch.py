"""`edit --dynamic-batch`. Plain onnxruntime, one old batch at a time, gives the right values."""

import numpy as np
import onnx
import pytest
from batched_graphs import Grower
from helpers import parse, run

import graphcut

RNG = np.random.default_rng(0)


def freed(model, **options):
    result = graphcut.edit(model, dynamic_batch=True, validate=False, **options).model
    onnx.checker.check_model(result, full_check=True)
    return result


def loops(model):
    return sum(node.op_type in ("Loop", "Scan") for node in model.graph.node)


@pytest.mark.parametrize("seed", [*range(4, 12), 27])
def test_a_batch_that_specialize_fixed_is_freed_again(seed):
    grower = Grower(seed)
    first, size = grower.model(3), (1, 1, 2, 4)[seed % 4]
    fixed = graphcut.specialize(first, dims={"b": size}, validate=False).model
    assert fixed.graph.input[0].type.tensor_type.shape.dim[0].dim_value == size
    again = freed(fixed)
    assert loops(again) == loops(fixed)
    for rows in (1, 3):
        feeds = grower.feeds(rows)
        actual = run(again, feeds, optimise=rows > 1)
        for name, expected in run(first, feeds).items():
            np.testing.assert_allclose(actual[name], expected, rtol=1e-4, atol=1e-4, strict=True)


def ints(name, *items):
    return f"{name} = Constant<value_ints = {list(items)}>()"


ZERO, ROW = "zero = Constant<value_int = 0>()", "r = Gather(x, zero)"
BRANCHES = """then_branch = a () => (float[] t) { t = Reshape(x, flat) },
    else_branch = b () => (float[] e) { e = Constant<value = float[1, 6] {1, 2, 3, 4, 5, 6}>() }"""
STEP = "b (float[] h, float[] e) => (float[] k, float[] o) { k = Add(h, e) o = Squeeze(k, a) }"
#: Bodies from `x`, which is float[1, 2, 3], to `y`. Each does something with the batch axis itself.
ALONG_THE_BATCH = {
    "mean of everything": "m = ReduceMean<keepdims = 0>(x) y = Sub(x, m)",
    "scalar": "m = ReduceMax<keepdims = 0>(x) n = ReduceSum(m) y = Exp(n)",
    "squeezed": "s = Squeeze(x) t = Transpose(s) m = MatMul(s, t) y = Softmax<axis = 0>(m)",
    "vectors": f"{ZERO} {ROW} v = Gather(r, zero) a = MatMul(r, v) b = MatMul(a, r) y = MatMul(b, v)",
    "doubled": "c = Concat<axis = 0>(x, x) n = Neg(c) a, b = Split<num_outputs = 2>(n) y = Mul(a, b)",
    "broadcast": "k = Constant<value = float[2, 1, 1] {2, 3}>() y = Mul(x, k)",
    "expanded": f"{ints('s', 2, 4, 1, 1)} y = Expand(x, s)",
    "tiled": f"{ints('s', 2, 1, 2)} t = Tile(x, s) y = GlobalMaxPool(t)",
    "padded": f"{ints('p', 1, 0, 0, 0, 0, 1)} t = Pad(x, p) {ZERO} y = CumSum(t, zero)",
    "sliced": f"{ints('a', 0, 1)} {ints('b', 1, 2)} y = Slice(x, a, b)",
    "flat": f"{ints('s', 6)} f = Reshape(x, s) {ints('k', 2)} y, i = TopK(f, k)",
    "flattened": "f = Flatten<axis = 0>(x) y = Softmax(f)",
    "regrouped": f"t = Transpose<perm = [1, 0, 2]>(x) {ints('s', 3, 2)} y = Reshape(t, s)",
    "own indices": f"{ints('s', 2, 3)} f = Reshape(x, s) i = ArgMax<axis = 1>(f) y = Gather<axis = 1>(f, i)",
    "looked up": f"{ZERO} {ROW} i = ArgMax<axis = 1, keepdims = 0>(r) "
    "w = Constant<value = float[2, 3] {1, 2, 3, 4, 5, 6}>() y = Gather<axis = 1>(w, i)",
    "elements": "i = Constant<value = int64[1, 1, 2] {2, 0}>() y = GatherElements<axis = 2>(x, i)",
    "mask by rows": "i = Constant<value = int64[1, 2, 2] {0, 1, 0, 0}>() y = GatherND(x, i)",
    "scattered": f"i = Constant<value = int64[1, 2] {{0, 1}}>() {ints('a', 1)} "
    "u = ReduceSum<keepdims = 0>(x, a) y = ScatterND(x, i, u)",
    "sequence": f"{ZERO} s = SplitToSequence<axis = 2>(x) y = SequenceAt(s, zero)",
    "summed": 'y = Einsum<equation = "bij,bkj->ik">(x, x)',
    "size": "n = Size(x) f = Cast<to = 1>(n) y = Div(x, f)",
    "constant": "s = Shape(x) y = ConstantOfShape(s)",
    "branch": f"{ints('flat', 1, 6)} y = If<{BRANCHES}>(flag)",
    "scan": f"{ints('a', 0)} z = Constant<value = float[1, 3] {{0, 0, 0}}>() "
    f"f, y = Scan<num_scan_inputs = 1, scan_input_axes = [1], body = {STEP}>(z, x)",
}


@pytest.mark.parametrize("name", ALONG_THE_BATCH)
def test_rows_together_give_what_they_give_alone(name):
    model = parse(f"g (float[1, 2, 3] x, bool flag) => (float[] y) {{ {ALONG_THE_BATCH[name]} }}")
    result, x = freed(model), RNG.standard_normal((3, 2, 3), np.float32)
    assert loops(result) == loops(model)
    for flag in map(np.array, (True, False)[: 1 + (name == "branch")]):
        alone = np.stack([run(model, {"x": row[None], "flag": flag})["y"] for row in x])
        together = run(result, {"x": x, "flag": flag})["y"]
        np.testing.assert_allclose(together.reshape(alone.shape), alone, rtol=1e-5, atol=1e-6)


@pytest.mark.parametrize(
    ("size", "body", "reason"),
    [
        (4, "[bad] y = Softmax<axis = 0>(x)", "combines different rows"),
        (4, "[bad] m = ReduceSum(x) y = Sub(x, m)", "combines different rows"),
        (
            2,
            "k = Constant<value = float[2, 1] {1, 2}>() [bad] y = Mul(x, k)",
            "something else for each",
        ),
        (1, "[bad] i = NonZero(x) y = Cast<to = 1>(i)", "another size"),
        (1, "[bad] q, s, z = DynamicQuantizeLinear(x) y = Cast<to = 1>(q)", "one scale"),
        (1, 't = Constant<value = bool {1}>() [bad] y = Dropout(x, "", t)', "random"),
        (1, "[bad] n = RandomNormalLike(x) y = Add(x, n)", "random"),
        (
            1,
            """m = ReduceSum(x) c = Cast<to = 9>(m) [bad] y = If<then_branch = a () => (float[] t)
            { t = Neg(x) }, else_branch = b () => (float[] e) { e = Abs(x) }>(c)""",
            "rows may disagree",
        ),
    ],
)
def test_a_node_that_cannot_be_freed_is_named(size, body, reason):
    with pytest.raises(graphcut.InputError, match=f"'bad' .*{reason}"):
        freed(parse(f"g (float[{size}, 3] x) => (float[] y) {{ {body} }}"))


def test_an_old_model_stays_valid():
    text = "g (float[1, 2, 3] x, int64[2] s) => (float[1, 6] y) <int64[2] s = {1, 6}> { y = Reshape(x, s) }"
    x = RNG.standard_normal((3, 2, 3), np.float32)
    np.testing.assert_equal(run(freed(parse(text, '"" : 7', ir=3)), {"x": x})["y"], x.reshape(3, 6))


def test_a_setting_of_one_number_is_shared_by_the_rows():
    model = parse("g (float[1, 5] x, int64[1] k) => (float[1, ?] y) { y, i = TopK(x, k) }")
    x = RNG.standard_normal((3, 5), np.float32)
    y = run(freed(model), {"x": x, "k": np.array([2])})["y"]
    np.testing.assert_equal(y, -np.sort(-x)[:, :2])


def test_the_user_says_where_the_batch_is():
    model = parse(
        "g (float[4, 1] x, float[4, 1] w) => (float[4, 1] y) { s = Softmax<axis = 0>(x) y = Mul(s, w) }"
    )
    result = graphcut.edit(model, batch_axes={"x": 1, "w": None})
    assert result.edited.inputs == {"x": "float32[4, batch]", "w": "float32[4, 1]"}
    assert result.edited.outputs == {"y": "float32[4, batch]"}
    assert result.validation.ok


def test_a_batch_that_was_only_renamed_is_mended_and_a_free_one_is_left():
    text = "g (float[N, 2, 3] x) => (float[N, 6] y) {{ {} y = Reshape(x, s) }}"
    x = RNG.standard_normal((3, 2, 3), np.float32)
    np.testing.assert_equal(
        run(freed(parse(text.format(ints("s", 1, -1)))), {"x": x})["y"], x.reshape(3, 6)
    )
    free = parse(text.format(ints("s", -1, 6)))
    assert freed(free) == free


def test_feeds_of_one_row_are_checked_with_rows_that_differ(monkeypatch):
    """With the rule for ReduceMax broken, only different rows show the fault."""
    model = parse(
        "g (float[1, 3] x) => (float[1, 3] y) { y = ReduceMax<axes = [0]>(x) }", '"" : 13'
    )
    feeds = {"x": RNG.standard_normal((1, 3), np.float32)}
    assert graphcut.edit(model, dynamic_batch=True, feeds=feeds).validation.ok

    def repeat_the_maximum(patch):
        patch.then(0, lambda y: patch.after.tiled(y, 2, 0))
        patch.gives(patch.rows[0])
        return True

    monkeypatch.setattr("graphcut.passes.edit.batch.follow.by_stacking", repeat_the_maximum)
    with pytest.raises(graphcut.MismatchError, match="different rows"):
        graphcut.edit(model, dynamic_batch=True, feeds=feeds)
