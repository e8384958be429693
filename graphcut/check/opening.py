"""Before `bisect` compares, it opens the branches that run."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import replace

import numpy as np

from graphcut.analysis.reachable import branch_name
from graphcut.check.candidate import needed_for
from graphcut.check.comparison import Comparison
from graphcut.errors import some
from graphcut.inputs.samples import Samples
from graphcut.ir import walk
from graphcut.ir.inline import inlined
from graphcut.ir.model import Model
from graphcut.ort.sessions import Runtime, Values
from graphcut.ort.worker import RunError


def open_branches(context: Comparison, candidate: Model, provider: str) -> tuple[Comparison, Model]:
    """Replace each If by the branch that it takes, in the reference and in `candidate`.

    The branches are those of a sample on which the outputs differ, if there is one. The context
    returned has only the samples that take them, as the models are now right for no others.
    """
    model, runtime, samples = context.reference, context.runtime, context.samples
    if not _ifs(model) and not _ifs(candidate):
        return context, candidate
    feeds, failing = context.feeds(), context.verdict(candidate, provider).failing_sample
    lead = failing.feeds if failing else feeds[0]
    skipped: list[str] = []
    while _ifs(model) or _ifs(candidate):
        try:
            ours = _conditions(runtime, model, [lead, *feeds], {})
            # A condition that differs is a fault of its own node, and not of a branch's.
            theirs = _conditions(runtime, candidate, [lead, *feeds], ours)
        except RunError:  # the comparison will name the node that fails
            break
        seen = (*ours.values(), *theirs.values())
        feeds = [v for at, v in enumerate(feeds, 1) if all(c[at] == c[0] for c in seen)]
        model, candidate = _taking(model, ours, skipped), _taking(candidate, theirs, skipped)
    if skipped:
        context.warn(
            f"compared inside the branches that {'a failing' if failing else 'the first'} sample "
            f"takes, and not inside {some(dict.fromkeys(skipped), 3)}; --feeds chooses others"
        )
        feeds = [lead, *feeds] if failing and not samples.given else feeds
        context = replace(context, samples=Samples.of(model, feeds, {}, samples.seed))
    return context, candidate


def _ifs(model: Model) -> dict[int, str]:
    """Return the condition of each If in the main graph."""
    index = model.index
    nodes = ((number, index.nodes[number]) for number, two in index.bodies.items() if len(two) == 2)
    return {
        number: node.input[0] for number, node in nodes if walk.is_op(node, "If") and node.input
    }


def _conditions(
    runtime: Runtime, model: Model, feeds: Sequence[Values], known: Mapping[str, list[bool]]
) -> dict[str, list[bool]]:
    """Return each If's condition in each sample."""
    names = dict.fromkeys(_ifs(model).values())
    found = {name: known[name] for name in names if name in known}
    if wanted := [name for name in names if name not in known]:
        with runtime.open(needed_for(model, wanted)) as session:
            runs = [session.run(values, wanted) for values in feeds]
        found |= {name: [bool(np.any(run[name])) for run in runs] for name in wanted}
    return found


def _taking(model: Model, conditions: Mapping[str, list[bool]], skipped: list[str]) -> Model:
    index, chosen = model.index, {}
    for number, condition in _ifs(model).items():
        for body in index.bodies[number]:
            name = branch_name(index, number, body)
            if (name == "then") == conditions[condition][0]:
                chosen[id(index), number] = body
            else:
                skipped.append(f"the {name} branch of {index.label(number)}")
    return inlined(model, chosen)
