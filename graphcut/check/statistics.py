"""How far the reference is off because it sums long statistics in float32.

A normalisation over a million elements loses digits in onnxruntime's kernel. A candidate that sums
them in parts is closer to the true result, and must not fail for that.
"""

from __future__ import annotations

from collections.abc import Sequence
from contextlib import closing
from dataclasses import replace
from functools import cached_property

from graphcut import progress
from graphcut.analysis.infer import symbolic_facts
from graphcut.check.compare import compare
from graphcut.check.tolerance import Tolerance
from graphcut.inputs.reference import Sample, Subject, TrackedSession
from graphcut.ir import walk
from graphcut.ir.builder import Builder, opset_of
from graphcut.ir.contract import Stage
from graphcut.ir.model import Model
from graphcut.ir.proto import pb
from graphcut.ir.rewriter import Rewriter
from graphcut.ir.values import UNKNOWN
from graphcut.ort.sessions import Runtime, Values

_T = pb.TensorProto


class StatisticsRounding:
    """Measures that error for a sample, with one more run, when it is first asked for."""

    def __init__(self, runtime: Runtime, reference: Subject, names: Sequence[str]) -> None:
        self._runtime, self._reference, self._names = runtime, reference, names
        self._errors: dict[str, dict[str, float]] = {}

    @cached_property
    def _exact(self) -> Subject | None:
        stages = self._reference.running
        exact: list[Stage] = [s._replace(model=with_exact_statistics(s.model)) for s in stages]
        changed = any(new.model is not old.model for new, old in zip(exact, stages, strict=True))
        return replace(self._reference, stages=exact) if changed else None

    def __call__(self, name: str, sample: Sample) -> float:
        if sample.name not in self._errors:
            exact = self._run(sample)
            shared = (each for each in exact if each in sample.results)
            found = {n: compare(sample.results[n], exact[n], _T.FLOAT, Tolerance()) for n in shared}
            self._errors[sample.name] = {n: d.max_abs for n, d in found.items() if not d.problem}
        return self._errors[sample.name].get(name, 0.0)

    def _run(self, sample: Sample) -> Values:
        if not self._exact:
            return {}
        progress.step("running the reference with statistics in float64")
        session = TrackedSession(self._runtime, self._exact, self._names, self._runtime.host)
        with closing(session):
            return session.attempt(sample.feeds) or {}


def with_exact_statistics(model: Model) -> Model:
    """Return the model with its main graph's instance and group normalisations in float64."""
    kinds = "GroupNormalization", "InstanceNormalization"
    nodes = [node for node in model.index.nodes if walk.is_op(node, *kinds)]
    if not nodes or opset_of(model.proto) < 7:  # earlier opsets do not broadcast
        return model
    edit, facts = Rewriter(model), symbolic_facts(model)
    for node in nodes:
        if facts.get(node.input[0], UNKNOWN).element == _T.FLOAT:
            _normalise(edit.replace(node), node)
    return edit.finish()


def _normalise(new: Builder, node: pb.NodeProto) -> None:
    add = new.add
    data, gain, bias = (add("Cast", name, to=_T.DOUBLE) for name in node.input)
    groups = add("Reshape", data, new.vector([0, walk.attribute(node, "num_groups", 0), -1]))
    centred = add("Sub", groups, new.with_axes("ReduceMean", groups, [2]))
    variance = new.with_axes("ReduceMean", add("Mul", centred, centred), [2])
    epsilon = new.constant(walk.attribute(node, "epsilon", 1e-5), _T.DOUBLE)
    normal = add("Div", centred, add("Sqrt", add("Add", variance, epsilon)))
    # The gain is for each channel or, in older opsets, for each group.
    by_gain = add("Concat", new.vector([0]), add("Shape", gain), new.vector([-1]), axis=0)
    gain, bias = (new.with_axes("Unsqueeze", name, [1]) for name in (gain, bias))
    scaled = add("Add", add("Mul", add("Reshape", normal, by_gain), gain), bias)
    result = add("Reshape", scaled, add("Shape", data))
    add("Cast", result, to=_T.FLOAT, output=node.output[0])
