"""The nodes between a new input or output and the old one."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from typing import get_args

import numpy as np

from graphcut.analysis.infer import symbolic_facts
from graphcut.errors import InputError, some
from graphcut.ir import walk
from graphcut.ir.builder import Builder
from graphcut.ir.edits import Adapt, Number
from graphcut.ir.model import Model
from graphcut.ir.ops import op_of
from graphcut.ir.proto import pb
from graphcut.ir.rewriter import Rewriter
from graphcut.ir.values import ELEMENT_TYPES, ValueFacts, type_name
from graphcut.passes.edit.common import (
    Change,
    declaration,
    output_named,
    put_outputs,
    signature_of,
    stated_dims,
    without_leftovers,
)
from graphcut.passes.edit.fold import folded

#: The ops that give places along an axis, and in which of their outputs.
_INDICES = {"ArgMax": 0, "ArgMin": 0, "TopK": 1}


def holds_all(wide: str, narrow: str) -> bool:
    """Say whether one type holds every value of another exactly."""
    both_large = "float" in wide and narrow in ("int64", "uint64")
    return np.can_cast(narrow, wide) and not both_large


def adapt(
    model: Model, steps: Sequence[Adapt], warn: Callable[[str], None]
) -> tuple[Model, list[str]]:
    """Return the model, and remarks on what was folded. A decoder has many steps, so they share edits."""
    signature, before, remarks = signature_of(model), model, []
    sides = {"input": {v.name for v in model.inputs}, "output": set(model.output_names)}
    for step in steps:
        if step.name not in sides[step.side] or type_name(signature[step.name].element) != step.old:
            raise InputError(f"the model has no {step.side} '{step.name}' of type {step.old}")
        axes = list(range(len(signature[step.name].dims or ())))
        has_channels = step.reverse or max(len(step.mean), len(step.std)) > 1
        if sorted(step.perm) not in ([], axes) or (has_channels and step.channels not in axes):
            raise InputError(f"the {step.side} '{step.name}' has another rank")
    inputs = {step.name: step for step in steps if step.side == "input"}
    declared = [_declared(v, inputs.get(v.name), signature) for v in model.graph.input]
    for name, step in inputs.items():
        model, inputs[name], remark = folded(model, step)
        remarks += [remark] * bool(remark)
    if inputs:
        edit = Rewriter(model)
        for step in inputs.values():
            _adapt_input(edit, step, len(signature[step.name].dims or ()))
        edit.set_inputs(declared)
        model = edit.finish()
    if outputs := [step for step in steps if step.side == "output"]:
        edit, changes = Rewriter(model), list[Change]()
        # A value can go by only one output's name.
        taken = {*model.output_names, *(value.name for value in model.graph.input)}
        lossy: dict[str, list[str]] = {}
        for step in outputs:
            value = _declared(output_named(model, step.name), step, signature)
            value.name, fits = _adapt_output(edit, step, taken)
            if not fits:
                lossy.setdefault(_may_not_fit(step), []).append(step.name)
            taken.add(value.name)
            changes.append(Change(step.name, step.source, [value]))
        for text, names in lossy.items():
            warn(f"the output {some(map(repr, names), 3)} {text}")
        put_outputs(edit, changes)
        model = edit.finish()
    return without_leftovers(before, model), remarks


def _declared(
    old: pb.ValueInfoProto, step: Adapt | None, signature: Mapping[str, ValueFacts]
) -> pb.ValueInfoProto:
    if step is None:
        return old
    dims = stated_dims(old, signature[step.name])
    dims = tuple(dims[axis] for axis in step.perm) if dims and step.perm else dims
    return declaration(old, ELEMENT_TYPES[step.new], dims)


def _readers(model: Model, name: str) -> list[pb.NodeProto]:
    index = model.index
    return [index.nodes[number] for number in index.dag.readers[index.ids[name]]]


def _adapt_input(edit: Rewriter, step: Adapt, rank: int) -> None:
    model, name = edit.source, step.name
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
        inner = _old_input(new, step, rank)
        for node in readers:
            if cancels:
                edit.remove([node])
                edit.replace_uses({node.output[0]: inner})
            elif only_type and exact and walk.is_op(node, "Cast"):
                _drop_casts(edit, [node], ELEMENT_TYPES[step.new])
            else:
                edit.redirect(node, {name: inner})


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


def _adapt_output(edit: Rewriter, step: Adapt, taken: set[str]) -> tuple[str, bool]:
    """Return the value that takes the output's place, and whether its type is proved to hold it."""
    model, index, name = edit.source, edit.source.index, step.name
    new, value, kind = edit.append(f"{name}/"), name, str(step.old)
    producer = index.dag.producer[index.ids[name]]
    last = index.nodes[producer] if producer >= 0 else pb.NodeProto()
    if step.old != step.new and walk.is_op(last, "Cast"):
        before = type_name(symbolic_facts(model)[last.input[0]].element)
        # Skip a Cast that changes no value, or that rounds what is now wanted unrounded.
        unrounded = before == step.new and "float" in before and "float" in step.old
        if before in get_args(Number) and (holds_all(step.old, before) or unrounded):
            value, kind = last.input[0], before
    fits = holds_all(step.new, kind) or _fits(model, last, name, step)
    if step.perm:
        value = new.add("Transpose", value, perm=step.perm)
    if step.reverse:
        value = _reversed(new, value, step.channels)
    if "float" in kind and "int" in step.new:
        value, kind = _clipped(new, value, kind, step.new)
    value = _cast(new, value, kind, step.new)
    is_weight = value in index.ids and index.dag.producer[index.ids[value]] < 0
    return new.add("Identity", value) if is_weight or value in taken else value, fits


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
    return f"may not fit in {step.new}: {lost}"
