"""`graphcut validate`."""

from __future__ import annotations

from pathlib import Path
from typing import Unpack

from graphcut.api.context import open_context
from graphcut.api.options import CheckOptions, PathLike
from graphcut.check import validate as checking
from graphcut.check.candidate import Candidate, open_candidate
from graphcut.check.results import Validation
from graphcut.errors import InputError


def validate(
    reference: PathLike, candidate: PathLike | None = None, **options: Unpack[CheckOptions]
) -> Validation:
    """Compare a model with another or with a split folder; alone, on the CPU and on CUDA.

    A mismatch is a result, not an exception: look at `ok` or `status`.
    """
    with open_context(reference, options, CheckOptions) as context:
        model, runtime = context.reference, context.runtime
        if candidate is not None:
            other = open_candidate(model, Path(candidate))
        elif runtime.requested == "cpu":
            raise InputError("one model is compared on the CPU and on CUDA; name a second model")
        else:
            gpu = "cuda" if runtime.requested == "auto" else runtime.requested
            other, runtime.requested = Candidate([[("model", model)]], provider=gpu), "cpu"
        return checking.validate(runtime, context.samples, other, context.tolerance)
