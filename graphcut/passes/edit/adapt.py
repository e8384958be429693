"""The nodes between a new input or output and the old one."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import replace
from typing import get_args

import numpy as np

from graphcut.analysis.infer import symbolic_facts
from graphcut.errors import InputError
from graphcut.ir import walk
from graphcut.ir.builder import Builder
from graphcut.ir.edits import Adapt, Number
from graphcut.ir.model import Model
from graphcut.ir.ops import op_of
from graphcut.ir.proto import pb
from graphcut.ir.rewriter import Rewriter
from graphcut.ir.values import ELEMENT_TYPES, type_name
from graphcut.passes.edit.common import (
    declaration,
    output_named,
    put_output,
    signature_of,
    stated_dims,
    without_leftovers,
)
from graphcut.passes.edit.fold import folded
from graphcut.passes.pipeline import PassContext

#: Ops whose results are smaller than a number of elements, and the output that is.
_INDICES = {"ArgMax": 0, "ArgMin": 0, "TopK": 1}


def holds_all(wide: str, narrow: str) -> bool:
    """Say whether one type holds every value of another exactly."""
    both_large = "float" in wide and narrow in ("int64", "uint64")
    return np.can_cast(narrow, wide) and not both_large


def adapt(model: Model, step: Adapt, context: PassContext) -> tuple[Model, str]:
    """Return the model, and a remark on what was saved, if anything was."""
    fact = signature_of(model).get(step.name)
    if fact is None or type_name(fact.element) != step.old:
        raise InputError(f"the model has no {step.side} '{step.name}' of type {step.old}")
    rank = len(fact.dims or ())
    has_channels = step.reverse or max(len(step.mean), len(step.std)) > 1
    if sorted(step.perm) not in ([], list(range(rank))) or (
        has_channels and not 0 <= step.channels < rank
    ):
        raise InputError(f"the {step.side} '{step.name}' has another rank")
    if step.side == "output":
        result = _adapt_output(model, step, context.warn)
        return without_leftovers(model, result), ""
    result, rest, remark = folded(model, step)
    return without_leftovers(model, _adapt_input(result, rest)), remark


def _new_declaration(model: Model, old: pb.ValueInfoProto, step: Adapt) -> pb.ValueInfoProto:
    if not step.perm and old.type.tensor_type.HasField("shape"):
        value = walk.copied(old)
        value.type.tensor_type.elem_type = ELEMENT_TYPES[step.new]
        return value
    dims = stated_dims(old, signature_of(model)[step.name])
    dims = tuple(dims[axis] for axis in step.perm) if dims and step.perm else dims
    return declaration(old, ELEMENT_TYPES[step.new], dims)


def _readers(model: Model, name: str) -> list[pb.NodeProto]:
    index = model.index
    return [index.nodes[number] for number in index.dag.readers[index.ids[name]]]


def _adapt_input(model: Model, step: Adapt) -> Model:
    edit, name = Rewriter(model), step.name
    old = next(value for value in model.graph.input if value.name == name)
    declared = _new_declaration(model, old, step)
    readers, new = _readers(model, name), edit.prepend(f"{name}/")
    # The Transpose at the start of a converted model may be just what the new layout undoes.
    cancels = bool(step.perm) and all(_perm_of(node) == step.perm for node in readers)
    if cancels:
        step = replace(step, perm=[])
    only_type = not (step.perm or step.reverse or step.mean or step.std or cancels)
    # For integers, what the old type does not hold was never a valid input.
    exact = holds_all(step.old, step.new) or ("int" in step.old and "int" in step.new)
    if only_type and exact and (nodes := _indifferent_readers(model, name, step.new)) is not None:
        _drop_casts(edit, nodes, ELEMENT_TYPES[step.new])
    else:
        inner = _old_input(new, step, len(declared.type.tensor_type.shape.dim))
        for node in readers:
            if cancels:
                edit.remove([node])
                edit.replace_uses({node.output[0]: inner})
            elif only_type and exact and walk.is_op(node, "Cast"):
                _drop_casts(edit, [node], ELEMENT_TYPES[step.new])
            else:
                edit.redirect(node, {name: inner})
    edit.set_inputs(declared if value is old else value for value in model.graph.input)
    return edit.finish()


def _perm_of(node: pb.NodeProto) -> list[int] | None:
    return walk.attribute(node, "perm") if walk.is_op(node, "Transpose") else None


def _indifferent_readers(model: Model, name: str, new: str) -> list[pb.NodeProto] | None:
    """Return the nodes that an input reaches, if all take it in its new type just as well."""
    queue, found = [name], []
    for value in queue:
        if value in model.output_names:
            return None
        for node in _readers(model, value):
            positions = [at for at, read in enumerate(node.input) if read == value]
            op = op_of(node)
            found.append(node)
            if walk.is_op(node, "Gather", "GatherElements") and positions == [1]:
                if new not in ("int32", "int64"):
                    return None
            elif (op.view or walk.is_op(node, "Slice", "Transpose")) and positions == [0]:
                queue.append(node.output[0])
            elif not (op.reads_shape or walk.is_op(node, "Cast")):
                return None
    return found


def _drop_casts(edit: Rewriter, nodes: list[pb.NodeProto], element: int) -> None:
    """Remove the Casts among `nodes` that now have nothing to do."""
    for node in nodes:
        if walk.is_op(node, "Cast") and walk.attribute(node, "to") == element:
            edit.remove([node])
            edit.replace_uses({node.output[0]: node.input[0]})


def _cast(new: Builder, value: str, old: str, to: str) -> str:
    return value if old == to else new.add("Cast", value, to=ELEMENT_TYPES[to])


def _reversed(new: Builder, value: str, axis: int) -> str:
    return new.add("Gather", value, new.constant([2, 1, 0]), axis=axis)


def _old_input(new: Builder, step: Adapt, rank: int) -> str:
    """Move the elements first, while they are small and before each channel needs its number."""
    value, kind, channels = step.name, str(step.new), step.channels
    if step.perm:
        value, channels = new.add("Transpose", value, perm=step.inverse_perm), step.perm[channels]
    if step.reverse:
        value = _reversed(new, value, channels)
    if step.mean or step.std:
        kind = np.promote_types(step.old, np.float32).name
        value = _cast(new, value, step.new, kind)
    for op, numbers in (("Sub", step.mean), ("Div", step.std)):
        if numbers:
            shape = (-1, *[1] * (rank - 1 - channels)) if len(numbers) > 1 else ()
            array = np.reshape(numbers[:: -1 if step.reverse else 1], shape)
            value = new.add(op, value, new.constant(array, ELEMENT_TYPES[kind]))
    return _cast(new, value, kind, step.old)


def _adapt_output(model: Model, step: Adapt, warn: Callable[[str], None]) -> Model:
    edit, index, name = Rewriter(model), model.index, step.name
    declared = _new_declaration(model, output_named(model, name), step)
    new, value, kind = edit.append(f"{name}/"), name, str(step.old)
    producer = index.dag.producer[index.ids[name]]
    last = index.nodes[producer] if producer >= 0 else pb.NodeProto()
    if step.old != step.new and walk.is_op(last, "Cast"):
        before = type_name(symbolic_facts(model)[last.input[0]].element)
        # Skip a Cast that changes no value, or that rounds what is now wanted unrounded.
        unrounded = before == step.new and "float" in before and "float" in step.old
        if before in get_args(Number) and (holds_all(step.old, before) or unrounded):
            value, kind = last.input[0], before
    if not (holds_all(step.new, kind) or _fits(model, last, name, step)):
        warn(_may_not_fit(step))
    if step.perm:
        value = new.add("Transpose", value, perm=step.perm)
    if step.reverse:
        value = _reversed(new, value, step.channels)
    if "float" in kind and "int" in step.new:
        value, kind = _clipped(new, value, kind, step.new)
    value = _cast(new, value, kind, step.new)
    if not new.nodes and (index.dag.producer[index.ids[value]] < 0 or value in model.output_names):
        value = new.add("Identity", value)
    declared.name = value
    put_output(edit, name, step.source, [declared])
    return edit.finish()


def _clipped(new: Builder, value: str, kind: str, to: str) -> tuple[str, str]:
    """A Cast of a float beyond the integer's range is undefined, so keep it within that."""
    wide = np.promote_types(kind, np.float32)
    low, high = (wide.type(limit) for limit in (np.iinfo(to).min, np.iinfo(to).max))
    high = np.nextafter(high, low) if int(high) > np.iinfo(to).max else high
    value, element = _cast(new, value, kind, wide.name), ELEMENT_TYPES[wide.name]
    if new.opset < 11:
        return new.add("Clip", value, min=float(low), max=float(high)), wide.name
    return new.add(
        "Clip", value, new.constant(low, element), new.constant(high, element)
    ), wide.name


def _fits(model: Model, last: pb.NodeProto, name: str, step: Adapt) -> bool:
    """Say whether the node that writes an output proves that the new type holds it."""
    if "float" in step.old:
        return "float" in step.new and walk.is_op(last, "Sigmoid", "Softmax", "Tanh")
    if "int" not in step.new or _INDICES.get(last.op_type) != [*last.output, name].index(name):
        return False
    dims = symbolic_facts(model)[last.input[0]].dims or ()
    axis = walk.attribute(last, "axis", -1 if last.op_type == "TopK" else 0)
    size = dims[axis] if dims else None
    return isinstance(size, int) and size - 1 <= np.iinfo(step.new).max


def _may_not_fit(step: Adapt) -> str:
    if step.new == "bool":
        lost = "every value but 0 becomes true"
    elif "float" in step.new:
        lost = f"values are rounded, and those beyond {np.finfo(step.new).max:.6g} become infinite"
    else:
        limits = np.iinfo(step.new)
        fate = "are clamped, and fractions are cut off" if step.truncates else "wrap around"
        lost = f"values outside {limits.min}..{limits.max} {fate}"
    return f"the output '{step.name}' may not fit in {step.new}: {lost}"
