"""A small network, converted by onnxruntime's own tools, and faults to plant in the results."""

import numpy as np
import onnx
from helpers import parse
from onnx import numpy_helper
from onnxruntime import quantization as q
from onnxruntime.transformers.float16 import convert_float_to_float16

NET = """g (float[N, 3, 8, 8] x) => (float[N, 32] y) <int64[2] flat = {0, -1}> {
    ["/stem/Conv"] a = Conv <pads = [1, 1, 1, 1]> (x, w1, b1)  ["/stem/Relu"] b = Relu(a)
    ["/stem/MaxPool"] c = MaxPool <kernel_shape = [2, 2], strides = [2, 2]> (b)
    ["/block/one/Conv"] d = Conv <pads = [1, 1, 1, 1]> (c, w2)  ["/block/one/Relu"] e = Relu(d)
    ["/block/two/Conv"] f = Conv <pads = [1, 1, 1, 1]> (e, w3)
    ["/block/Add"] g = Add(f, c)  ["/block/Relu"] h = Relu(g)  ["/head/Reshape"] i = Reshape(h, flat)
    ["/head/one/MatMul"] j = MatMul(i, w4)  ["/head/Tanh"] k = Tanh(j)
    ["/head/two/MatMul"] y = MatMul(k, w5) }"""
SHAPES = {"w1": (8, 3, 3, 3), "b1": (8,), "w2": (8, 8, 3, 3), "w3": (8, 8, 3, 3)}
SHAPES |= {"w4": (128, 32), "w5": (32, 32)}
KINDS = ("qdq", "operators", "dynamic", "nbits", "float16", "float16-io")


def feeds(count=4, seed=0):
    rng = np.random.default_rng(seed)
    return [{"x": rng.normal(size=(4, 3, 8, 8)).astype(np.float32)} for _ in range(count)]


def network(named=True, opset=17):
    model, rng = parse(NET, f'"" : {opset}', 8), np.random.default_rng(0)
    for name, shape in SHAPES.items():
        fan_in = np.prod(shape[1:]) if len(shape) == 4 else shape[0]
        weight = rng.normal(size=shape) / np.sqrt(fan_in)
        model.graph.initializer.append(numpy_helper.from_array(weight.astype(np.float32), name))
    for node in model.graph.node if not named else ():
        node.name = ""
    return model


def weight(model, name):
    return next(tensor for tensor in model.graph.initializer if tensor.name == name)


def scale(model, name, factor):
    array = numpy_helper.to_array(weight(model, name))
    weight(model, name).CopyFrom(
        numpy_helper.from_array((array * factor).astype(array.dtype), name)
    )
    return model


class Reader(q.CalibrationDataReader):
    def __init__(self):
        self.samples = iter(feeds(16, seed=1))

    def get_next(self):
        return next(self.samples, None)


def convert(source, kind, exclude=None, **options):
    """Return the model in the file `source`, converted."""
    if kind.startswith("float16"):
        return convert_float_to_float16(
            onnx.load(source), keep_io_types=kind == "float16", node_block_list=exclude, **options
        )
    if kind == "nbits":
        return _four_bits(onnx.load(source))
    options |= {"nodes_to_exclude": exclude}
    if kind == "dynamic":
        q.quantize_dynamic(source, "converted.onnx", weight_type=q.QuantType.QUInt8, **options)
    else:
        form = q.QuantFormat.QDQ if kind == "qdq" else q.QuantFormat.QOperator
        options = {"activation_type": q.QuantType.QUInt8, "reduce_range": True} | options
        q.quantize_static(source, "converted.onnx", Reader(), form, **options)
    return onnx.load("converted.onnx")


def _four_bits(model):
    """onnxruntime's quantiser for MatMulNBits needs packages that graphcut does not."""
    for node in (node for node in model.graph.node if node.op_type == "MatMul"):
        name, rows = node.input[1], numpy_helper.to_array(weight(model, node.input[1])).T
        blocks = rows.reshape(len(rows), -1, 32)
        scales = np.abs(blocks).max(-1, keepdims=True) / 7
        codes = (np.round(blocks / scales) + 8).astype(np.uint8)
        packed = codes[..., ::2] | codes[..., 1::2] << 4
        weight(model, name).CopyFrom(numpy_helper.from_array(packed, name))
        model.graph.initializer.append(numpy_helper.from_array(scales.ravel(), f"{name}_scales"))
        node.CopyFrom(
            onnx.helper.make_node(
                "MatMulNBits",
                [*node.input, f"{name}_scales"],
                node.output,
                node.name and f"{node.name}_Q4",
                domain="com.microsoft",
                K=rows.shape[1],
                N=len(rows),
                bits=4,
                block_size=32,
            )
        )
    model.opset_import.add(domain="com.microsoft", version=1)
    return model
