"""Which inputs and outputs of two models correspond."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import NamedTuple

from graphcut.analysis.match.graph import FlatGraph
from graphcut.analysis.match.matcher import match
from graphcut.analysis.match.matching import Matching
from graphcut.errors import InputError, nearest
from graphcut.ir.model import Model
from graphcut.ir.proto import pb
from graphcut.ir.values import element_of, facts_of


class Ends(NamedTuple):
    """From the first model's names to the second's."""

    inputs: dict[str, str]
    outputs: dict[str, str]


def check_names(
    names: Mapping[str, str], first: Model, second: Model, roles: tuple[str, str]
) -> None:
    """Raise unless `--map` pairs tensors that exist, one to one."""
    for role, model, used in zip(roles, (first, second), (names, names.values()), strict=True):
        for name in used:
            if name not in model.index.ids:
                hint = nearest(name, model.index.ids)
                raise InputError(f"--map: the {role} has no tensor '{name}'{hint}")
    if len(set(names.values())) < len(names):
        raise InputError(f"--map pairs two tensors of the {roles[0]} with one of the {roles[1]}")


def by_name(
    ours: Sequence[pb.ValueInfoProto], theirs: Sequence[pb.ValueInfoProto], names: Mapping[str, str]
) -> dict[str, str]:
    """Pair values as `names` says, and the others by their own names."""
    known = {value.name for value in theirs}
    found = {v.name: names[v.name] for v in ours if names.get(v.name) in known}
    known -= set(found.values())
    return {v.name: v.name for v in ours if v.name in known and v.name not in found} | found


def by_place(
    ours: Sequence[pb.ValueInfoProto], theirs: Sequence[pb.ValueInfoProto], found: Mapping[str, str]
) -> dict[str, str]:
    """Pair the values that are not in `found` in order, if only their names seem to have changed."""
    taken = set(found.values())
    left, right = (
        [v for v in ours if v.name not in found],
        [v for v in theirs if v.name not in taken],
    )
    if len(left) != len(right):
        return {}
    pairs = zip(left, right, strict=True)
    return {one.name: other.name for one, other in pairs if _outline(one) == _outline(other)}


def _outline(value: pb.ValueInfoProto) -> tuple[int, int]:
    return element_of(value.type), len(facts_of(value.type).dims or ())


def match_from(
    ours: FlatGraph, theirs: FlatGraph, known: Mapping[str, str], outputs: Mapping[str, str]
) -> Matching:
    """Match two graphs, given the names of tensors that correspond and those of the outputs."""
    known_ids, output_ids = (
        [(ours.ids[one], theirs.ids[other]) for one, other in names.items()]
        for names in (known, outputs)
    )
    return match(ours, theirs, known_ids, output_ids)
