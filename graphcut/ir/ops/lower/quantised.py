"""Quantisation as arithmetic, and onnxruntime's ops on quantised values."""

from __future__ import annotations

import numpy as np

from graphcut.ir.ops.lower.rule import MICROSOFT, rule
from graphcut.ir.ops.lower.site import Site, T, Value, require

_LIMITS = {
    T.UINT8: (0, 255),
    T.INT8: (-128, 127),
    T.UINT16: (0, 65535),
    T.INT16: (-32768, 32767),
}
#: The standard op in each of onnxruntime's ops on dequantised inputs, and its attributes.
_INNER = {
    "QLinearAdd": ("Add", ()),
    "QLinearMul": ("Mul", ()),
    "QLinearSigmoid": ("Sigmoid", ()),
    "QLinearLeakyRelu": ("LeakyRelu", ("alpha",)),
    "QLinearGlobalAveragePool": ("GlobalAveragePool", ()),
    "QLinearAveragePool": (
        "AveragePool",
        ("auto_pad", "ceil_mode", "count_include_pad", "kernel_shape", "pads", "strides"),
    ),
}


def _spread(site: Site, values: Value) -> Value:
    """Return a scale or a zero point in a shape that broadcasts with the node's input."""
    x, axis, block = site[0], site.attribute("axis", 1), site.attribute("block_size", 0)
    if block:
        return values.op("Gather", site.positions(x.size(axis)) // block, axis=axis)
    if values.facts.shape in ((), (1,)):
        return values.reshape()
    return values.unsqueeze(*range(1, x.rank - axis % x.rank))


@rule("DequantizeLinear")
def _dequantise(site: Site) -> Value:
    x = site[0].cast(T.FLOAT)
    x = x - _spread(site, zero.cast(T.FLOAT)) if (zero := site.optional(2)) else x
    element = site.attribute("output_dtype", 0) or site[1].element
    return (x * _spread(site, site[1].cast(T.FLOAT))).cast(element)


@rule("QuantizeLinear")
def _quantise(site: Site) -> Value:
    site.ignore("saturate", "output_dtype")
    element = site.result.element
    require(element in _LIMITS, "its result is no integer of 8 or 16 bits")
    x = (site[0].cast(T.FLOAT) / _spread(site, site[1].cast(T.FLOAT))).op("Round")
    x = x + _spread(site, zero.cast(T.FLOAT)) if (zero := site.optional(2)) else x
    return x.op("Clip", *_LIMITS[element]).cast(element)  # type: ignore[index]


@rule("QuantizeLinear DequantizeLinear", MICROSOFT)
def _standard_form(site: Site) -> Value:
    return site.op(site.node.op_type, *site.inputs, axis=site.attribute("axis"))


@rule("MatMulInteger")
def _integer_product(site: Site) -> Value:
    left, right = site[0].cast(T.INT32), site[1].cast(T.INT32)
    if zero := site.optional(2):
        left -= zero.cast(T.INT32).unsqueeze(*[1] * (zero.rank == 1))
    if zero := site.optional(3):
        right -= zero.cast(T.INT32)
    return left.op("MatMul", right)


@rule("MatMulIntegerToFloat", MICROSOFT)
def _scaled_integer_product(site: Site) -> Value:
    whole = site[0].op("MatMulInteger", site[1], site.optional(4), site.optional(5))
    result = whole.cast(site[2].element) * (site[2] * site[3])
    return result + bias if (bias := site.optional(6)) else result


@rule("DynamicQuantizeMatMul", MICROSOFT)
def _dynamic_product(site: Site) -> Value:
    x, scale, zero = site.ops("DynamicQuantizeLinear", 3, site[0])
    result = x.op("MatMulInteger", site[1], zero, site.optional(3)).cast(T.FLOAT) * (
        scale * site[2]
    )
    return result + bias if (bias := site.optional(4)) else result


def _dequantised(site: Site, position: int) -> Value:
    """Return an input that its scale and its zero point follow."""
    return site[position].op("DequantizeLinear", site[position + 1], site.optional(position + 2))


def _requantised(x: Value, scale: Value, zero: Value | None, like: Value) -> Value:
    return x.op("QuantizeLinear", scale, zero or like.like(0))


@rule(" ".join(_INNER), MICROSOFT)
def _between_quantisations(site: Site) -> Value:
    require(not site.attribute("channels_last", 0), "it has channels_last=1")
    op_type, attributes = _INNER[site.node.op_type]
    end = 6 if op_type in ("Add", "Mul") else 3
    operands = [_dequantised(site, position) for position in range(0, end, 3)]
    result = site.op(op_type, *operands, **{name: site.attribute(name) for name in attributes})
    return _requantised(result, site[end], site.optional(end + 1), site[0])


@rule("QLinearSoftmax", MICROSOFT)
def _quantised_softmax(site: Site) -> Value:
    x, axis = _dequantised(site, 0), site.attribute("axis", -1)
    require(site.attribute("opset") >= 13 or axis % x.rank == x.rank - 1, "it is over several axes")
    return _requantised(x.op("Softmax", axis=axis), site[3], site[4], site[0])


@rule("QLinearMatMul")
def _quantised_product(site: Site) -> Value:
    require(site[1].facts.shape in ((), (1,)), "it has a scale for each row")
    whole = site[0].op("MatMulInteger", site[3], site[2], site[5]).cast(T.FLOAT)
    factor = site[1].wide() * site[4].wide()
    return _requantised(whole * factor, site[6].wide(), site[7], site[0])


@rule("QLinearConcat", MICROSOFT)
def _quantised_concat(site: Site) -> Value:
    parts = [_dequantised(site, position) for position in range(2, len(site.node.input), 3)]
    joined = site.op("Concat", *parts, axis=site.attribute("axis"))
    return _requantised(joined, site[0], site[1], site[2])


@rule("QGemm", MICROSOFT)
def _quantised_gemm(site: Site) -> Value:
    left = site[0].transpose(1, 0) if site.attribute("transA", 0) else site[0]
    right = site[3].transpose(1, 0) if site.attribute("transB", 0) else site[3]
    whole = left.op("MatMulInteger", right, site[2], site[5])
    whole = whole + bias if (bias := site.optional(6)) else whole
    result = whole.cast(T.FLOAT) * (site[1] * site[4] * float(site.attribute("alpha", 1)))
    scale, zero = site.optional(7), site.optional(8)
    return _requantised(result, scale, zero, site[0]) if scale else result


def _unpacked(packed: Value, bits: int) -> Value:
    """Return the numbers in each byte of the last axis, lowest bits first, as float32."""
    shifts = np.array([2.0**-shift for shift in range(0, 8, bits)], np.float32)
    if bits == 8:
        return packed.cast(T.FLOAT)
    shifted = (packed.cast(T.FLOAT).unsqueeze(-1) * shifts).op("Floor")
    numbers = shifted - (shifted * 2.0**-bits).op("Floor") * (1 << bits)
    return numbers.op("Reshape", [*[0] * (packed.rank - 1), -1])


@rule("MatMulNBits", MICROSOFT)
def _low_bit_product(site: Site) -> Value:
    require(site.attribute("accuracy_level", 0) in (0, 1), "")
    return _low_bit_product_in_floats(site)


@rule("MatMulNBits", MICROSOFT, "a product in floats, where accuracy_level rounds its input")
def _low_bit_product_in_floats(site: Site) -> Value:
    """The weights stay packed in the file, and a runtime unpacks them as it loads."""
    site.ignore("accuracy_level")
    require(not site.attribute("weight_prepacked", 0), "its weights are prepacked")
    columns, depth, bits = site.attribute("N"), site.attribute("K"), site.attribute("bits", 4)
    require(bits in (2, 4, 8), f"it has {bits} bits")
    blocks = -(-depth // site.attribute("block_size"))
    numbers = _unpacked(site[1].reshape(columns, blocks, -1), bits)
    if zero := site.optional(3):
        zero = zero.reshape(columns, -1)
        zero = _unpacked(zero, bits) if zero.element == T.UINT8 else zero.cast(T.FLOAT)
        zero = zero.slice(1, 0, blocks).unsqueeze(2)
    weights = (numbers - (zero or 2 ** (bits - 1))) * site[2].cast(T.FLOAT).reshape(columns, -1, 1)
    weights = weights.reshape(columns, -1).slice(1, 0, depth).transpose(1, 0)
    result = site[0].op("MatMul", weights.cast(site[0].element))
    return result + bias if (bias := site.optional(5)) else result


@rule("GatherBlockQuantized", MICROSOFT)
def _low_bit_lookup(site: Site) -> Value:
    table, indices, scales, zero = site[0], site[1], site[2], site.optional(3)
    axes = site.attribute("gather_axis", 0), site.attribute("quantize_axis", 1) % table.rank
    require(axes == (0, table.rank - 1), "it does not gather rows")
    bits, packed = site.attribute("bits", 4), table.element == T.UINT8

    def rows(numbers: Value) -> Value:
        if packed:
            return _unpacked(numbers.op("Gather", indices), bits)
        return numbers.cast(T.FLOAT).op("Gather", indices)

    numbers = rows(table)
    block = site.positions(numbers.size(-1)) // site.attribute("block_size", 128)
    numbers -= rows(zero).op("Gather", block, axis=-1) if zero else 2 ** (bits - 1) * packed
    factors = scales.op("Gather", indices).op("Gather", block, axis=-1)
    return (numbers * factors.cast(T.FLOAT)).cast(scales.element)
