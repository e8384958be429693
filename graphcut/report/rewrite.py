"""What the commands that write one model print."""

from __future__ import annotations

from graphcut.api.rewrite import RewriteResult
from graphcut.errors import some
from graphcut.passes.reports import MemoryReport, Pruned, RecomputeReport
from graphcut.report.fit import show_fit
from graphcut.report.specialize import show_merged, show_specialized
from graphcut.report.terminal import ROWS, line, show_dims, table
from graphcut.report.validation import verdict
from graphcut.units import count, show_size

#: A smaller ratio of peaks would print as 1.00x, and is not mentioned.
_NOTABLE = 1.005
#: The points of the trade-off curve that are printed; --json has them all.
_POINTS = 8


def show_pruned(pruned: Pruned) -> None:
    weights = f" ({show_size(pruned.weight_bytes)})"
    lists = [
        (pruned.outputs, "output", ""),
        (pruned.nodes, "dead node", ""),
        (pruned.weights, "weight", weights),
        (pruned.functions, "function", ""),
        (pruned.value_info, "value_info item", ""),
    ]
    for names, noun, size in lists:
        if names:
            line(f"removed {count(len(names), noun)}{size}: {some(names, ROWS)}")
    if not any(names for names, _, _ in lists):
        line("nothing to prune")


def change(before: int, after: int) -> str:
    ratio = f" ({before / after:.2f}x lower)" if before > after * _NOTABLE > 0 else ""
    return f"{show_size(before)} -> {show_size(after)}{ratio}"


def _measured(report: MemoryReport | RecomputeReport) -> bool:
    """Print the measured peaks; say whether there are any."""
    if report.measured_before is None or report.measured_after is None:
        alone = (
            report.measured_after is not None
            and f"{show_size(report.measured_after)}, only the result"
        )
        line(f"  measured   {alone or 'nothing'}")
        return False
    line(f"  measured   {change(report.measured_before, report.measured_after)} of activations")
    if report.growth_before is not None and report.growth_after is not None:
        growth = change(report.growth_before, report.growth_after)
        line(f"  measured   {growth} of growth in a process with default options")
    if report.hidden_shapes:
        line("  shapes are hidden from onnxruntime, to turn off its buffer pools")
    return True


def show_memory(memory: MemoryReport) -> None:
    at = f" at {show_dims(memory.dims)}" if memory.dims else ""
    line(
        f"peak memory{f' of {memory.part}' if memory.part else ''}{at}; it leaves out inputs and weights"
    )
    if not _measured(memory) and memory.fused_before and memory.fused_after is not None:
        fused = change(memory.fused_before, memory.fused_after)
        line(f"  estimated  {fused}, for the graph as onnxruntime runs it")
    line("  for the graph as written, without onnxruntime's fusions:")
    estimated = change(memory.estimated_before, memory.estimated_after)
    line(f"    estimated  {estimated}{', optimal' * memory.optimal}")
    bound = f"    bound      {show_size(memory.lower_bound)}"
    if memory.best_found * _NOTABLE < memory.estimated_after:
        bound += f"; the best order found takes {show_size(memory.best_found)}"
    line(bound)
    if memory.unknown_sizes:
        line(f"  the size of {count(memory.unknown_sizes, 'tensor')} is unknown, and was guessed")
    if not memory.reordered:
        line("  no order was found that gains anything, so the original one is kept")


def show_recomputed(report: RecomputeReport) -> None:
    curve = report.curve
    if len(curve) > 1:
        shown = dict.fromkeys(
            curve[round(n * (len(curve) - 1) / (_POINTS - 1))] for n in range(_POINTS)
        )
        table(
            [">budget", ">added time"],
            ([show_size(p.peak_bytes), f"{p.added_time:.0%}"] for p in shown),
        )
        line(
            f"estimated, with times from a {report.costs}; {count(report.blocks, 'forward block')}"
        )
    line(
        f"peak memory{f' at {show_dims(report.dims)}' if report.dims else ''}; it leaves out inputs and weights"
    )
    _measured(report)
    if report.seconds_before and report.seconds_after:
        before, after = report.seconds_before, report.seconds_after
        line(
            f"  measured   {before * 1e3:,.1f} ms -> {after * 1e3:,.1f} ms a run ({after / before:.2f}x)"
        )
    estimated = change(report.estimated_before, report.estimated_after)
    line(f"  estimated  {estimated} without fusions, for {report.added_time:.0%} more time")
    if report.copies:
        line(f"recomputes {count(report.copies, 'node')}")
    elif report.within_budget:
        how = "estimated to fit" if report.measured_after is None else "within"
        line(f"the model is {how} the budget without recomputing")
    else:
        line("there is nothing to gain by recomputing, so nothing is recomputed")


def show(result: RewriteResult) -> None:
    if result.pruned:
        show_pruned(result.pruned)
    if result.memory:
        show_memory(result.memory)
    if result.recomputed:
        show_recomputed(result.recomputed)
    if result.fit:
        show_fit(result.fit)
    if result.specialized:
        show_specialized(result.specialized)
    if result.merged:
        show_merged(result.merged)
    line(written(result))
    line(verdict(result.validation))


def written(result: RewriteResult) -> str:
    nodes = count(result.nodes_after, "node")
    if result.nodes_after != result.nodes_before:
        nodes += f" (from {result.nodes_before:,})"
    pins = f", {count(result.pins, 'pin')}" if result.pins else ""
    return f"wrote {result.output}: {nodes}{pins}"
