"""Which output of one model feeds which input of another, and the order that follows."""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence
from typing import NamedTuple

from graphcut.errors import InputError, nearest, some
from graphcut.ir.model import Model


class NamedModel(NamedTuple):
    """One of the models to join."""

    #: A name that no other has, from its file's.
    name: str
    #: What messages call it: the path as it was given.
    label: str
    model: Model


class End(NamedTuple):
    """An input or an output of the member at `place`."""

    place: int
    name: str


#: The output that feeds each connected input.
Links = dict[End, End]


def find_links(members: Sequence[NamedModel], connect: Iterable[tuple[str, str]]) -> Links:
    """Connect what `connect` names, and then outputs to inputs of the same name.

    An input takes the nearest earlier model's output. It takes a later model's only where no
    earlier one offers any, and the models can still run in some order.
    """
    outputs = _ends([member.model.output_names for member in members])
    inputs = _ends([[value.name for value in member.model.feedable] for member in members])
    links: Links = {}
    for output, taker in connect:
        sources = _named(output, "output", outputs, members)
        takers = _named(taker, "input", inputs, members)
        found = _nearest(sources, takers, forward=True) or _nearest(sources, takers, forward=False)
        if not found:
            raise InputError(f"--connect {output}={taker} would feed a model from itself")
        for end, source in found.items():
            if links.setdefault(end, source) != source:
                label = members[end.place].label
                raise InputError(f"--connect feeds the input '{end.name}' of {label} twice")
        if len(running_order(len(members), links)) < len(members):
            raise InputError(f"--connect {output}={taker} makes the models wait for each other")
    for forward in (True, False):
        for name, takers in inputs.items():
            # A model that takes a name and returns it too updates a state, and starts no value.
            sources = [end for end in outputs.get(name, ()) if forward or end not in takers]
            for end, source in _nearest(sources, takers, forward).items():
                tried = {end: source} | links
                if len(running_order(len(members), tried)) == len(members):
                    links.setdefault(end, source)
    return links


def _ends(names: Sequence[Sequence[str]]) -> dict[str, list[End]]:
    found: dict[str, list[End]] = {}
    for place, own in enumerate(names):
        for name in dict.fromkeys(own):
            found.setdefault(name, []).append(End(place, name))
    return found


def _named(
    text: str, kind: str, ends: Mapping[str, list[End]], members: Sequence[NamedModel]
) -> list[End]:
    """Return the ends that `NAME` or `MODEL:NAME` stands for."""
    if text in ends:
        return ends[text]
    for place, member in enumerate(members):
        for prefix in (f"{member.name}:", f"{member.label}:"):
            if (end := End(place, text.removeprefix(prefix))) in ends.get(end.name, ()):
                return [end]
    hint = nearest(text, ends) or f"\nthe {kind}s are {some(ends)}"
    raise InputError(f"--connect takes OUTPUT=INPUT, and no model has the {kind} '{text}'{hint}")


def _nearest(sources: Sequence[End], takers: Sequence[End], forward: bool) -> Links:
    found: Links = {}
    for end in takers:
        if forward and (earlier := [source for source in sources if source.place < end.place]):
            found[end] = max(earlier)
        elif not forward and (later := [source for source in sources if source.place > end.place]):
            found[end] = min(later)
    return found


def running_order(members: int, links: Links) -> list[int]:
    """Return the given order as far as the links allow it. Those on a cycle are left out."""
    order: list[int] = []
    for _ in range(members):
        waiting = {end.place for end, source in links.items() if source.place not in order}
        order += [place for place in range(members) if place not in {*order, *waiting}][:1]
    return order
