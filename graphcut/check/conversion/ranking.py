"""`graphcut bisect` for a conversion: the layers, ranked by what they cost at the outputs."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from graphcut.analysis.scopes import Scopes, outline
from graphcut.check import signature
from graphcut.check.bisect import Finding
from graphcut.check.bisect_result import (
    MODULE_ROWS,
    Culprit,
    LayerSearch,
    ModuleError,
    RankedLayer,
    culprit_of,
)
from graphcut.check.comparison import Comparison
from graphcut.check.conversion.causes import Cause, causes
from graphcut.check.conversion.harm import Harms
from graphcut.check.conversion.heldout import HeldOut
from graphcut.check.conversion.layers import Layer
from graphcut.check.conversion.pair import Compared, compare_layers, confirmed, error_of, pair
from graphcut.check.conversion.repair import SAMPLES
from graphcut.check.conversion.trials import optimisation_level
from graphcut.check.precision import is_float
from graphcut.check.reproducer import write_reproducer
from graphcut.errors import InputError, some
from graphcut.inputs.sizes import dims_of
from graphcut.ir.model import Model
from graphcut.ort.providers import Provider
from graphcut.ort.worker import RunError

#: The most layers ranked, and the most named as culprits.
_RANKED, _CULPRITS = 10, 5
#: A culprit has at least this share of the worst layer's harm, and this share of all harm.
_OF_WORST, _OF_ALL = 0.1, 0.01
#: The most differences between the signatures that are listed. None of them is a culprit.
_SIGNATURE_WARNINGS = 3


@dataclass(frozen=True)
class _Found:
    layer: Layer
    harm: float
    #: The layer's joint that differs most.
    finding: Finding


def _worst_of(layer: Layer, findings: Mapping[str, Finding]) -> Finding:
    return max((findings[name] for name in layer.makes if name in findings), key=error_of)


class Ranking:
    def __init__(
        self,
        context: Comparison,
        candidate: Model,
        providers: tuple[Provider, Provider],
        kind: str | None,
        scope: Sequence[str] | None,
        accumulate: bool,
        for_repair: bool,
    ) -> None:
        """`for_repair` holds out half of the user's samples, and rounds float16 as a GPU does."""
        self._context, self.candidate, self.providers = context, candidate, providers
        self.kind, self.accumulate = kind, accumulate
        reference, runtime = context.reference, context.runtime
        pairing = pair(reference, candidate, context.typed)
        for problem in signature.differences(reference, candidate)[:_SIGNATURE_WARNINGS]:
            context.warn(problem)
        self.held = held = HeldOut(context, providers[1], for_repair and kind == "float16")
        self.verdict = held.verdict(candidate)
        self.trials = held.trials(held.few(SAMPLES) if for_repair else context.feeds()[:SAMPLES])
        held.reveal(self.verdict)
        if self.verdict.failing_sample:
            self.trials.add(self.verdict.failing_sample.feeds)
        self.pairing, self._own = confirmed(runtime, pairing, providers, self.trials.feeds)
        self.compared: Compared = self._own
        if accumulate:
            self.compared = compare_layers(
                runtime, self.pairing, providers, self.trials.feeds, True
            )

        self._layers = self._in_scope(scope)
        errors = self._own.errors
        # Real rounding also changes the layers that the CPU computes exactly.
        inexact = {name for name in errors if errors[name]} | (
            self.pairing.halved if held.rounds else set()
        )
        changed = [layer for layer in self._layers if not inexact.isdisjoint(layer.makes)]
        failed = [output for output in self.verdict.outputs if not output.ok]
        level = optimisation_level(self.verdict)
        # Integer labels change too rarely to rank by, so then all outputs are used.
        outputs = [n for n in self.pairing.outputs if n in {output.name for output in failed}]
        if not any(is_float(self.pairing.reference.element(name)) for name in outputs):
            outputs = self.pairing.outputs
        self.harms = Harms(self.trials, self.pairing, changed, self._own.findings, outputs, level)
        self._found = self._worst()
        self._runs = self.trials.runs
        # A candidate may also fail where no layer does: on its inputs' types, or in a fusion.
        differs = bool(failed) or (not self.verdict.ok and math.isinf(self.harms.total))
        self._guilty = self._culprits(is_whole=scope is None) if differs else []
        self._warn(level)

    def _in_scope(self, patterns: Sequence[str] | None) -> list[Layer]:
        layers = self.pairing.layers
        if patterns is None:
            return layers
        scopes, nodes = Scopes(self.pairing.reference.model.index.nodes), set[int]()
        for pattern in patterns:
            found = scopes.select(pattern)
            if all(found.isdisjoint(layer.nodes) for layer in layers):
                raise InputError(f"the scope matches no layer: {pattern}{scopes.hint(pattern)}")
            nodes |= found
        return [layer for layer in layers if not nodes.isdisjoint(layer.nodes)]

    def _worst(self) -> list[_Found]:
        harms, alone = self.harms, self.harms.search.alone
        numbers = [n for n in harms.search.order() if alone.get(n)][:_RANKED]
        own = {number: harms.own_harm(number) for number in numbers}
        found = []
        for number in sorted(numbers, key=lambda number: (-own[number], number)):
            layer = harms.layers[number]
            found.append(_Found(layer, own[number], _worst_of(layer, self.compared.findings)))
        return found

    def _share(self, harm: float) -> float:
        return 1.0 if harm >= self.harms.total else harm / self.harms.total

    def _culprits(self, is_whole: bool) -> list[_Found]:
        """Return the layers that stand out. In the whole model, the worst always does."""
        return [
            found
            for place, found in enumerate(self._found[:_CULPRITS])
            if (
                found.harm >= _OF_WORST * self._found[0].harm and self._share(found.harm) >= _OF_ALL
            )
            or (is_whole and not place)
        ]

    def _warn(self, level: str) -> None:
        warn = self._context.warn
        for message in (*self.verdict.warnings, *self.verdict.problems):
            warn(message)
        if level == "default":
            warn("the outputs differ only with default optimisations, so layers ran with those")
        if latent := self.harms.latent:
            warn(
                f"{some(map(repr, latent), 3)} would overflow float16 and spoil the outputs, on a "
                "provider that does not keep float32 between ops"
            )

    def _causes(self) -> dict[Layer, Cause | None]:
        own, runtime = self._own.findings, self._context.runtime
        worst = {found.layer: _worst_of(found.layer, own) for found in self._found}
        try:
            return causes(runtime, self.pairing, worst, self.trials.feeds)
        except RunError as error:
            self._context.warn(f"the causes are unknown, as the reference did not run: {error}")
            return {}

    def ranked(self) -> list[RankedLayer]:
        pairing, known, rows = self.pairing, self._causes(), []
        for found in self._found:
            layer, finding = found.layer, found.finding
            problem = finding.crash or finding.difference.problem
            cause = known.get(layer)
            error = error_of(finding)
            rows.append(
                RankedLayer(
                    node=pairing.label(layer),
                    op=pairing.node(layer).op_type,
                    scope=".".join(layer.scope),
                    tensor=finding.name,
                    nodes=[pairing.reference.model.index.label(node) for node in layer.nodes],
                    share=self._share(found.harm),
                    output_error=math.sqrt(found.harm),
                    snr_db=-20 * math.log10(error) if 0 < error < math.inf else None,
                    cause=cause.kind if cause else None,
                    detail=cause.text if cause else problem,
                )
            )
        return rows

    def culprits(self, ranked: Sequence[RankedLayer]) -> list[Culprit]:
        culprits = []
        for found, row in zip(self._guilty, ranked, strict=False):
            others = [node for node in row.nodes if node != row.node]
            culprit = culprit_of(found.finding, row.node, row.op, others)
            culprits.append(replace(culprit, share=row.share, snr_db=row.snr_db, cause=row.cause))
        return culprits

    def modules(self) -> list[ModuleError]:
        findings, guilty = self.compared.findings, [found.layer for found in self._guilty]
        row = outline((layer.scope for layer in self._layers), MODULE_ROWS)
        rows: dict[tuple[str, ...], list[Layer]] = {}
        for layer in self._layers:
            rows.setdefault(row[layer.scope], []).append(layer)
        modules = []
        for scope, layers in rows.items():
            found = [findings[n] for layer in layers for n in layer.makes if n in findings]
            modules.append(
                ModuleError(
                    ".".join(scope),
                    sum(len(layer.nodes) for layer in layers),
                    sum(layer in guilty for layer in layers),
                    max(map(error_of, found), default=0.0),
                    max((finding.difference.max_abs for finding in found), default=0.0),
                )
            )
        return modules

    def summary(self) -> LayerSearch:
        outputs = self.verdict.outputs
        return LayerSearch(
            conversion=self.kind,
            layers=len(self._layers),
            changed=len(self.harms.layers),
            runs=self._runs,
            within_tolerance=self.verdict.ok,
            output_error=math.sqrt(self.harms.total),
            outputs=[o for o in outputs if not o.optimised or not o.ok],
            advice=self.verdict.conversion,
        )

    def found(self, reproducer: Path | None) -> dict[str, Any]:
        """Return the fields of a `BisectResult`, and write the worst culprit to `reproducer`."""
        context, ranked, feeds = self._context, self.ranked(), self.trials.feeds
        if reproducer and self._guilty:
            worst = self._guilty[0].finding
            write_reproducer(reproducer, self.compared.bisection, worst, context.runtime, feeds)
        return {
            "nodes": len(self.compared.findings),
            "culprits": self.culprits(ranked),
            "modules": self.modules(),
            "reproducer": reproducer if self._guilty else None,
            "cpu_nodes": self.verdict.cpu_nodes,
            "ranking": ranked,
            "search": self.summary(),
            "dims": [dims_of(context.reference, values) for values in feeds],
        }
