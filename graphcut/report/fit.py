"""What `fit` prints."""

from __future__ import annotations

from collections.abc import Iterator, Sequence

from graphcut.passes.memory.report import FitReport, SlicedRegion
from graphcut.report.terminal import ROWS, line, show_dims, table
from graphcut.units import count, show_size

REGIONS = ["region", ">nodes", ">largest tensor", ">axis", ">slices", "as"]
#: A ratio closer to 1 than this would print as 1.00x.
_NOTABLE = 1.005
#: A slower plan is mentioned if its estimate is below this share of the peak reached, and it adds
#: at most this share of the time.
_MUCH_LOWER, _WORTH_MENTIONING = 0.75, 2.0


def ratio(before: float, after: float) -> str:
    if before > after * _NOTABLE > 0:
        return f"{before / after:.2f}x lower"
    return f"{after / before:.2f}x higher" if after > before * _NOTABLE > 0 else ""


def figures(report: FitReport) -> Iterator[list[str]]:
    """Yield the rows of the table: what, before, after and the change."""
    peaks: tuple[str, int | None, int | None]
    if report.measured_after is None:
        peaks = "peak, estimated", report.estimated_before, report.estimated_after
    else:
        peaks = "peak, measured", report.measured_before, report.measured_after
    growth = "growth of a default process", report.growth_before, report.growth_after
    weights = "weights", report.weight_bytes_before, report.weight_bytes_after
    for name, before, after in (peaks, growth, weights):
        if after is not None:
            shown = "not run" if before is None else show_size(before)
            yield [name, shown, show_size(after), ratio(before or 0, after)]
    if (old := report.seconds_before) and (new := report.seconds_after):
        times = (f"{seconds * 1e3:,.1f} ms" for seconds in (old, new))
        yield ["time in a default process", *times, f"{new / old:.2f}x"]
    if report.slowdown:
        yield ["time that --max-slowdown limits", "", "", f"{report.slowdown:.2f}x"]
    elif report.added_time and not report.seconds_after:
        yield ["time, estimated", "", "", f"{1 + report.added_time:.2f}x"]


def region_row(region: SlicedRegion, among: Sequence[SlicedRegion]) -> list[str]:
    how = "unrolled" if region.unrolled else "Loop"
    how += f", {region.passes} passes" * (region.passes > 1) + ", nested" * bool(region.inside)
    alike = sum((r.scope, r.inside) == (region.scope, region.inside) for r in among)
    where = region.scope if region.scope and alike == 1 else f"from {region.first_node}"
    size = show_size(region.tensor_bytes)
    return [where, f"{region.nodes:,}", size, str(region.axis), f"{region.slices:,}", how]


def show_fit(report: FitReport) -> None:
    if regions := report.regions:
        largest = sorted(regions, key=lambda region: -region.tensor_bytes)[:ROWS]
        table(REGIONS, (region_row(region, regions) for region in regions if region in largest))
        if len(regions) > ROWS:
            line(f"and {count(len(regions) - ROWS, 'more region')}; --json lists all")
    line(
        f"memory{f' at {show_dims(report.dims)}' if report.dims else ''}; the peak leaves out inputs and weights"
    )
    table(["", ">before", ">after", ">"], figures(report))
    show_outcome(report)


def show_outcome(report: FitReport) -> None:
    regions = report.regions
    done = [
        f"slices {count(len(regions), 'region')}" * bool(regions),
        f"recomputes {count(report.copies, 'node')}" * bool(report.copies),
        "reorders the nodes" * (report.used == ["order"]),
        "hides shapes from onnxruntime's buffer pools" * report.hidden_shapes,
    ]
    if any(done):
        line(f"the result {', and '.join(filter(None, done))}")
    elif report.budget is None:
        line("no plan gains anything in the time allowed, so the original is kept")
    old, new, limit = report.seconds_before, report.seconds_after, report.max_slowdown
    if regions and report.growth_after is not None and old and new and limit and new > old * limit:
        line(
            f"the default process took over {limit:g}x the time: --max-slowdown limits one thread, "
            "and threads gain less on slices. A higher --budget takes fewer slices"
        )
    if report.budget is not None:
        how = "is within" if report.within_budget else "is estimated to fit"
        line(
            f"{'it' if any(done) else 'the original'} {how} the budget of {show_size(report.budget)}"
        )
        return
    if report.largest_tensor:
        size = show_size(report.largest_tensor_bytes)
        line(f"the largest tensor still whole at the peak is '{report.largest_tensor}' ({size})")
    goal = (report.measured_after or report.estimated_after) * _MUCH_LOWER
    allowed = max(report.added_time, (report.max_slowdown or 1) - 1)
    slower = (point for point in report.curve if allowed < point.added_time <= _WORTH_MENTIONING)
    lower = next((point for point in slower if point.peak_bytes < goal), None)
    if lower and not report._vetoed:
        line(
            f"with more time it can go lower: an estimated {show_size(lower.peak_bytes)} at "
            f"{1 + lower.added_time:.2f}x; see --budget and --max-slowdown"
        )
