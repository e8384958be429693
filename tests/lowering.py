"""One-node models for the lowering rules and the steps between opsets, and their comparison."""

from dataclasses import dataclass

import numpy as np
import onnx
from helpers import run
from onnx import helper, numpy_helper

from graphcut.analysis.op_lists import OpList, read_ops
from graphcut.ir.model import Model
from graphcut.ir.stored import loaded
from graphcut.ir.walk import all_nodes, all_tensors
from graphcut.passes.convert.convert import Convert
from graphcut.passes.pipeline import PassContext

#: No rewrite is planned for either set of sizes.
SIZES = {"N": 2, "S": 5}, {"N": 1, "S": 3}


@dataclass(frozen=True)
class Fed:
    """An input. `draw` takes a generator, the shape and the sizes."""

    dims: tuple
    dtype: str
    draw: object


def floats(*dims, dtype="float32", low=-3, high=3):
    return Fed(dims, dtype, lambda rng, shape, _: rng.uniform(low, high, shape))


def extremes(*dims):
    values = [np.nan, np.inf, -np.inf, 0, 1, -1, 2.5]
    return Fed(dims, "float32", lambda rng, shape, _: rng.choice(values, shape))


def ints(*dims, low=-4, high=5, dtype="int64"):
    return Fed(dims, dtype, lambda rng, shape, _: rng.integers(low, high, shape))


def bools(*dims):
    return ints(*dims, low=0, high=2, dtype="bool")


def sized(dims, dtype, of_sizes):
    return Fed(dims, dtype, lambda _, shape, sizes: np.broadcast_to(of_sizes(**sizes), shape))


def weight(*dims, low=-1, high=1, dtype="float32"):
    return np.random.default_rng(dims).uniform(low, high, dims).astype(dtype)


@dataclass(frozen=True)
class Case:
    op: str
    inputs: tuple
    attributes: dict
    opset: int
    outputs: tuple

    def model(self):
        """Lists are int64 constants, and Python floats are float32 ones."""
        domain, _, op = self.op.rpartition(".")
        names = ["" if given is None else f"x{at}" for at, given in enumerate(self.inputs)]
        outputs = [f"y{at}" if wanted else "" for at, wanted in enumerate(self.outputs)]
        node = helper.make_node(op, names, outputs, "/scope/node", domain=domain, **self.attributes)
        graph = helper.make_graph(
            [node], "g", [], [onnx.ValueInfoProto(name=n) for n in outputs if n]
        )
        for name, given in zip(names, self.inputs, strict=True):
            if isinstance(given, Fed):
                element = helper.np_dtype_to_tensor_dtype(np.dtype(given.dtype))
                graph.input.append(helper.make_tensor_value_info(name, element, given.dims))
            elif name:
                array = np.asarray(given, np.float32 if isinstance(given, float) else None)
                graph.initializer.append(numpy_helper.from_array(array, name))
        opsets = [("", self.opset), *[(domain, 1)] * bool(domain)]
        imports = [helper.make_opsetid(*opset) for opset in opsets]
        return helper.make_model(graph, opset_imports=imports, ir_version=10)

    def feeds(self):
        for seed, sizes in enumerate(SIZES):
            rng, fed = np.random.default_rng(seed), {}
            for at, given in enumerate(self.inputs):
                if isinstance(given, Fed):
                    shape = [sizes.get(dim, dim) for dim in given.dims]
                    fed[f"x{at}"] = np.array(given.draw(rng, shape, sizes), given.dtype)
            yield fed

    def expected(self):
        model = self.model()
        return [(fed, run(model, fed)) for fed in self.feeds()]


def case(op, *inputs, opset=21, outputs=(1,), **attributes):
    if op.endswith("QLinearSoftmax"):  # which has an attribute of that name
        attributes["opset"] = opset
    return Case(op, inputs, attributes, opset, outputs)


def converted(model, opset=None, unsupported=None, supported=None, **options):
    """Run the pass alone; return the result and its report."""
    spec = unsupported or supported
    ops = spec and OpList(read_ops(spec, model, list), supported=bool(supported))
    context = PassContext(None, lambda _: None)
    with context.weights:
        done = Convert(opset, ops=ops, **options).apply(Model(model), context)
        return with_weights(done.model), done.report


def with_weights(model):

    proto = model.as_written()
    for tensor, _ in all_tensors(proto):
        if tensor.raw_data:
            tensor.raw_data = loaded(tensor).raw_data
    return proto


def assert_close(result, expected, tolerance=2e-5):
    for fed, outputs in expected:
        found = run(result, fed)
        assert found.keys() == outputs.keys()
        for name, value in outputs.items():
            limit = max(tolerance, 4e-3) if value.dtype == np.float16 else tolerance
            np.testing.assert_allclose(found[name], value, limit, limit, strict=True)


def ops_of(model):

    return [node.op_type for node in all_nodes(model)]
