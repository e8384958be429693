"""Pairing two models by names and structure, and dropping the joints that values refute."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property

from graphcut.check.bisect import Bisection, Finding
from graphcut.check.conversion.layers import Pairing
from graphcut.check.conversion.match import Side, match
from graphcut.check.conversion.splice import Recipe, splice
from graphcut.check.tolerance import Tolerance
from graphcut.errors import InputError
from graphcut.ir import walk
from graphcut.ir.builder import opset_of
from graphcut.ir.facts import Facts
from graphcut.ir.model import Model
from graphcut.ort.providers import Provider
from graphcut.ort.sessions import Runtime, Values

#: A tensor this far from the reference's, relative to its length, may hold another value.
_GROSS = 0.2
#: A layer expects other values than the reference's if it is this many times closer on its own.
_RECOVERS = 3.0


def pair(reference: Model, candidate: Model, typed: Callable[[Model], Facts]) -> Pairing:
    if new := {v.name for v in candidate.inputs} - {v.name for v in reference.inputs}:
        raise InputError(f"the candidate's input '{min(new)}' is not one of the reference's")
    opset = max(opset_of(model.proto) for model in (reference, candidate))
    ours, theirs = (
        Side(m := _at_opset(model, opset), typed(m)) for model in (reference, candidate)
    )
    pairing = Pairing(ours, theirs, match(ours, theirs))
    if not pairing.outputs:
        raise InputError("the models have no output in common, so no layer's harm can be measured")
    return pairing


def _at_opset(model: Model, opset: int) -> Model:
    """Return the model at a later opset, as a quantiser makes it. Its nodes may be valid as is."""
    if opset_of(model.proto) in (0, opset):
        return model
    from onnx import version_converter

    with suppress(Exception):  # the converter's errors have no common class
        proto = version_converter.convert_version(model.proto, opset)
        originals = {walk.first_output(node): node for node in model.graph.node}
        for node in proto.graph.node:
            if not node.metadata_props and (old := originals.get(walk.first_output(node))):
                node.metadata_props.extend(old.metadata_props)
        if not proto.functions:
            proto.functions.extend(model.proto.functions)
        return Model(proto, model.pins)
    return model


def error_of(finding: Finding) -> float:
    lost = finding.crash or finding.difference.problem
    return math.inf if lost else finding.difference.norm_error


@dataclass(frozen=True)
class Compared:
    bisection: Bisection
    findings: dict[str, Finding]

    @cached_property
    def errors(self) -> dict[str, float]:
        return {name: error_of(finding) for name, finding in self.findings.items()}


def compare_layers(
    runtime: Runtime,
    pairing: Pairing,
    providers: tuple[Provider, Provider],
    feeds: Sequence[Values],
    accumulate: bool = False,
) -> Compared:
    """Compare each joint after dequantising, computed from the reference's values or its own."""
    recipe = Recipe(pairing.joints, "compare", pairing.halved, "saturate")
    models = pairing.reference.model, splice(pairing, recipe)
    bisection = Bisection(runtime, models, providers, feeds, Tolerance())
    return Compared(bisection, {f.name: f for f in bisection.run(pairing.joints, accumulate)})


def confirmed(
    runtime: Runtime,
    pairing: Pairing,
    providers: tuple[Provider, Provider],
    feeds: Sequence[Values],
) -> tuple[Pairing, Compared]:
    """Return the pairing without joints that hold other values, and each joint's own error.

    Smoothing and equalisation rescale a tensor under its old name, and a later layer undoes it.
    That layer is far off on the reference's values, and close on the candidate's.
    """
    own = compare_layers(runtime, pairing, providers, feeds)
    gross = [name for name, error in own.errors.items() if error > _GROSS]
    if len(gross) < 2:
        return pairing, own
    errors = compare_layers(runtime, pairing, providers, feeds, accumulate=True).errors
    refuted: set[str] = set()
    for name in gross:
        if errors[name] < _GROSS and errors[name] * _RECOVERS < own.errors[name]:
            queue = [name]
            for reader in queue:
                for read in pairing.reads(reader):
                    is_off = errors.get(read, 0) > max(_GROSS, _RECOVERS * errors[name])
                    if is_off and read not in refuted and read not in pairing.outputs:
                        refuted.add(read)
                        queue.append(read)
    if not refuted:
        return pairing, own
    pairing = pairing.without(refuted)
    return pairing, compare_layers(runtime, pairing, providers, feeds)
