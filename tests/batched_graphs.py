"""Random graphs that treat each row of a dynamic batch by itself, as exported models do."""

import random

import numpy as np
from helpers import parse


class Grower:
    """Each block takes and gives a tensor of batch x length x width, and hides the batch within."""

    def __init__(self, seed):
        self.rng, self.lines, self.count = random.Random(seed), [], 0
        self.values = np.random.default_rng(seed)
        self.length = self.rng.choice([3, 3, 1, "s"])
        self.width = self.rng.choice([4, 6])
        self.opset = self.rng.choice([13, 17, 21])

    def op(self, op, *inputs, outputs=1):
        names = [f"v{self.count + at}" for at in range(outputs)]
        self.count += outputs
        self.lines.append(f"{', '.join(names)} = {op}({', '.join(inputs)})")
        return names[0]

    def ints(self, *items):
        return self.op(f"Constant<value_ints = {list(items)}>")

    def weight(self, *shape):
        numbers = ", ".join(f"{n:.3f}" for n in self.values.normal(0, 0.5, shape).ravel())
        return self.op(f"Constant<value = float{list(shape)} {{{numbers}}}>")

    def shape(self, x, *sizes):
        """Sizes are numbers, `b`, `s`, or tuples of those to multiply."""

        def one(size):
            if isinstance(size, tuple):
                return self.op("Mul", *map(one, size))
            if isinstance(size, int):
                return self.ints(size)
            return self.op("Gather", self.op("Shape", x), self.ints("bs".index(size)))

        return self.op("Concat<axis = 0>", *map(one, sizes))

    def reshape(self, value, x, *sizes):
        return self.op("Reshape", value, self.shape(x, *sizes))

    def linear(self, x):
        d = self.width
        flat = self.reshape(x, x, self.rng.choice([-1, ("b", "s")]), d)
        product = self.op("Gemm", flat, self.weight(d, d), self.weight(d))
        return self.reshape(
            self.op("Tanh", product), x, *self.rng.choice([("b", "s"), (-1, "s")]), d
        )

    def attention(self, x):
        half = self.width // 2
        heads = self.op("Transpose<perm = [0, 2, 1, 3]>", self.reshape(x, x, 0, "s", 2, half))
        q = self.reshape(heads, x, ("b", 2), "s", half)
        scores = self.op("MatMul", q, self.op("Transpose<perm = [0, 2, 1]>", q))
        mask = self.op("Unsqueeze", self.op("Cast<to = 1>", "mask"), self.ints(1, 2))
        mask = self.op("Expand", mask, self.shape(x, "b", 2, "s", "s"))
        scores = self.op("Add", scores, self.reshape(mask, x, -1, "s", "s"))
        mixed = self.reshape(self.op("MatMul", self.op("Softmax", scores), q), x, "b", 2, "s", half)
        return self.reshape(self.op("Transpose<perm = [0, 2, 1, 3]>", mixed), x, "b", "s", -1)

    def length_first(self, x):
        d = self.width
        flat = self.reshape(self.op("Transpose<perm = [1, 0, 2]>", x), x, ("s", "b"), d)
        back = self.reshape(self.op("MatMul", flat, self.weight(d, d)), x, "s", "b", d)
        return self.op("Transpose<perm = [1, 0, 2]>", self.op("Softmax<axis = 0>", back))

    def class_token(self, x):
        token = self.op("Expand", self.weight(1, 1, self.width), self.shape(x, "b", 1, 1))
        longer = self.op(
            "CumSum", self.op("Concat<axis = 1>", token, x), self.op("Constant<value_int = 1>")
        )
        return self.op("Slice", longer, self.ints(1), self.ints(99), self.ints(1))

    def recurrent(self, x):
        d = self.width
        state = self.op("ConstantOfShape", self.shape(x, 1, "b", d))
        steps = self.op("Transpose<perm = [1, 0, 2]>", x)
        weights = self.weight(1, d, d), self.weight(1, d, d)
        y = self.op(f"RNN<hidden_size = {d}>", steps, *weights, '""', '""', state)
        return self.op("Transpose<perm = [1, 0, 2]>", self.op("Squeeze", y, self.ints(1)))

    def gate(self, x):
        pooled = self.op("ReduceSum<keepdims = 0>", x, self.ints(1))
        gate = self.reshape(self.op("Sigmoid", self.op("Flatten", pooled)), x, "b", 1, self.width)
        return self.op("Mul", x, gate)

    def convolution(self, x):
        image = self.op("Unsqueeze", x, self.ints(1))
        y = self.op("Conv<pads = [1, 1, 1, 1]>", image, self.weight(2, 1, 3, 3))
        sizes = self.shape(x, "b", 2, ("s", 2), self.width)
        larger = self.op("Resize", y, '""', '""', sizes)
        pooled = self.op("MaxPool<kernel_shape = [2, 1], strides = [2, 1]>", larger)
        return self.op("Gather<axis = 1>", pooled, self.op("Constant<value_int = 1>"))

    def loop(self, x):
        at, trips = self.count, self.op("Constant<value_int = 2>")
        body = f"""body{at} (int64 i{at}, bool c{at}, float[?, ?, ?] h{at})
            => (bool d{at}, float[?, ?, ?] k{at})
            {{ d{at} = Identity(c{at}) g{at} = Add(h{at}, {x}) k{at} = Sin(g{at}) }}"""
        zeros = self.op("ConstantOfShape", self.op("Shape", x))
        return self.op(f"Loop<body = {body}>", trips, '""', zeros)

    def model(self, blocks):
        kinds = [self.linear, self.attention, self.length_first, self.class_token]
        kinds += [self.recurrent, self.gate, self.convolution, self.loop]
        x = "x"
        for _ in range(blocks):
            x = self.op("Add", x, self.rng.choice(kinds)(x))
        self.lines.append(f"y = Identity({x})")
        self.lines.append(f"z = Reshape({x}, {self.shape(x, 'b', -1)})")
        s, d = self.length, self.width
        head = (
            f"(float[b, {s}, {d}] x, int64[b, {s}] mask) => (float[b, {s}, {d}] y, float[b, ?] z)"
        )
        return parse(f"g {head} {{ {' '.join(self.lines)} }}", f'"" : {self.opset}')

    def feeds(self, rows):
        length = rows + 2 if self.length == "s" else self.length
        return {
            "x": self.values.standard_normal((rows, length, self.width), np.float32),
            "mask": self.values.integers(0, 2, (rows, length)),
        }
