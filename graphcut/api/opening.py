"""Before `bisect` compares: merging folders, and opening functions and the branches that run."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path

import numpy as np

from graphcut.analysis.reachable import branch_name
from graphcut.api.context import CommandContext
from graphcut.api.sources import FolderSource, ModelSource, on_disk
from graphcut.check.candidate import Candidate, needed_for
from graphcut.check.validate import validate
from graphcut.errors import some
from graphcut.inputs.samples import Samples
from graphcut.ir import walk
from graphcut.ir.inline import flattened, inlined
from graphcut.ir.model import Model
from graphcut.ir.node_names import with_unique_node_names
from graphcut.ort.sessions import Runtime, Values
from graphcut.ort.worker import RunError
from graphcut.passes.merge.merge import merged
from graphcut.storage.read import read_model
from graphcut.storage.split_folder import read_split


@contextmanager
def whole_model(
    source: ModelSource | FolderSource, name: str, inline: bool, warn: Callable[[str], None]
) -> Iterator[tuple[Path, Model]]:
    """Give the path of `source`, and its model: merged, and with `inline` without functions."""
    with on_disk(source, name) as path:
        model = merged(read_split(path, warn), warn).model if path.is_dir() else read_model(path)
        model = with_unique_node_names(model, ())[0]
        yield path, flattened(model) if inline else model


def open_branches(context: CommandContext, candidate: Model, provider: str) -> Model:
    """Replace each If by the branch that it takes, in the context's reference and in `candidate`.

    The branches are those of a sample on which the outputs differ, if there is one. The context
    is left with only the samples that take them, as the models are now right for no others.
    """
    model, runtime, samples = context.reference, context.runtime, context.samples
    if not _ifs(model) and not _ifs(candidate):
        return candidate
    feeds = samples.given or samples.run(runtime, model.output_names[:1])[0]
    whole = Candidate([[("model", candidate)]], provider=provider)
    failing = validate(runtime, samples, whole, context.tolerance).failing_sample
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
        context.reference = model
        feeds = [lead, *feeds] if failing and not samples.given else feeds
        context.samples = Samples(model, feeds, {}, context.settings.seed)
    return candidate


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
