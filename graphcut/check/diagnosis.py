"""What helps to read a mismatch: the reference's own noise, an overflow, a tolerance that suits."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence

import numpy as np

from graphcut.check.compare import Difference
from graphcut.check.judge import largest_error
from graphcut.check.results import Conversion
from graphcut.inputs.reference import Sample, Subject, TrackedSession, leaves
from graphcut.ir.proto import pb
from graphcut.ort.sessions import Runtime


def self_error(
    runtime: Runtime,
    reference: Subject,
    samples: Sequence[Sample],
    outputs: Mapping[str, int],
    inner: Sequence[str],
) -> float:
    """Return how far a second session of the reference is from the first. Raises `RunError`."""
    error = 0.0
    with TrackedSession(runtime, reference, [*outputs, *inner]) as session:
        for sample in samples:
            again = session.run(sample.feeds)[0]
            for name, element in outputs.items():
                error = max(error, largest_error(sample.results[name], again[name], element))
    return error


def overflows_at_cuts(sample: Sample, cut: Sequence[str], elements: Mapping[str, int]) -> list[str]:
    """Name the first value that a cut stores as float16 and that exceeds its range, if any does."""
    for name in cut:
        arrays = leaves(sample.results.get(name))
        if elements[name] == pb.TensorProto.FLOAT16 and any(np.isinf(a).any() for a in arrays):
            return [
                f"'{name}' overflows float16 at the cut, where onnxruntime would have kept "
                "float32; cut elsewhere, or convert those nodes to float32"
            ]
    return []


def figures_to_judge_by(kind: str, totals: Sequence[Difference]) -> Conversion | None:
    """Return the worst cosine and top-1 agreement of a conversion, from each output's total."""
    if any(total.problem or math.isinf(total.max_abs) for total in totals):
        return None  # no tolerance would pass it
    cosine = min((t.cosine for t in totals if t.cosine is not None), default=None)
    top1 = min((t.top1 for t in totals if t.top1 is not None), default=None)
    return None if cosine is None else Conversion(kind, cosine, top1)
