"""Ordering nodes for a low peak, and keeping the order only if onnxruntime shows the gain."""

from __future__ import annotations

from dataclasses import dataclass
from typing import ClassVar

from graphcut.model.memory import default_order, default_peak, memory_problem, sizes_of
from graphcut.passes.pipeline import Piece, Work
from graphcut.passes.reports import MemoryReport
from graphcut.passes.sort import permute
from graphcut.passes.steer import Steerer
from graphcut.plan.dag import stable_order
from graphcut.plan.memory import peak
from graphcut.plan.schedule import schedule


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
        kinds = probe.sized(model.index.names)
        sizes = sizes_of(model.index, kinds)
        problem = memory_problem(model.index, sizes)
        in_file, by_default = model.index.order, default_order(model)
        before = peak(problem, by_default if self.pin else in_file)
        best = schedule(problem, [in_file, stable_order(problem.preds, by_default)], self.effort)

        measured: list[int | None] = [None, None]
        if self.pin:
            steerer = Steerer(model, work, self.effort)
            steerer.search()
            piece.model, reordered = steerer.best.model, steerer.best is not steerer.given
            after = default_peak(piece.model, kinds)
            measured = [
                t.measured.peak if t.measured else None for t in (steerer.given, steerer.best)
            ]
        else:
            after, reordered = best.peak, best.order != in_file
            model.set_pins([])
            if reordered:
                permute(model, best.order)
        return MemoryReport(
            part=piece.name or None,
            dims=probe.dims,
            estimated_before=before,
            estimated_after=after,
            best_found=min(best.peak, after),
            lower_bound=best.bound,
            optimal=after <= best.bound and None not in sizes,
            measured_before=measured[0],
            measured_after=measured[1],
            reordered=reordered,
            pins=len(piece.model.pins),
            unknown_sizes=sizes.count(None),
        )
