"""The types and the dimensions of joined models: checked where they meet, else kept apart."""

from __future__ import annotations

import shlex
from collections.abc import Callable, Iterator, Mapping, Sequence

from graphcut.analysis.infer import symbolic_facts
from graphcut.errors import InputError
from graphcut.ir import walk
from graphcut.ir.model import Model
from graphcut.ir.proto import pb
from graphcut.ir.values import facts_of, innermost, show_type, type_name
from graphcut.passes.merge.agreement import clash
from graphcut.passes.merge.links import End, NamedModel

Size = int | str


def agree(
    members: Sequence[NamedModel],
    order: Sequence[int],
    names: Mapping[tuple[str, End], str],
    warn: Callable[[str], None],
) -> list[NamedModel]:
    """Return the members with one name for each size. `names` has each end's name in the result.

    onnxruntime takes dimensions of one name to be equal, so two models share a name only where
    a tensor that they share proves it.
    """
    sizes, done = _SharedDimensions(warn), list(members)
    for place in order:
        member, model = members[place], members[place].model
        taken = {v.name: names["input", End(place, v.name)] for v in model.feedable}
        given = {name: names["output", End(place, name)] for name in model.output_names}
        done[place] = sizes.add(member, taken, given)
    return [m._replace(model=_with_sizes(m.model, sizes.settled())) for m in done]


class _SharedDimensions:
    def __init__(self, warn: Callable[[str], None]) -> None:
        self._warn = warn
        #: Who gives or first takes each tensor, and as what.
        self._offers: dict[str, tuple[NamedModel, str, pb.ValueInfoProto]] = {}
        #: The names in use, and those among them that the result's inputs have.
        self._used, self._of_inputs = set[str](), set[str]()
        #: What a dimension of the result's inputs has turned out to equal.
        self._equal: dict[str, Size] = {}

    def _resolved(self, size: Size) -> Size:
        while isinstance(size, str) and size in self._equal:
            size = self._equal[size]
        return size

    def settled(self) -> dict[str, Size]:
        return {name: self._resolved(name) for name in self._equal}

    def add(
        self, member: NamedModel, taken: Mapping[str, str], given: Mapping[str, str]
    ) -> NamedModel:
        own: dict[str, Size] = {}
        for value in member.model.feedable:
            if taken[value.name] in self._offers:
                self._meet(member, value, self._offers[taken[value.name]], own)
        written = dict.fromkeys(dim.dim_param for dim in _named_dims(member.model.proto))
        for name in written:
            if name not in own and name in self._used:
                own[name] = walk.fresh(f"{name}_{member.name}", {*self._used, *written})
        self._used.update(str(own.get(name, name)) for name in written)
        member = member._replace(model=_with_sizes(member.model, own))
        for value in member.model.feedable:
            if taken[value.name] not in self._offers:
                self._offers[taken[value.name]] = member, "takes", value
                dims = facts_of(value.type).dims or ()
                self._of_inputs.update(dim for dim in dims if isinstance(dim, str))
        for value in _outputs(member.model):
            self._offers[given[value.name]] = member, "returns", value
        return member

    def _meet(
        self,
        member: NamedModel,
        value: pb.ValueInfoProto,
        offer: tuple[NamedModel, str, pb.ValueInfoProto],
        own: dict[str, Size],
    ) -> None:
        """Check an input against what it is given, and note in `own` what its dimensions equal."""
        other, verb, offered = offer
        ends = (
            f"{other.label} {verb} '{offered.name}' as {show_type(offered.type)}, "
            f"and {member.label} takes '{value.name}' as {show_type(value.type)}"
        )
        if clash(offered, value):
            raise InputError(ends + _cure(member, value, offered, verb))
        pairs = zip(
            facts_of(offered.type).dims or (), facts_of(value.type).dims or (), strict=False
        )
        for theirs, ours in pairs:
            is_known = isinstance(theirs, int) or theirs in self._of_inputs
            if not isinstance(theirs, Size) or not is_known:
                if isinstance(ours, int):
                    self._warn(
                        f"{ends}, so the result is right only for inputs that give that size"
                    )
            elif isinstance(ours, str) and ours not in own:
                own[ours] = theirs
            elif isinstance(ours, Size):
                self._equate(theirs, own[ours] if isinstance(ours, str) else ours, ends)

    def _equate(self, one: Size, other: Size, ends: str) -> None:
        one, other = self._resolved(one), self._resolved(other)
        if one == other:
            return
        if isinstance(one, int):
            one, other = other, one
        if isinstance(one, int):
            raise InputError(f"{ends}; an axis would have to be both {one} and {other}")
        self._equal[one] = other
        self._warn(f"{ends}, so the result has {one}={other}")


def _cure(
    member: NamedModel, value: pb.ValueInfoProto, offered: pb.ValueInfoProto, verb: str
) -> str:
    ours, theirs = facts_of(value.type), facts_of(offered.type)
    if verb == "takes":
        flags = ["--rename", f"{value.name}={value.name}_{member.name}"]
        why = "inputs of one name are shared; feed it with --connect, or keep it apart"
    elif ours.element and theirs.element and ours.element != theirs.element:
        flags, why = ["--retype", f"{value.name}={type_name(theirs.element)}"], "change its type"
    else:
        return ""
    return f"\n{why}: {shlex.join(['graphcut', 'edit', member.label, *flags])}"


def _outputs(model: Model) -> Iterator[pb.ValueInfoProto]:
    """Yield the outputs with the sizes that inference proves in place of those declared."""
    facts = symbolic_facts(model)
    for value in model.graph.output:
        declared, proved = facts_of(value.type), facts[value.name]
        if proved.element and proved.dims is not None:
            stated = declared.dims if len(declared.dims or ()) == len(proved.dims) else None
            pairs = zip(proved.dims, stated or proved.dims, strict=True)
            dims = tuple(dim if isinstance(dim, Size) else other for dim, other in pairs)
            yield pb.ValueInfoProto(name=value.name, type=proved._replace(dims=dims).type_proto())
        else:
            yield value


def _named_dims(proto: pb.ModelProto) -> Iterator[pb.TensorShapeProto.Dimension]:
    for graph in (proto.graph, *walk.nested_bodies(proto.graph.node)):
        for value in (*graph.input, *graph.output, *graph.value_info):
            dims = innermost(value.type).tensor_type.shape.dim
            yield from (dim for dim in dims if dim.dim_param not in ("", "?"))


def _with_sizes(model: Model, sizes: Mapping[str, Size]) -> Model:
    if all(name == size for name, size in sizes.items()):
        return model
    proto = walk.copied(model.proto)
    for dim in _named_dims(proto):
        if isinstance(size := sizes.get(dim.dim_param, dim.dim_param), int):
            dim.dim_value = size
        else:
            dim.dim_param = size
    return Model(proto, model.pins)
