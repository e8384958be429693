"""`graphcut validate`."""

from __future__ import annotations

from contextlib import ExitStack
from pathlib import Path
from typing import TYPE_CHECKING, Unpack

from graphcut.api.context import open_context
from graphcut.api.options import CheckOptions, PathLike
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
    **options: Unpack[CheckOptions],
) -> Validation:
    """Compare a model with another or with a split folder; alone, on a provider and on the CPU.

    A mismatch is a result, not an exception: look at `ok` or `status`. The first sample that
    shows it is written to `save_sample`, as an `.npz`.
    """
    if save_sample is not None and Path(save_sample).suffix != ".npz":
        raise InputError(f"--save-sample takes the name of an .npz file, not {save_sample}")
    with open_context(reference, options, CheckOptions) as context, ExitStack() as stack:
        # These are imported while the child process starts.
        from graphcut.check import validate as checking
        from graphcut.check.candidate import Candidate, open_candidate
        from graphcut.inputs.feeds import save_npz

        if save_sample is not None:
            check_output(Path(save_sample), ".npz", "--save-sample", context.feed_files)
        model, runtime = context.reference, context.runtime
        if candidate is not None:
            other = open_candidate(model, stack.enter_context(on_disk(candidate, "candidate")))
        else:
            other = Candidate.of(model, _against_the_cpu(runtime))
        result = checking.validate(runtime, context.samples, other, context.tolerance)
    if save_sample is not None and (failing := result.failing_sample):
        try:
            save_npz(Path(save_sample), failing.feeds)
            failing.file = Path(save_sample)
        except InputError as error:  # the verdict stands
            result.warnings.append(f"the sample was not saved: {error}")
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
