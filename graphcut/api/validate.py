"""`graphcut validate`."""

from __future__ import annotations

from collections.abc import Mapping
from contextlib import ExitStack
from pathlib import Path
from typing import TYPE_CHECKING, Unpack

from graphcut.api.context import CommandContext, open_context
from graphcut.api.edited import Replay, deferred, mapped, replay, samples_for
from graphcut.api.options import CheckOptions, PathLike, Settings
from graphcut.api.sources import FolderSource, ModelSource, on_disk
from graphcut.check.results import Validation
from graphcut.errors import InputError
from graphcut.ort.providers import AUTO, CPU, PREFERRED
from graphcut.storage.guard import check_output

if TYPE_CHECKING:
    from graphcut.ort.sessions import Runtime


def validate(
    reference: ModelSource,
    candidate: ModelSource | FolderSource | None = None,
    *,
    save_sample: PathLike | None = None,
    map: Mapping[str, str] | None = None,
    ignore_edits: bool = False,
    **options: Unpack[CheckOptions],
) -> Validation:
    """Compare a model with another or with a split folder; alone, on a provider and on the CPU.

    A mismatch is a result, not an exception: look at `ok` or `status`. The first sample that
    shows it is written to `save_sample`, as an `.npz`. The reference is mapped through the edits
    that the candidate records, and `map` pairs its names with the candidate's.
    """
    if save_sample is not None and Path(save_sample).suffix != ".npz":
        raise InputError(f"--save-sample takes the name of an .npz file, not {save_sample}")
    is_pairs = isinstance(map, Mapping) and all(isinstance(n, str) for p in map.items() for n in p)
    if map and (candidate is None or not is_pairs):
        raise InputError("--map pairs the names of two models, as REFERENCE_NAME=CANDIDATE_NAME")
    others, given = deferred(options, CheckOptions)
    with open_context(reference, others, CheckOptions) as context, ExitStack() as stack:
        # These are imported while the child process starts.
        from graphcut.check import validate as checking
        from graphcut.check.candidate import Candidate
        from graphcut.inputs.feeds import save_npz

        if save_sample is not None:
            files = [source for source in given.feeds if isinstance(source, Path)]
            check_output(Path(save_sample), ".npz", "--save-sample", files)
        if candidate is not None:
            path = stack.enter_context(on_disk(candidate, "candidate"))
            result = _compare(context, path, given, map or {}, ignore_edits)
        else:
            samples = samples_for(context, Replay(context.reference, []), given)
            other = Candidate.of(context.reference, _against_the_cpu(context.runtime))
            result = checking.validate(context.runtime, samples, other, context.tolerance)
    if save_sample is not None and (failing := result.failing_sample):
        try:
            save_npz(Path(save_sample), failing.feeds)
            failing.file = Path(save_sample)
        except InputError as error:  # the verdict stands
            result.warnings.append(f"the sample was not saved: {error}")
    return result


def _compare(
    context: CommandContext,
    path: Path,
    given: Settings,
    pairs: Mapping[str, str],
    ignore_edits: bool,
) -> Validation:
    from graphcut.check.candidate import against, open_candidate
    from graphcut.check.given import compare_given
    from graphcut.ir.edits import labels

    reference = context.reference
    other = open_candidate(reference, path)
    stages = other.pipelines[0] if other.pipelines else []
    earlier = len(context.warnings)
    done = replay(context, stages[0].model if stages else None, ignore_edits)
    recorded = labels(done.steps)
    if pairs and stages:
        theirs = [v.name for s in stages for v in (*s.model.graph.input, *s.model.graph.output)]
        done = mapped(done, pairs, theirs)
    warnings = context.warnings[earlier:]
    if stages and not path.is_dir():
        other = against(done.model, stages[0].model, wider=True)
    elif done.steps:
        other = open_candidate(done.model, path)
    samples = samples_for(context, done, given)
    result = compare_given(context.runtime, samples, other, context.tolerance)
    result.edits = recorded
    result.warnings += warnings
    return result


def _against_the_cpu(runtime: Runtime) -> str:
    """Put the reference on graphcut's own CPU; return the provider that it is compared with."""
    name, elsewhere = runtime.requested, runtime.finder.setup.environment.python
    if name == CPU and not elsewhere:
        raise InputError(
            "one model is compared on the CPU and on another provider\n"
            "name a second model, another --provider, or another runtime with --python"
        )
    runtime.use(runtime.finder.own_cpu)
    return PREFERRED if name == AUTO and not elsewhere else name
