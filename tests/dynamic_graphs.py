"""Random graphs with dynamic sizes, shape arithmetic and bodies. onnxruntime vets each node."""

import itertools
import random

import numpy as np
import onnx
from helpers import parse, session
from onnx import TensorProto, helper

INPUTS = {"x": ("b", "s", 4), "z": ("b", "k"), "image": ("b", 2, "h", "w")}
SEEN = {"b": 2, "s": 6, "k": 6, "h": 8, "w": 8}
OPEN_END = 2**63 - 1


def feeds_at(sizes, seed=0):
    rng = np.random.default_rng(seed)
    shapes = {name: [sizes.get(dim, dim) for dim in dims] for name, dims in INPUTS.items()}
    return {name: rng.standard_normal(shape, np.float32) for name, shape in shapes.items()}


def unseen_feeds(seed, count):
    """Yield feeds whose sizes are at times 0, 1, or equal to each other."""
    rng = random.Random(seed)
    for number in range(count):
        sizes = {name: rng.choice([1, 1, 2, 3, 5, 7, 13, SEEN[name]]) for name in SEEN}
        sizes["k"] = rng.choice([1, sizes["s"], sizes["k"]])
        if number % 4 == 3:
            sizes[rng.choice(list(SEEN))] = 0
        yield feeds_at(sizes, number)


def all_values(model, optimise=False):
    """Return a function from feeds to every node's output, or to None if the model rejects them."""
    exposed = onnx.ModelProto()
    exposed.CopyFrom(model)
    names = [name for node in model.graph.node for name in node.output]
    del exposed.graph.output[:]
    exposed.graph.output.extend(onnx.ValueInfoProto(name=name) for name in names)
    loaded = session(exposed, optimise)

    def run(feeds):
        try:
            return feeds | dict(zip(names, loaded.run(names, feeds), strict=True))
        except Exception:
            return None

    return run


class _Grower:
    def __init__(self, seed):
        self.rng, self.lines, self.count = random.Random(seed), [], 0
        self.opset = self.rng.choice([18, 19, 21])
        self.shapes = {name: array.shape for name, array in feeds_at(SEEN).items()}

    def model(self):
        inputs = ", ".join(f"float[{','.join(map(str, d))}] {n}" for n, d in INPUTS.items())
        opsets = f'"" : {self.opset}, "com.microsoft" : 1'
        return parse(f"g ({inputs}) => () {{ {' '.join(self.lines)} }}", opsets)

    def op(self, op, *inputs):
        self.count += 1
        self.lines.append(f"v{self.count} = {op}({', '.join(inputs)})")
        return f"v{self.count}"

    def ints(self, *items):
        return self.op(f"Constant<value_ints = {list(items)}>")

    def tensor(self):
        return self.rng.choice(list(self.shapes)[-5:] + list(INPUTS))

    def axis(self, tensor):
        rank = len(self.shapes[tensor])
        return self.rng.randrange(-rank, rank) if rank else 0

    def size(self, depth=2):
        """Return a tensor of one integer, made from the sizes of others."""
        pick, kind = self.rng.choice, self.rng.random()
        if kind < 0.2:
            return self.ints(pick([-2, -1, 0, 1, 1, 2, 3, 5]))
        if kind < 0.6 or not depth:
            tensor = self.tensor()
            return self.op("Gather", self.op("Shape", tensor), self.ints(self.axis(tensor)))
        left, right = self.size(depth - 1), self.size(depth - 1)
        if kind < 0.8:
            return self.op(pick(["Add", "Sub", "Mul", "Min", "Max"]), left, right)
        if kind < 0.87:
            return self.op(pick(["Div", "Mod"]), left, self.ints(pick([-2, 2, 3])))
        if kind < 0.9:
            half = self.op("Constant<value_float = 0.5>")
            scaled = self.op("Mul", self.op("Cast<to = 1>", left), half)
            return self.op("Cast<to = 7>", self.op(pick(["Ceil", "Floor"]), scaled))
        return self.op("Where", self.test(left, right), self.size(0), self.size(0))

    def test(self, left, right):
        return self.op(self.rng.choice(["Equal", "Less", "GreaterOrEqual"]), left, right)

    def sizes(self, *items):
        items = list(items) or [self.size() for _ in range(self.rng.randint(1, 2))]
        self.rng.shuffle(items)
        return self.op("Concat<axis = 0>", *items)

    def body_op(self, name, axis):
        """Return the text of an op on `name` that may change its size or rank."""
        return self.rng.choice(
            [
                f"Tanh({name})",
                f"Neg({name})",
                f"Concat<axis = {axis}>({name}, {name})",
                f"Slice({name}, {self.ints(1)}, {self.ints(OPEN_END)}, {self.ints(axis)})",
                f"ReduceSum<keepdims = {self.rng.randint(0, 1)}>({name}, {self.ints(axis)})",
                f"Transpose({name})",
            ]
        )

    def window(self, tensor):
        pick, rank = self.rng.choice, len(self.shapes[tensor]) - 2
        kernel, op = pick([1, 2, 3]), pick(["MaxPool", "AveragePool", "Conv", "ConvTranspose"])
        padding = pick(
            [f"pads = {[pick([0, 1]) for _ in range(2 * rank)]}"] * 3
            + [f'auto_pad = "{mode}"' for mode in ("SAME_UPPER", "SAME_LOWER", "VALID")]
        )
        common = (
            f"kernel_shape = {[kernel] * rank}, strides = {[pick([1, 2, 3])] * rank}, {padding}"
        )
        if op != "AveragePool":
            common += f", dilations = {[pick([1, 1, 2])] * rank}"
        if "Pool" in op:
            return self.op(f"{op}<{common}, ceil_mode = {pick([0, 1])}>", tensor)
        if op == "ConvTranspose":
            common += f", output_padding = {[pick([0, 1])] * rank}"
        channels = self.shapes[tensor][1]
        weight = self.op("ConstantOfShape", self.ints(channels, channels, *[kernel] * rank))
        return self.op(f"{op}<{common}>", tensor, weight)

    def propose(self):
        """Add the nodes of one float tensor, which may well be invalid, and return its name."""
        op, ints, size, pick = self.op, self.ints, self.size, self.rng.choice
        t, other = self.tensor(), self.tensor()
        axis, rank, at = self.axis(t), len(self.shapes[t]), self.count

        def scalar():
            return op("Squeeze", size(), ints(0))

        def branch(name):
            return f"{name} () => ({name}{at}) {{ {name}{at} = {self.body_op(t, axis)} }}"

        def loop():
            trips, yes = (
                op("Min", scalar(), op("Constant<value_int = 3>")),
                self.test(size(), size()),
            )
            step = self.body_op(f"state{at}", axis)
            body = f"""body = step (int64 i{at}, bool[1] go{at}, state{at}) => (on{at}, next{at}) {{
                on{at} = Identity(go{at}) next{at} = {step} }}"""
            return op(f"Loop<{body}>", trips, yes, t)

        def scan():
            body = (
                f"body = step (row{at}) => (out{at}) {{ out{at} = {self.body_op(f'row{at}', 0)} }}"
            )
            return op(f"Scan<num_scan_inputs = 1, {body}>", t)

        def resize():
            scales = [1.0] * (rank - 1) + [pick([0.5, 0.7, 0.9, 1.5, 2.0])]
            return op("Resize", t, '""', op(f"Constant<value_floats = {scales}>"))

        def bound():
            return pick([size, size, lambda: ints(pick([OPEN_END, -OPEN_END, 4, -3]))])()

        return pick(
            [
                lambda: op(pick(["Tanh", "com.microsoft.Gelu", "Transpose", "Softmax"]), t),
                lambda: op(pick(["Add", "Mul", "Max"]), t, other),
                lambda: op("Add", t, op("ConstantOfShape", self.sizes())),
                lambda: op("MatMul", t, op("Transpose", other)),
                lambda: op(f"Concat<axis = {axis}>", t, pick([t, other])),
                lambda: op("Slice", t, bound(), bound(), ints(axis), ints(pick([1, 1, 2, -1, -2]))),
                lambda: op("Slice", t, ints(0), size(), ints(axis)),
                lambda: op("Reshape", t, self.sizes(ints(-1), size())),
                lambda: op("Reshape", t, self.sizes(ints(-1), ints(0), size(0))),
                lambda: op(f"Flatten<axis = {axis}>", t),
                lambda: op("Squeeze", t),
                lambda: op("Unsqueeze", t, ints(axis)),
                lambda: op("Expand", t, self.sizes()),
                lambda: op("Tile", t, self.sizes(size(0), *(ints(1) for _ in range(rank - 1)))),
                lambda: op("Pad", t, self.sizes(size(), ints(1)), '""', ints(axis)),
                lambda: op(f"ReduceSum<keepdims = {pick([0, 1])}>", t, ints(axis)),
                lambda: op(
                    "Cast<to = 1>",
                    op("Range", scalar(), scalar(), op("Squeeze", ints(pick([1, 2, -1])))),
                ),
                lambda: op("Cast<to = 1>", op("NonZero", op("Relu", t))),
                lambda: op(
                    f"If<then_branch = {branch('yes')}, else_branch = {branch('no')}>",
                    self.test(size(), size()),
                ),
                lambda: self.window(pick([t, "image"])),
                lambda: self.window(t),
                loop,
                scan,
                resize,
            ]
        )()

    def grow(self):
        kept = len(self.lines)
        try:
            name = self.propose()
            shape = all_values(self.model())(feeds_at(SEEN))[name].shape
        except Exception:
            shape = None
        if shape is None or not 0 < np.prod(shape) <= 2000:
            del self.lines[kept:]
        else:
            self.shapes[name] = shape


def dynamic_model(seed, tensors=6):
    """Return a graph in the scopes a, b and c, in which every float tensor crosses a cut.

    An odd seed leaves stale value_info, as an export at one size does.
    """
    grower = _Grower(seed)
    while len(grower.shapes) < len(INPUTS) + tensors:
        grower.grow()
    made, middle = len(grower.lines), grower.rng.randrange(1, len(grower.lines))
    totals = [
        grower.op("Unsqueeze", total, grower.ints(0))
        for name in grower.shapes
        for total in (
            grower.op("ReduceL1<keepdims = 0>", name),
            grower.op("Cast<to = 1>", grower.op("Size", name)),
        )
    ]
    result = grower.op("Concat<axis = 0>", *totals)
    model = grower.model()
    for number, node in enumerate(model.graph.node):
        node.name = f"/{'abc'[(number >= middle) + (number >= made)]}/n{number}"
    graph = model.graph
    graph.output.append(helper.make_tensor_value_info(result, TensorProto.FLOAT, [len(totals)]))
    for name, shape in grower.shapes.items() if seed % 2 else ():
        if name not in INPUTS:
            graph.value_info.append(helper.make_tensor_value_info(name, TensorProto.FLOAT, shape))
    return model


def accepted(original, seed, wanted):
    """Return the seen size and up to `wanted` unseen ones that the original takes, with its values."""
    tried = ((feeds, original(feeds)) for feeds in [feeds_at(SEEN), *unseen_feeds(seed, 200)])
    found = list(itertools.islice((pair for pair in tried if pair[1] is not None), wanted + 1))
    assert len(found) > 2, "too few unseen sizes run to prove anything"
    return found
