"""What `specialize` and `merge` print."""

from __future__ import annotations

from graphcut.errors import some
from graphcut.passes.reports import Merged, Specialized
from graphcut.report.terminal import ROWS, line
from graphcut.units import count, show_size

#: A decoder has dozens of inputs and outputs for its cache.
_SIGNATURE_ROWS = 4


def show_specialized(report: Specialized) -> None:
    for label, values in (("in ", report.inputs), ("out", report.outputs)):
        items = [f"{name} {kind}" for name, kind in values.items()]
        for item in [*items[: _SIGNATURE_ROWS - 1], some(items[_SIGNATURE_ROWS - 1 :], 1)]:
            if item:
                line(f"  {label}  {item}")
    show_folded(report)


def show_folded(report: Specialized) -> None:
    if report.removed_inputs:
        line(
            f"fixed and removed {count(len(report.removed_inputs), 'input')}: {some(report.removed_inputs)}"
        )
    if report.branches:
        taken = some((f"the {b.branch} branch of {b.node}" for b in report.branches), 3)
        line(f"took {taken}" + f"; {count(report.ifs_left, 'If')} left" * bool(report.ifs_left))
    elif report.ifs_left:
        line(f"{count(report.ifs_left, 'If')} left, as no condition became constant")
    if report.functions:
        line(f"inlined {count(len(report.functions), 'function')}: {some(report.functions)}")
    if report.unread_inputs:
        unread = report.unread_inputs
        line(f"nothing reads {count(len(unread), 'input')} any more: {some(unread, ROWS)}")
        line("  they must still be fed; `graphcut extract --outputs '*'` removes them")
    if report.sliced_nodes:
        nodes = count(report.sliced_nodes, "node")
        line(f"moved the slice back through {nodes}, to {some(report.sliced_tensors, 3)}")
    elif report.sliced_tensors:
        line("the slice could not be moved back, so all of the output is still computed")
    dynamic, shapes = report.dynamic_tensors, count(report.shape_nodes_left, "Shape or Size node")
    total = report.static_tensors + len(dynamic)
    line(f"{report.static_tensors:,} of {count(total, 'tensor')} are static, with {shapes} left")
    if report.dynamic_dims:
        line(f"  still dynamic: {some(report.dynamic_dims)}")
    elif dynamic:
        line(f"  the first whose shape depends on data, or is not proved: {dynamic[0]}")


def show_merged(report: Merged) -> None:
    edited = f"; changed since the split: {some(report.edited)}" if report.edited else ""
    line(f"merged {count(len(report.parts), 'part')}{edited}")
    if report.shared_weights or report.shared_nodes:
        weights = f"{count(report.shared_weights, 'weight')} ({show_size(report.shared_bytes)})"
        line(f"dropped the copies of {weights} and of {count(report.shared_nodes, 'node')}")
    if report.renamed:
        line(
            f"renamed {count(len(report.renamed), 'name')} that collided: {some(report.renamed, 4)}"
        )
