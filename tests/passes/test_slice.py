"""Slicing outputs, against numpy's subscript of the whole result."""

import numpy as np
import pytest
from helpers import parse, run

from graphcut.errors import InputError
from graphcut.ir.model import Model
from graphcut.passes.pipeline import PassContext
from graphcut.passes.specialize.slice import SliceOutputs, parse_slices

#: The Softmax mixes the positions; all that follows it works on each position alone.
TEXT = """g (float[b,n,2] x) => (float[b,n,2] y) <float[2,2] w = {1, 2, 3, 4}> {
    mixed = Softmax<axis = 1>(x) h = MatMul(mixed, w) y = Tanh(h) }"""


@pytest.mark.parametrize(
    "subscript", ["[:,-1:]", "[:,-1]", "[:,1:]", "[:,:-1]", "[:,1:6:2]", "[0,:2]"]
)
def test_a_slice_moves_up_to_the_op_that_mixes_positions(subscript):
    model = Model(parse(TEXT))
    slices = parse_slices(model, [f"y{subscript}"])
    done = SliceOutputs(slices).apply(model, PassContext(None, pytest.fail))
    assert done.report.nodes >= 2 and "mixed" in done.report.tensors
    for shape in ((1, 1, 2), (2, 3, 2), (3, 9, 2)):
        feeds = {"x": np.random.default_rng(0).normal(size=shape).astype(np.float32)}
        whole, actual = run(model.proto, feeds)["y"], run(done.model.proto, feeds)["y"]
        np.testing.assert_allclose(
            actual, eval(f"whole{subscript}", {"whole": whole}), 1e-6, strict=True
        )


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("y", "cannot read the slice"),
        ("z[0]", "no output 'z'"),
        ("y[0,0,0,0]", "has 4 indices"),
        ("y[:,3:1]", "keeps nothing"),
        ("y[...]", "keeps all"),
        ("y[::-1]", "a step is 1"),
    ],
)
def test_a_bad_slice_is_refused(text, cause):
    with pytest.raises(InputError, match=cause):
        parse_slices(Model(parse(TEXT)), [text])
