"""`graphcut validate`."""

from __future__ import annotations

from contextlib import ExitStack
from pathlib import Path
from typing import Unpack

from graphcut.api.context import open_context
from graphcut.api.options import CheckOptions, PathLike
from graphcut.api.sources import FolderSource, ModelSource, on_disk
from graphcut.check import validate as checking
from graphcut.check.candidate import Candidate, open_candidate
from graphcut.check.results import Validation
from graphcut.errors import InputError
from graphcut.inputs.feeds import save_npz


def validate(
    reference: ModelSource,
    candidate: ModelSource | FolderSource | None = None,
    *,
    save_sample: PathLike | None = None,
    **options: Unpack[CheckOptions],
) -> Validation:
    """Compare a model with another or with a split folder; alone, on the CPU and on CUDA.

    A mismatch is a result, not an exception: look at `ok` or `status`. The first sample that
    shows it is written to `save_sample`, as an `.npz`.
    """
    if save_sample is not None and Path(save_sample).suffix != ".npz":
        raise InputError(f"--save-sample takes the name of an .npz file, not {save_sample}")
    with open_context(reference, options, CheckOptions) as context, ExitStack() as stack:
        model, runtime = context.reference, context.runtime
        if candidate is not None:
            other = open_candidate(model, stack.enter_context(on_disk(candidate, "candidate")))
        elif runtime.requested == "cpu":
            raise InputError("one model is compared on the CPU and on CUDA; name a second model")
        else:
            gpu = "cuda" if runtime.requested == "auto" else runtime.requested
            other, runtime.requested = Candidate([[("model", model)]], provider=gpu), "cpu"
        result = checking.validate(runtime, context.samples, other, context.tolerance)
    if save_sample is not None and (failing := result.failing_sample):
        try:
            save_npz(Path(save_sample), failing.feeds)
            failing.file = Path(save_sample)
        except InputError as error:  # the verdict stands
            result.warnings.append(f"the sample was not saved: {error}")
    return result
