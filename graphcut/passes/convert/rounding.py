"""Telling a model that amplifies rounding from a replacement that is wrong.

A quantised model does so wherever a rounding flips, and an ill-conditioned one by its nature.
"""

from __future__ import annotations

from contextlib import suppress
from typing import NamedTuple

import numpy as np

from graphcut import progress
from graphcut.analysis.infer import symbolic_facts
from graphcut.errors import some
from graphcut.ir.arrays import Array
from graphcut.ir.model import Model
from graphcut.ir.ops.lower.site import FLOATS
from graphcut.ir.proto import pb
from graphcut.ir.rewriter import Rewriter
from graphcut.measure.probe import Probe
from graphcut.ort.sessions import Values
from graphcut.ort.worker import RunError

#: An error is rounding if it is within this many units in the last place of the largest element.
_ULPS = 64
#: It is amplified if an output's error is this many times larger.
_GAIN = 100


class Amplified(NamedTuple):
    #: The ops that were spelt with others.
    ops: list[str]
    #: The largest error of a replacement and of an output, each as a share of its largest element.
    own_error: float
    output_error: float

    def refusal(self) -> str:
        return (
            f"this model amplifies rounding, so no other spelling of {some(self.ops)} keeps its outputs\n"
            f"each replacement is right to {self.own_error:.0e} of its largest value, "
            f"and an output then moves by {self.output_error:.0e} of its own\n"
            "give a tolerance such as --min-cosine 0.99, or write it with --no-validate"
        )


def amplified(source: Model, result: Model, probe: Probe) -> Amplified | None:
    """Return the errors if each replacement is right to rounding, though the outputs are not.

    The result runs once as it is, and once with the source's value after each replacement.
    """
    facts = symbolic_facts(source)
    now = {name: node.op_type for node in result.graph.node for name in node.output}
    cuts = {
        name: node.op_type
        for node in source.graph.node
        for name in node.output
        if name and now.get(name, node.op_type) != node.op_type and facts[name].element in FLOATS
    }
    if not cuts or not probe.can_run(source):
        return None
    progress.step("checking each replacement")
    edit = Rewriter(result)
    fed = {name: edit.fresh(f"{name}_fed") for name in cuts}
    edit.replace_uses(fed)
    inputs = (
        pb.ValueInfoProto(name=fed[name], type=facts[name]._replace(dims=None).type_proto())
        for name in cuts
    )
    edit.set_inputs([*result.graph.input, *inputs])

    def run(model: Model, feeds: Values, expose: list[str]) -> Values:
        with probe.runtime.open(model, expose=expose) as session:
            return session.run(feeds, list(dict.fromkeys([*model.output_names, *expose])))

    with suppress(RunError):
        expected = run(source, probe.feeds, list(cuts))
        given = {**probe.feeds, **{fed[name]: expected[name] for name in cuts}}
        alone = run(edit.finish(), given, list(cuts))
        own = {name: _error(found, expected[name]) for name, found in alone.items()}
        if all(error <= _rounding(expected[name]) for name, error in own.items()):
            whole = run(result, probe.feeds, [])
            error = max(_error(found, expected[name]) for name, found in whole.items())
            if error > _GAIN * max(own.values()):
                return Amplified(sorted(set(cuts.values())), max(own.values()), error)
    return None


def _rounding(values: Array) -> float:
    kind = np.asarray(values).dtype
    return _ULPS * float(np.finfo(kind).eps) if kind.kind == "f" else 0


def _error(found: Array, expected: Array) -> float:
    found, expected = np.asarray(found), np.asarray(expected)
    if found.shape != expected.shape or expected.dtype.kind != "f":
        return 0 if np.array_equal(found, expected) else np.inf
    finite = np.isfinite(expected)
    if not np.array_equal(found[~finite], expected[~finite], equal_nan=True):
        return np.inf
    gaps = np.abs(found[finite].astype(float) - expected[finite])
    return float(gaps.max(initial=0) / (np.abs(expected[finite]).max(initial=0) or 1))
