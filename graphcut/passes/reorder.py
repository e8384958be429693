"""Ordering nodes for a low peak, and keeping the order only if onnxruntime shows the gain."""

from __future__ import annotations

from dataclasses import dataclass
from typing import ClassVar

from graphcut.analysis.footprint import best_order, default_peak, sizes_of
from graphcut.ir.model import Model
from graphcut.passes.pipeline import Piece, Work
from graphcut.passes.reports import MemoryReport
from graphcut.passes.sort import permuted
from graphcut.passes.steer import Steerer


@dataclass(frozen=True)
class Reorder:
    name: ClassVar[str] = "reorder"
    #: False gives a pure permutation, for runtimes that follow the file's order.
    pin: bool = True
    effort: float = 1.0

    def apply(self, work: Work) -> None:
        work.memory += [self._reorder(piece, work) for piece in work.pieces]

    def _reorder(self, piece: Piece, work: Work) -> MemoryReport:
        model, probe = piece.model, work.probe
        facts = probe.sized(model.index.names)
        unknown = sizes_of(model.index, facts).count(None)
        before = default_peak(model, facts, None if self.pin else model.index.order)
        # With pins the plan is made on the fused graph, and this one only serves the report.
        best = best_order(model, facts, self.effort / 3 if self.pin else self.effort)
        fused: list[int | None] = [None, None]
        measured: list[int | None] = [None, None]
        if self.pin:
            steerer = Steerer(model, work, self.effort)
            steerer.search()
            trials = steerer.given, steerer.best
            piece.model, reordered = steerer.best.model, steerer.best is not steerer.given
            after = default_peak(piece.model, facts)
            fused = [trial.estimated for trial in trials]
            measured = [trial.measured.peak if trial.measured else None for trial in trials]
        else:
            piece.model = permuted(model, best.order) if best.peak < before else Model(model.proto)
            after, reordered = best.peak, best.peak < before
        return MemoryReport(
            part=piece.name or None,
            dims=probe.dims,
            estimated_before=before,
            estimated_after=after,
            best_found=min(best.peak, after),
            lower_bound=best.bound,
            optimal=after <= best.bound and not unknown,
            fused_before=fused[0],
            fused_after=fused[1],
            measured_before=measured[0],
            measured_after=measured[1],
            reordered=reordered,
            pins=len(piece.model.pins),
            unknown_sizes=unknown,
        )
