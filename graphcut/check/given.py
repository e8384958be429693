"""Comparing two models that the user gives, whose signatures need not be quite the same."""

from __future__ import annotations

from dataclasses import replace

from graphcut.check.candidate import Candidate
from graphcut.check.relation import Representable, ThroughEdits
from graphcut.check.results import Validation
from graphcut.check.tolerance import Tolerance
from graphcut.check.validate import validate
from graphcut.check.wider import try_wider_sizes
from graphcut.inputs.samples import Samples
from graphcut.ir.arrays import dtype_of
from graphcut.ir.values import type_name
from graphcut.ort.sessions import Runtime


def compare_given(
    runtime: Runtime, samples: Samples, candidate: Candidate, tolerance: Tolerance
) -> Validation:
    relation = samples.subject.relation

    def check(samples: Samples, candidate: Candidate) -> Validation:
        return validate(runtime, _representable(samples, candidate), candidate, tolerance)

    if isinstance(relation, ThroughEdits):
        from graphcut.check.edited import check_edited, under_new_names

        tolerance = under_new_names(tolerance, relation.steps)
        result = check_edited(check, samples, candidate)
    else:
        result = check(samples, candidate)
    if result.samples and result.failures() == candidate.widths:
        try_wider_sizes(runtime, samples, candidate, tolerance, result)
    return result


def _representable(samples: Samples, candidate: Candidate) -> Samples:
    """Leave out the samples whose integers the candidate's narrower inputs cannot hold."""
    if not candidate.widths:
        return samples
    declared = candidate.pipelines[0][0].model.feedable
    elements = {value.name: value.type.tensor_type.elem_type for value in declared}
    dtypes = {
        n: dtype_of(e) for n, e in elements.items() if type_name(e).startswith(("int", "uint"))
    }
    relation = Representable(dtypes, samples.subject.relation)
    return replace(samples, subject=replace(samples.subject, relation=relation))
