"""Finding the *joints* of two models: the tensors that should hold the same values in both.

Structure and weights propose them, and so do names that can be trusted. Where the graphs differ,
values add more and refute some. Past a fault no values agree, so the candidate is given the
reference's value at the first tensor that differs, and run again.
"""

from __future__ import annotations

import math
import shlex
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from functools import partial

from graphcut.analysis.match.ends import by_name, by_place, check_names, match_from
from graphcut.analysis.match.graph import FlatGraph
from graphcut.analysis.match.tensors import MayPair, is_complete, names_hold, tensor_pairs
from graphcut.analysis.match.weights import likeness, size_of
from graphcut.check.candidate import needed_for
from graphcut.check.comparison import Comparison
from graphcut.check.precision import is_castable
from graphcut.check.sketch import Sketch, Sketcher, equal_pairs
from graphcut.errors import InputError, some
from graphcut.ir.model import Model
from graphcut.ir.ops import op_of
from graphcut.ir.proto import pb
from graphcut.ir.rewriter import Rewriter
from graphcut.ir.values import facts_of
from graphcut.ort.providers import Provider
from graphcut.ort.sessions import Runtime, Values
from graphcut.ort.worker import RunError
from graphcut.plan.dag import reach

#: The samples that are sketched. Sizes that are equal in one, by chance, differ in another.
_SAMPLES = 3
#: The faults in a row past which values are followed. Beyond them, shapes alone confirm a joint.
_FAULTS = 4
#: A fault fades downstream, but a difference that shrinks this many times has been undone.
_HEALS = 1000


def with_names_of(
    reference: Model, candidate: Model, names: Mapping[str, str], warn: Callable[[str], None]
) -> Model:
    """Give the candidate's inputs and outputs, and its tensors in `names`, the reference's names."""
    check_names(names, reference, candidate, ("reference", "candidate"))
    guessed = {
        name: twin
        for ours, theirs in (
            (reference.inputs, candidate.inputs),
            (reference.graph.output, candidate.graph.output),
        )
        for name, twin in by_place(ours, theirs, by_name(ours, theirs, names)).items()
        if name not in names and twin not in names.values()
        # A part of the reference has inner tensors for its outputs, and a longer model the reverse.
        if not (_has_alike(candidate, name, reference) or _has_alike(reference, twin, candidate))
    }
    if guessed:
        listed = some((f"'{name}' with '{twin}'" for name, twin in guessed.items()), 3)
        warn(f"paired {listed} by position; --map pairs others")
    candidate = _renamed(candidate, {**names, **guessed})
    fed = {value.name for value in reference.feedable}
    if new := [value for value in candidate.inputs if value.name not in fed]:
        raise InputError(_unknown_input(reference, candidate, new[0]))
    return candidate


def _unknown_input(reference: Model, candidate: Model, new: pb.ValueInfoProto) -> str:
    theirs = facts_of(new.type)
    advice = "both must take the same inputs, or graphcut edit must have made one from the other"
    for value in reversed(reference.inputs):
        ours = facts_of(value.type)
        fits = ours.element == theirs.element or is_castable(ours.element, theirs.element)
        is_free = value.name not in {other.name for other in candidate.inputs}
        if is_free and fits and len(ours.dims or ()) == len(theirs.dims or ()):
            advice = f"pair it with one, as in --map {shlex.quote(f'{value.name}={new.name}')}"
    return f"the candidate's input '{new.name}' is not one of the reference's\n{advice}"


def _has_alike(model: Model, name: str, other: Model) -> bool:
    """Whether `model` has a tensor of this name too, and the same kind of node writes it."""

    def op(owner: Model) -> str:
        node = owner.index.dag.producer[owner.index.ids[name]]
        return "" if node < 0 else owner.index.nodes[node].op_type

    return name in model.index.ids and op(model) == op(other)


def _renamed(candidate: Model, pairs: Mapping[str, str], avoid: Collection[str] = ()) -> Model:
    """Name each twin in `pairs` as the reference does. No other tensor keeps a name in `avoid`."""
    edit, new_names = Rewriter(candidate), {twin: name for name, twin in pairs.items()}
    for name in candidate.index.ids:
        if name not in new_names and (name in pairs or name in avoid):
            while (new_name := edit.fresh(name)) in pairs or new_name in avoid:
                pass
            new_names[name] = new_name
    if new_names := {old: new for old, new in new_names.items() if old != new}:
        edit.rename(new_names)
    return edit.finish()


def _written(model: Model) -> list[str]:
    return [name for node in model.index.nodes for name in node.output if name]


def aligned(
    context: Comparison,
    candidate: Model,
    providers: tuple[Provider, Provider],
    feeds: Sequence[Values],
    stated: Collection[str],
) -> Model:
    """Return the candidate, in which only joints have a name that the reference computes too.

    Its nodes keep their places. Inputs, outputs and `stated` have the reference's names already.
    """
    reference = context.reference
    ours, theirs = FlatGraph(reference), FlatGraph(candidate)
    ends = by_name(reference.feedable, candidate.feedable, {}) | {name: name for name in stated}
    outputs = by_name(reference.graph.output, candidate.graph.output, {})
    matching = match_from(ours, theirs, ends, outputs)
    written = set(_written(reference))
    named = {name: name for name in _written(candidate) if name in written}
    named = named if names_hold(matching) else {}
    fixed = ends | outputs

    def propose(found: Mapping[str, str], may_pair: MayPair) -> dict[str, str]:
        """Extend `found` by names, and then by structure."""
        taken = set(found.values())
        seeds = {n: n for n in named if n not in found and n not in taken} | dict(found)
        return tensor_pairs(
            match_from(ours, theirs, ends | seeds, outputs), fixed | seeds, may_pair
        )

    if is_complete(matching):
        pairs = tensor_pairs(matching, fixed | named)
    else:
        values = _ByValues(
            context.runtime, (reference, candidate), providers, feeds[:_SAMPLES], fixed
        )
        pairs = values.confirm(propose)
        if idle := [theirs.nodes[n].name for n in _with_other_weights(ours, theirs, values.undone)]:
            context.warn(f"other weights, whose effect later nodes undo, are in {some(idle, 3)}")
    fed = {value.name for value in candidate.inputs}
    return _renamed(candidate, pairs, avoid=reference.index.ids.keys() - fed)


def _with_other_weights(
    ours: FlatGraph, theirs: FlatGraph, pairs: Mapping[str, str]
) -> Iterator[int]:
    """Yield the candidate's nodes that write a twin in `pairs` with another weight of the same size."""
    for name, twin in pairs.items():
        node = theirs.producer[theirs.ids[twin]]
        one, other = (
            ours.main_weights.get(ours.producer[ours.ids[name]]),
            theirs.main_weights.get(node),
        )
        if one and other and size_of(one) == size_of(other) and likeness(one) != likeness(other):
            yield node


class _ByValues:
    def __init__(
        self,
        runtime: Runtime,
        models: tuple[Model, Model],
        providers: tuple[Provider, Provider],
        feeds: Sequence[Values],
        known: Mapping[str, str],
    ) -> None:
        self._runtime, self._provider, self._feeds = runtime, providers[0], feeds
        self._reference, self._candidate = models
        #: The pairs that stay, whatever their values.
        self._known = known
        #: The pairs that differ, though later tensors agree.
        self.undone: dict[str, str] = {}
        runtime.pair(models[:1], models[1:])
        self._ours = Sketcher(runtime, models[0], providers[0], feeds).run()
        self._sketcher = Sketcher(runtime, models[1], providers[1], feeds)

    def confirm(
        self, propose: Callable[[Mapping[str, str], MayPair], dict[str, str]]
    ) -> dict[str, str]:
        """Return the joints. `propose` extends some pairs by structure."""
        faults: dict[str, str] = {}
        given: list[Values] = []
        for _ in range(_FAULTS + 1):
            theirs = self._sketcher.run(given)
            pairs = propose(faults | self._equal(theirs, faults), partial(self._may_pair, theirs))
            pairs, differing = self._sift(pairs, theirs, faults)
            first = self._first(differing)
            if not first or not (given := self._values(faults | first)):
                break
            faults |= first
        return pairs

    def _may_pair(self, theirs: Mapping[str, Sketch], name: str, twin: str) -> bool:
        one, other = self._ours.get(name), theirs.get(twin)
        return not one or not other or one.shapes == other.shapes

    def _equal(self, theirs: Mapping[str, Sketch], faults: Mapping[str, str]) -> dict[str, str]:
        fixed = {**self._known, **faults}
        taken, constant = set(fixed.values()), self._candidate.constant_nodes()
        index = self._candidate.index
        return {
            name: twin
            for name, twin in equal_pairs(self._ours, theirs).items()
            if name not in fixed
            and twin not in taken
            and not constant[index.dag.producer[index.ids[twin]]]
        }

    def _sift(
        self, pairs: Mapping[str, str], theirs: Mapping[str, Sketch], faults: Mapping[str, str]
    ) -> tuple[dict[str, str], dict[str, str]]:
        """Return the pairs that values do not refute, and those among them that differ.

        A difference that a later tensor does not show is another way to the same result.
        """
        sketches = {name: (self._ours.get(name), theirs.get(twin)) for name, twin in pairs.items()}
        later = self._least_errors(
            {
                pairs[name]: one.error(other)
                for name, (one, other) in sketches.items()
                if one and other and other.is_telling and one.agrees(other)
            },
            set(faults.values()),
        )
        kept, differing, self.undone = {}, {}, {}
        for name, twin in pairs.items():
            one, other = sketches[name]
            if not one or name in faults or (other and one.agrees(other)):
                kept[name] = twin
                continue
            if other and one.error(other) > _HEALS * later[twin]:
                self.undone[name] = twin
            elif not other or name == twin or _may_be_twins(one, other):
                differing[name] = twin
            if name in differing or name in self._known:
                kept[name] = twin
        return kept, differing

    def _least_errors(
        self, errors: Mapping[str, float], given: Collection[str]
    ) -> dict[str, float]:
        """Return the least of `errors` at or after each tensor. Nothing passes one that is `given`."""
        index = self._candidate.index
        least = [errors.get(name, math.inf) for name in index.names]
        for node in reversed(index.order):
            after = min((least[value] for value in index.dag.writes[node]), default=math.inf)
            for value in () if op_of(index.nodes[node]).reads_shape else index.dag.reads[node]:
                if index.names[value] not in given:
                    least[value] = min(least[value], after)
        return dict(zip(index.names, least, strict=True))

    def _producer(self, twin: str) -> int:
        index = self._candidate.index
        return index.dag.producer[index.ids[twin]]

    def _first(self, differing: Mapping[str, str]) -> dict[str, str]:
        """Return the differing pairs that follow from no other, and that something follows from."""
        dag = self._candidate.index.dag
        nodes = {name: self._producer(twin) for name, twin in differing.items()}
        later = reach(
            (after for n in nodes.values() if n >= 0 for after in dag.succs[n]), dag.succs
        )
        return {
            name: differing[name]
            for name, node in nodes.items()
            if node >= 0 and node not in later and dag.succs[node]
        }

    def _values(self, pairs: Mapping[str, str]) -> list[Values]:
        """Return the reference's values in each sample, under the candidate's names."""
        model = needed_for(self._reference, list(pairs))
        try:
            with self._runtime.open(model, provider=self._provider) as session:
                runs = [session.run(values, list(pairs)) for values in self._feeds]
        except RunError:
            return []
        return [{twin: run[name] for name, twin in pairs.items()} for run in runs]


def _may_be_twins(one: Sketch, other: Sketch) -> bool:
    """Shapes and masks that differ may just be laid out otherwise, so only their readers can tell."""
    return one.shapes == other.shapes and (one.is_telling or other.is_telling)
