"""Finding the *joints* of two models: the tensors that should hold the same values in both.

Structure and weights propose them, and so do names that can be trusted. Where the graphs differ,
values add more and refute some. Past a fault no values agree, so the candidate is given the
reference's value at the first tensor that differs, and run again.
"""

from __future__ import annotations

import shlex
from collections.abc import Callable, Collection, Mapping, Sequence

from graphcut.analysis.match.ends import by_name, by_place, check_names, match_from
from graphcut.analysis.match.graph import FlatGraph
from graphcut.analysis.match.tensors import is_complete, names_hold, tensor_pairs
from graphcut.check.candidate import needed_for
from graphcut.check.sketch import Sketch, Sketcher, equal_pairs
from graphcut.errors import InputError, some
from graphcut.ir.model import Model
from graphcut.ir.rewriter import Rewriter
from graphcut.ort.providers import Provider
from graphcut.ort.sessions import Runtime, Values
from graphcut.ort.worker import RunError
from graphcut.plan.dag import reach

#: The samples that are sketched. Sizes that are equal in one, by chance, differ in another.
_SAMPLES = 3
#: The faults in a row past which values are followed. Beyond them, shapes alone confirm a joint.
_FAULTS = 4


def with_names_of(
    reference: Model, candidate: Model, names: Mapping[str, str], warn: Callable[[str], None]
) -> Model:
    """Give the candidate's inputs and outputs, and its tensors in `names`, the reference's names."""
    check_names(names, reference, candidate, ("reference", "candidate"))
    pairs = dict(names)
    for ours, theirs in (
        (reference.inputs, candidate.inputs),
        (reference.graph.output, candidate.graph.output),
    ):
        guessed = by_place(ours, theirs, by_name(ours, theirs, names))
        # A part of the reference has inner tensors for its outputs, and a longer model the reverse.
        if guessed := {
            name: twin
            for name, twin in guessed.items()
            if not (
                _has_alike(candidate, name, reference) or _has_alike(reference, twin, candidate)
            )
            and name not in pairs
            and twin not in pairs.values()
        }:
            listed = some((f"'{name}' with '{twin}'" for name, twin in guessed.items()), 3)
            warn(f"paired {listed} by position; --map pairs others")
        pairs |= guessed
    candidate = _renamed(candidate, pairs)
    fed = [value.name for value in reference.feedable]
    if new := [value.name for value in candidate.inputs if value.name not in fed]:
        lone = [name for name in fed if name not in candidate.index.ids] or fed
        hint = (
            f"\npair it with one, as in --map {shlex.quote(f'{lone[0]}={new[0]}')}" if lone else ""
        )
        raise InputError(f"the candidate's input '{new[0]}' is not one of the reference's{hint}")
    return candidate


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
    runtime: Runtime,
    models: tuple[Model, Model],
    providers: tuple[Provider, Provider],
    feeds: Sequence[Values],
    stated: Collection[str],
) -> Model:
    """Return the candidate, in which only joints have a name that the reference computes too.

    Its nodes keep their places. Inputs, outputs and `stated` have the reference's names already.
    """
    reference, candidate = models
    ours, theirs = FlatGraph(reference), FlatGraph(candidate)
    ends = by_name(reference.feedable, candidate.feedable, {}) | {name: name for name in stated}
    outputs = by_name(reference.graph.output, candidate.graph.output, {})
    matching = match_from(ours, theirs, ends, outputs)
    written = set(_written(reference))
    named = {name: name for name in _written(candidate) if name in written}
    if not names_hold(matching):
        named = {}
    elif not is_complete(matching) and named.keys() - outputs.keys():
        matching = match_from(ours, theirs, ends | named, outputs)
    known = ends | outputs | named
    pairs = tensor_pairs(matching, known)
    unpaired = written - pairs.keys(), set(_written(candidate)) - set(pairs.values())
    if not is_complete(matching) and (all(unpaired) or pairs != known):

        def propose(found: Mapping[str, str]) -> dict[str, str]:
            again = match_from(ours, theirs, ends | named | dict(found), outputs)
            return tensor_pairs(again, known | dict(found))

        pairs = _ByValues(runtime, models, providers, feeds[:_SAMPLES], known).confirm(propose)
    fed = {value.name for value in candidate.inputs}
    return _renamed(candidate, pairs, avoid=reference.index.ids.keys() - fed)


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
        runtime.pair(models[:1], models[1:])
        self._ours = Sketcher(runtime, models[0], providers[0], feeds).run()
        self._sketcher = Sketcher(runtime, models[1], providers[1], feeds)

    def confirm(self, propose: Callable[[Mapping[str, str]], dict[str, str]]) -> dict[str, str]:
        """Return the joints. `propose` extends some pairs by structure."""
        faults: dict[str, str] = {}
        given: list[Values] = []
        for _ in range(_FAULTS + 1):
            theirs = self._sketcher.run(given)
            pairs = propose(faults | self._equal(theirs, faults))
            pairs, differing = self._sift(pairs, theirs, faults)
            first = self._first(differing)
            if not first or not (given := self._values(faults | first)):
                break
            faults |= first
        return pairs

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
        index = self._candidate.index
        agreeing = {
            twin
            for name, twin in pairs.items()
            if name in self._ours and twin in theirs and self._ours[name].agrees(theirs[twin])
        }
        # Nothing passes a fault, as its readers were given the reference's value.
        cut = {index.ids[twin] for twin in faults.values()}
        sources = [
            [index.dag.producer[v] for v in values if index.dag.producer[v] >= 0 and v not in cut]
            for values in index.dag.reads
        ]
        telling = (twin for twin in agreeing if theirs[twin].is_telling)
        harmless = reach(map(self._producer, telling), sources)
        kept, differing = {}, {}
        for name, twin in pairs.items():
            one, other = self._ours.get(name), theirs.get(twin)
            if twin in agreeing or name in faults or not one:
                kept[name] = twin
            elif self._producer(twin) in harmless or (other and not _may_be_twins(one, other)):
                if name in self._known:
                    kept[name] = twin
            else:
                kept[name] = differing[name] = twin
        return kept, differing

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
