"""`graphcut bisect --repair`."""

from __future__ import annotations

from collections.abc import Sequence
from pathlib import Path

from graphcut.check import signature
from graphcut.check.bisect_result import Repair
from graphcut.check.comparison import Comparison
from graphcut.check.conversion.layers import Layer
from graphcut.check.conversion.match import NODE_SUFFIX
from graphcut.check.conversion.ranking import Ranking, verdict_on
from graphcut.check.conversion.repair import Repairer
from graphcut.check.precision import conversion, is_quantised
from graphcut.check.results import Validation
from graphcut.errors import InputError, some
from graphcut.ir import walk
from graphcut.ir.model import Model
from graphcut.storage.read import read_model
from graphcut.storage.staging import staged_model
from graphcut.units import count

#: With all inexact layers restored, a model that saves only this share is the reference again.
_NO_SAVING = 0.01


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


def write_repair(context: Comparison, ranking: Ranking, target: Path) -> Repair:
    """Search, check what was found, and search on with any sample that it fails."""
    trials, layers, before = ranking.trials, ranking.harms.layers, ranking.trials.runs
    pairing = ranking.pairing
    branching = [pairing.label(la) for la in layers if walk.is_op(pairing.node(la), "If")]
    if branching and not ranking.verdict.ok:
        context.warn(
            f"a repair takes an If whole: {some(branching, 3)}\n"
            "to repair inside a branch, pick it in both models with graphcut specialize --value"
        )
    repairer = Repairer(
        trials, ranking.pairing, ranking.harms, context.tolerance, ranking.providers[0]
    )
    restored: list[int] | None = [] if ranking.verdict.ok else repairer.choose(ranking.verdict)
    while restored is not None:
        model = repairer.model(restored) if restored else ranking.candidate
        if (
            ranking.kind
            and 0 < len(restored) == len(layers)
            and _is_whole(context.reference, model)
            and ranking.candidate.weight_bytes() < context.reference.weight_bytes()
        ):
            break
        with staged_model(model, target, "keep") as staged:
            verdict = verdict_on(context, read_model(staged.path), ranking.providers[1])
            if verdict.ok:
                chosen = [layers[number] for number in restored]
                for warning in (*staged.warnings, *verdict.warnings):
                    context.warn(warning)
                staged.commit(target)
                return Repair(
                    output=target,
                    layers=[ranking.pairing.label(layer) for layer in chosen],
                    nodes=_node_names(context, ranking, chosen),
                    added_bytes=model.weight_bytes() - ranking.candidate.weight_bytes(),
                    weight_bytes=model.weight_bytes(),
                    runs=trials.runs - before,
                    unseen_samples=max(verdict.samples - len(trials.feeds), 0),
                    validation=verdict,
                )
        restored = repairer.learn(restored, verdict)
    return Repair(None, [], [], None, None, trials.runs - before, 0, Validation("mismatch"))


def _is_whole(reference: Model, repaired: Model) -> bool:
    """Whether nothing that matters is left of a conversion."""
    saved = reference.weight_bytes() - repaired.weight_bytes()
    return not conversion(reference, [repaired]) or saved <= _NO_SAVING * reference.weight_bytes()


def _node_names(context: Comparison, ranking: Ranking, layers: Sequence[Layer]) -> list[str]:
    """Return the layers' nodes as onnxruntime's converters know them."""
    ours, theirs = (
        s.model.index.nodes for s in (ranking.pairing.reference, ranking.pairing.candidate)
    )
    names = [walk.text(ours[node].name) for layer in layers for node in layer.nodes]
    if unnamed := names.count(""):
        context.warn(
            f"the list of nodes lacks {count(unnamed, 'node')} without a name: onnxruntime's "
            "converters can leave out only named nodes"
        )
    # The dynamic quantiser turns a Gemm into a MatMul of another name, and only then looks.
    quantised = (
        theirs[n] for layer in layers for n in layer.their_nodes if is_quantised(theirs[n])
    )
    renamed = (walk.text(node.name) for node in quantised)
    names += [NODE_SUFFIX.sub("", name) for name in renamed if NODE_SUFFIX.search(name)]
    return [name for name in dict.fromkeys(names) if name]
