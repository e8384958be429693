"""What each value of `--precision` does to a model, before any search."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Literal

from graphcut.errors import some
from graphcut.ir import walk
from graphcut.ir.builder import opset_of
from graphcut.ir.inline import flattened
from graphcut.ir.model import Model
from graphcut.ir.proto import pb
from graphcut.ir.stored import stored, tensor_bytes
from graphcut.passes.convert.opset import at_opset
from graphcut.passes.convert.precision import lossless
from graphcut.passes.convert.precision.float16 import Float16
from graphcut.passes.convert.precision.halves import LARGE
from graphcut.passes.convert.precision.integers import BlockQuantiser
from graphcut.passes.convert.precision.lengths import deciding_sizes
from graphcut.passes.convert.precision.quantise import (
    DYNAMIC_OPSET,
    LayerForm,
    Quantised,
    Quantiser,
)
from graphcut.passes.convert.precision.ranges import SampleRunner
from graphcut.passes.convert.precision.static import PER_AXIS_OPSET, Static
from graphcut.passes.convert.precision.wiring import Wiring
from graphcut.passes.memory.weights.share import Duplicates
from graphcut.passes.pipeline import PassContext
from graphcut.units import show_size

Precision = Literal["float16", "int8", "qdq", "int4", "lossless"]
#: The opset that each needs for its best form.
_OPSETS = {"int8": DYNAMIC_OPSET, "qdq": PER_AXIS_OPSET}
#: What the layers that cost too much accuracy become, if that is enough for the tolerance.
_WIDER: dict[str, list[LayerForm]] = {
    "int4": ["int8 blocks", "float32"],
    "int8": ["float16 storage", "float32"],
    "qdq": ["float32"],
}


def prepared(
    model: Model, precision: Precision, context: PassContext, keep_opset: bool
) -> tuple[Model, int]:
    """Return the model at an opset that has the new ops, without functions, and with equal weights
    stored once; and how many weights that dropped."""
    functions = model.proto.functions
    held = (tensor for f in functions for tensor in map(walk.constant_tensor, f.node) if tensor)
    if functions and (precision != "lossless" or any(map(stored, held))):
        context.warn("the model's functions were inlined, so that their weights can be converted")
        model = flattened(model)
    model = model if keep_opset else _at_least(model, _OPSETS.get(precision, 0), context)
    fed = {value.name for value in model.feedable}
    if defaults := [t for t in model.graph.initializer if t.name in fed and stored(t)]:
        context.warn(
            f"{show_size(sum(map(tensor_bytes, defaults)))} of weights are left as they are, as "
            f"they are inputs too, which a caller may override: {some((t.name for t in defaults), 3)}"
        )
    duplicates = Duplicates.of(model)
    if not duplicates.equal and not duplicates.transposed:
        return model, 0
    model, dropped = lossless.without_duplicates(_wiring(duplicates.removed_from(model), context))
    return model, dropped + len(duplicates.transposed)


def _at_least(model: Model, opset: int, context: PassContext) -> Model:
    if not 0 < opset_of(model.proto) < opset:
        return model
    context.warn(
        f"the opset was raised from {opset_of(model.proto)} to {opset}, which the new ops need"
    )
    return at_opset(model, opset, context)


def _wiring(model: Model, context: PassContext) -> Wiring:
    return Wiring(model, context.probe.types.typed(model, model.index.names))


def schemes(
    model: Model,
    precision: Precision,
    context: PassContext,
    run: SampleRunner,
    blocks: BlockQuantiser,
) -> Iterator[Float16 | Quantised]:
    """Yield schemes that have the same narrow form, and ever wider ones for the other layers."""
    wiring = _wiring(model, context)
    exact = deciding_sizes(wiring)
    kept = sum(
        weight.bytes for weight in map(wiring.weights.get, exact) if weight and weight.size >= LARGE
    )
    if kept:
        context.warn(
            f"{show_size(kept)} of weights are left as they are, as they decide the length of a tensor"
        )
    quantiser = Quantiser(wiring, exact, context.weights, blocks)
    if precision == "float16":
        yield Float16(wiring, exact, context, run)
        return
    assert precision != "lossless"
    static = Static(wiring, quantiser.matrices, run) if precision == "qdq" else None
    for wide in _WIDER[precision]:
        scheme = Quantised(quantiser, precision, wide, static)
        if caveat := scheme.caveat():
            context.warn(caveat)
        yield scheme


def without_loss(model: Model, context: PassContext, keep_opset: bool) -> tuple[Model, int]:
    """Return the model with exact weights in 16 bits, and how many those are."""
    types = lossless.exact_types(_wiring(model, context))
    if (
        pb.TensorProto.BFLOAT16 in types.values()
        and opset_of(model.proto) < lossless.BFLOAT16_OPSET
    ):
        if not keep_opset:
            return without_loss(_at_least(model, lossless.BFLOAT16_OPSET, context), context, True)
        context.warn(
            f"some weights are exact in bfloat16, which needs --opset {lossless.BFLOAT16_OPSET}"
        )
        types = {w: element for w, element in types.items() if element != pb.TensorProto.BFLOAT16}
    return lossless.stored_in(model, types, context.weights), len(types)
