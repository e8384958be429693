"""Finding the inputs and outputs that a flag names, and `--rename`."""

from __future__ import annotations

import re
from collections import Counter
from collections.abc import Callable, Collection, Iterator, Mapping
from typing import TypeVar

from graphcut.errors import InputError, nearest, some
from graphcut.inputs.sizes import input_dims
from graphcut.ir import walk
from graphcut.ir.edits import Rename
from graphcut.ir.model import Model
from graphcut.ir.proto import pb
from graphcut.ir.rewriter import Rewriter
from graphcut.ir.selection import matching
from graphcut.ir.values import innermost

T = TypeVar("T")


def select(flag: str, noun: str, pattern: str, names: Collection[str]) -> list[str]:
    if found := [pattern] if pattern in names else matching(pattern, names):
        return found
    hint = nearest(pattern, names) or f"\nit has: {some(names)}"
    raise InputError(f"{flag}: the model has no {noun} '{pattern}'{hint}")


def by_name(
    flag: str,
    noun: str,
    given: Mapping[str, T],
    names: Collection[str],
    suits: Callable[[str, T], bool] = lambda *_: True,
) -> dict[str, T]:
    """Return a flag's value for each name. A name beats a pattern, and a later pattern an earlier.

    A pattern passes over the matches that its value does not suit, if it has others.
    """
    found: dict[str, T] = {}
    for pattern, value in sorted(given.items(), key=lambda item: item[0] in names):
        matches = select(flag, noun, pattern, names)
        found |= dict.fromkeys([name for name in matches if suits(name, value)] or matches, value)
    return found


def plan_rename(model: Model, given: Mapping[str, str], flag: str = "--rename") -> Rename:
    """A pattern looks at inputs and outputs, and at dimensions only if it matches none of those."""
    values = list(dict.fromkeys([*(value.name for value in model.feedable), *model.output_names]))
    stated = (dim.dim_param for value in model.graph.output for dim in _dims(value))
    named = (dim for value in model.inputs for dim in input_dims(value) if isinstance(dim, str))
    dims = list(dict.fromkeys(filter(None, (*named, *stated))))
    new_values, new_dims = dict[str, str](), dict[str, str]()
    for old, new in sorted(given.items(), key=lambda item: item[0] in (*values, *dims)):
        if not new:
            raise InputError(f"{flag}: the new name of '{old}' is empty")
        if old in model.index.ids or old in dims:
            new_values |= {old: new} if old in model.index.ids else {}
            new_dims |= {old: new} if old in dims else {}
            continue
        matches = select(flag, "input, output or dimension", old, [*values, *dims])
        tensors = [name for name in matches if name in values]
        target = new_values if tensors else new_dims
        target.update({name: _filled(old, new, name, flag) for name in tensors or matches})
    after = Counter(new_values.get(name, name) for name in dict.fromkeys([*values, *new_values]))
    if twice := [name for name, uses in after.items() if uses > 1]:
        both = [name for name in (*values, *new_values) if new_values.get(name, name) == twice[0]]
        raise InputError(
            f"{flag}: {some(map(repr, dict.fromkeys(both)))} would share the name '{twice[0]}'"
        )
    if fixed := [old for old, new in new_dims.items() if new.isdecimal()]:
        raise InputError(
            f"{flag}: a dimension's name cannot be a number\n"
            f"`graphcut specialize` with --dim {fixed[0]}={new_dims[fixed[0]]} fixes its size"
        )
    return Rename(*({a: b for a, b in names.items() if a != b} for names in (new_values, new_dims)))


def _filled(pattern: str, template: str, name: str, flag: str) -> str:
    """Put what the pattern's stars matched in place of the template's, in order."""
    wildcards = {"*": "(.*)", "?": "."}
    match = re.fullmatch(
        "".join(wildcards.get(c) or re.escape(c) for c in pattern), name, re.DOTALL
    )
    assert match
    first, *rest = template.split("*")
    if len(rest) > len(match.groups()):
        raise InputError(f"{flag}: '{template}' has more stars than '{pattern}'")
    return first + "".join(part + text for part, text in zip(match.groups(), rest, strict=False))


def _dims(value: pb.ValueInfoProto) -> Iterator[pb.TensorShapeProto.Dimension]:
    yield from innermost(value.type).tensor_type.shape.dim


def rename(model: Model, step: Rename) -> Model:
    if missing := [name for name in step.values if name not in model.index.ids]:
        raise InputError(f"the model has no tensor '{missing[0]}'")
    if model.proto.training_info:
        raise InputError("the model has training_info, which would keep the old names")
    edit = Rewriter(model)
    if step.dims:
        _rename_dims(edit, step.dims)
    edit.rename(step.values)
    return edit.finish()


def _rename_dims(edit: Rewriter, names: Mapping[str, str]) -> None:
    """A name is also replaced within an expression, such as `past + length`."""
    words = "|".join(map(re.escape, sorted(names, key=len, reverse=True)))
    within = re.compile(rf"(?<![\w.])(?:{words})(?![\w.])")

    def restated(value: pb.ValueInfoProto, is_input: bool = False) -> pb.ValueInfoProto:
        value = walk.copied(value)
        for axis, dim in enumerate(_dims(value)):
            # graphcut has a name for an input's axis even if the file has none.
            known = input_dims(value)[axis] if is_input else None
            if known in names or dim.dim_param in names:
                dim.dim_param = names.get(dim.dim_param) or names[str(known)]
            elif re.search(r"[-+*/(]", dim.dim_param):
                dim.dim_param = within.sub(lambda match: names[match[0]], dim.dim_param)
        return value

    model = edit.source
    for graph in model.graphs():
        owner = graph.owner
        edit.declare(map(restated, owner.value_info), graph)
        if isinstance(owner, pb.GraphProto):
            edit.set_inputs((restated(value, graph is model.index) for value in owner.input), graph)
            edit.set_outputs(map(restated, owner.output), graph)
