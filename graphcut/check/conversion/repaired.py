"""`graphcut bisect --repair`."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from graphcut.check import signature
from graphcut.check.comparison import Comparison
from graphcut.check.conversion.confidence import Confidence
from graphcut.check.conversion.layers import Layer
from graphcut.check.conversion.match import NODE_SUFFIX
from graphcut.check.conversion.ranking import Ranking
from graphcut.check.conversion.repair import Repairer, little_saved, search_feeds
from graphcut.check.conversion.report import Repair
from graphcut.check.conversion.splice import Recipe, splice
from graphcut.check.precision import conversion, default_cosine, is_quantised
from graphcut.check.results import Validation
from graphcut.check.tolerance import Tolerance
from graphcut.errors import InputError, some
from graphcut.ir import walk
from graphcut.ir.model import Model
from graphcut.storage.read import read_model
from graphcut.storage.staging import staged_model
from graphcut.units import count

#: A repair that restores all layers and saves less than this share of the weights is refused.
_NO_SAVING = 0.01


class RepairInterrupted(KeyboardInterrupt):
    """Ctrl-C came during a repair. `result` has the ranking."""

    def __init__(self, result: object) -> None:
        super().__init__()
        self.result = result


def check_repair(reference: Model, candidate: Model | None) -> None:
    """Refuse, before any work, a repair that could not be made."""
    if candidate is None:
        raise InputError("--repair needs two models: the reference, and the candidate to repair")
    ours, theirs = ([value.name for value in m.inputs] for m in (reference, candidate))
    problems = [
        *signature.name_differences("input", sorted(ours), sorted(theirs)),
        *signature.name_differences("output", reference.output_names, candidate.output_names),
    ]
    if problems:
        raise InputError(f"--repair needs the same inputs and outputs, but {problems[0]}")


def with_repair_tolerance(context: Comparison, candidate: Model) -> Comparison:
    """No conversion meets the default tolerance, so its repair gets that of `convert`."""
    if context.tolerance != Tolerance() or not (kind := conversion(context.reference, [candidate])):
        return context
    cosine = default_cosine(kind)
    context.warn(f"no tolerance was given, so the repair aims at --min-cosine {cosine}")
    return replace(context, tolerance=Tolerance(min_cosine=cosine))


def write_repair(context: Comparison, ranking: Ranking, target: Path) -> Repair:
    """Search for a repair and write it. Ctrl-C gives a result too, so that the ranking is kept."""
    try:
        return _Repairing(context, ranking).write(target)
    except KeyboardInterrupt:
        return Repair(None, [], [], None, None, 0, 0, Validation("skipped"), interrupted=True)


class _Repairing:
    def __init__(self, context: Comparison, ranking: Ranking) -> None:
        self._context, self._ranking, self._layers = context, ranking, ranking.harms.layers
        self._runs, self._searched = 0, 0

    def _model(self, restored: Sequence[int]) -> Model:
        pairing = self._ranking.pairing
        gone = {name for number in restored for name in self._layers[number].makes}
        return splice(pairing, Recipe(pairing.joints.keys() - gone, "repair"))

    def _search(self) -> list[int] | None:
        ranking, layers = self._ranking, self._layers
        pairing, before = ranking.pairing, ranking.trials.runs
        if branching := [pairing.label(la) for la in layers if walk.is_op(pairing.node(la), "If")]:
            self._context.warn(
                f"a repair takes an If whole: {some(branching, 3)}\n"
                "to repair inside a branch, pick it in both models with graphcut specialize --value"
            )
        feeds = search_feeds(ranking.held, ranking.candidate, ranking.verdict)
        repairer = Repairer(
            ranking.held, feeds, self._model, list(map(pairing.added_bytes, layers))
        )
        restored = repairer.repair(ranking.verdict, lambda: ranking.harms.search)
        self._runs = ranking.trials.runs - before + repairer.trials.runs
        self._searched = len(repairer.trials.feeds)
        return restored

    def write(self, target: Path) -> Repair:
        context, ranking, held = self._context, self._ranking, self._ranking.held
        restored = [] if ranking.verdict.ok else self._search()
        nothing = Repair(None, [], [], None, None, self._runs, 0, Validation("mismatch"))
        if restored is None:
            return nothing
        model = self._model(restored) if restored else ranking.candidate
        original, size, least = (
            m.weight_bytes() for m in (context.reference, model, ranking.candidate)
        )
        is_all = ranking.kind and 0 < len(restored) == len(self._layers)
        if is_all and least < original and _is_whole(context.reference, model):
            return nothing
        with staged_model(model, target, "keep") as staged:
            if not (verdict := held.verdict(read_model(staged.path))).ok:
                return replace(nothing, validation=verdict)
            for warning in (
                *staged.warnings,
                *verdict.warnings,
                little_saved(original, size, least),
            ):
                if warning:
                    context.warn(warning)
            staged.commit(target)
        given, chosen = len(context.samples.given), [self._layers[number] for number in restored]
        confidence = Confidence.of(verdict, given, 1) if given and not restored else held.confidence
        return Repair(
            output=target,
            layers=[ranking.pairing.label(layer) for layer in chosen],
            nodes=_node_names(context, ranking, chosen),
            added_bytes=size - least,
            weight_bytes=size,
            runs=self._runs,
            unseen_samples=confidence.unseen_samples
            if confidence
            else max(verdict.samples - self._searched, 0),
            validation=verdict,
            confidence=confidence,
        )


def _is_whole(reference: Model, repaired: Model) -> bool:
    """Whether a repair has undone the conversion, or nearly all of its saving."""
    saved = reference.weight_bytes() - repaired.weight_bytes()
    return not conversion(reference, [repaired]) or saved <= _NO_SAVING * reference.weight_bytes()


def _node_names(context: Comparison, ranking: Ranking, layers: Sequence[Layer]) -> list[str]:
    """Return the layers' nodes as onnxruntime's converters know them."""
    ours, theirs = (
        s.model.index.nodes for s in (ranking.pairing.reference, ranking.pairing.candidate)
    )
    names = [ours[node].name for layer in layers for node in layer.nodes]
    if unnamed := names.count(""):
        context.warn(
            f"the list of nodes lacks {count(unnamed, 'node')} without a name: onnxruntime's "
            "converters can leave out only named nodes"
        )
    # The dynamic quantiser renames a Gemm before it reads nodes_to_exclude, so list that name too.
    quantised = (
        theirs[n] for layer in layers for n in layer.their_nodes if is_quantised(theirs[n])
    )
    renamed = (node.name for node in quantised)
    names += [NODE_SUFFIX.sub("", name) for name in renamed if NODE_SUFFIX.search(name)]
    return [name for name in dict.fromkeys(names) if name]
