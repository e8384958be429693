"""Hiding shapes from onnxruntime, which turns off its buffer pools.

It holds a freed buffer for the next tensor whose shape it can prove equal. Adding a zero that is
computed at run time to a Reshape's target leaves it nothing to prove that with.
"""

from __future__ import annotations

from collections import ChainMap

from graphcut.ir import walk
from graphcut.ir.builder import opset_of
from graphcut.ir.model import Model
from graphcut.ir.proto import pb
from graphcut.ir.rewriter import Rewriter

#: The ops that hiding adds.
OPS = frozenset({"Add", "Reshape", "Shape", "Size", "Sub"})
_PREFIX = "graphcut.hidden_"
_T = pb.TensorProto
#: The types of the inputs that are hidden. Size copies float16, so that is the last choice.
_SIZED = (_T.FLOAT, _T.DOUBLE, _T.INT64, _T.INT32, _T.UINT8, _T.INT8, _T.BOOL, _T.FLOAT16)


def is_hidden(model: Model) -> bool:
    return any(node.name.startswith(_PREFIX) for node in model.graph.node)


def _tensor_inputs(model: Model) -> list[pb.ValueInfoProto]:
    return [value for value in model.inputs if value.type.tensor_type.elem_type in _SIZED]


def can_hide(model: Model) -> bool:
    """The zero comes from an input, and before opset 7 Add does not broadcast it."""
    return opset_of(model.proto) >= 7 and bool(_tensor_inputs(model)) and not is_hidden(model)


def with_hidden_shapes(model: Model) -> Model:
    """Return the model with the shapes of its main graph hidden."""
    edit, inputs = Rewriter(model), _tensor_inputs(model)
    builder = edit.prepend(_PREFIX)
    # onnxruntime folds the Shape of a static tensor, but not its Size.
    size = builder.add(
        "Size", min(inputs, key=lambda v: _SIZED.index(v.type.tensor_type.elem_type)).name
    )
    zero = builder.add("Sub", size, size)
    # A 0 in the target keeps the size, so this holds for empty inputs too.
    views = {
        value.name: builder.add(
            "Reshape", value.name, builder.add("Add", builder.add("Shape", value.name), zero)
        )
        for value in inputs
        if value.name not in model.output_names
    }
    targets: dict[str, str] = {}
    for node in model.index.nodes:
        if walk.is_op(node, "Reshape") and (target := node.input[1]) not in targets:
            just_before = edit.before(node, _PREFIX)
            targets[target] = just_before.add("Add", views.get(target, target), zero)
        if walk.is_op(node, "Reshape"):
            edit.redirect(node, ChainMap({target: targets[target]}, views))
        elif not walk.is_op(node, "Shape", "Size"):
            edit.redirect(node, views)
    declared = list(map(walk.copied, model.graph.value_info))
    for value in declared:
        for dim in value.type.tensor_type.shape.dim:
            dim.Clear()
    edit.declare(value for value in declared if value.name not in model.output_names)
    return edit.finish()
