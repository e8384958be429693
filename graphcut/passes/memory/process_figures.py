"""Adding to a report what a default process shows, and warning where that is worse than before."""

from __future__ import annotations

from dataclasses import replace

from graphcut.ir import walk
from graphcut.ir.stored import is_external, tensor_bytes
from graphcut.measure.timing import Comparison, at_other_sizes
from graphcut.passes.memory.methods import Solution
from graphcut.passes.memory.report import MemoryReport
from graphcut.passes.memory.whole import WholeProcess
from graphcut.passes.pipeline import PassContext
from graphcut.shown import show_dims
from graphcut.storage.write import file_bytes

#: Runs of fewer seconds are all overhead, and their times say nothing of a plan.
TIMEABLE = 1e-3
#: Private memory comes in steps, so only this much more is worth a warning.
_MORE, _STEP = 1.1, 8 << 20
#: Inline weights are worth a word if they take this share of the process, and this many bytes.
_WEIGHTY, _WEIGHTY_BYTES = 0.1, 4 << 20


def _is_more(before: int | None, after: int | None) -> bool:
    return before is not None and after is not None and after > before * _MORE + _STEP


def with_times(
    report: MemoryReport, best: Solution, times: Comparison | None, context: PassContext
) -> MemoryReport:
    if not times:
        time = best.cost.time if best.cost else None
        return (
            replace(report, seconds_after=time.seconds, machine_busy=time.disturbed)
            if time
            else report
        )
    is_sure = not times.disturbed and times.after.seconds >= TIMEABLE
    if is_sure and (limit := report.max_slowdown) and times.ratio > limit:
        context.warn(f"a run took {times.ratio:.2f} times as long, and the limit is {limit:g}")
    return replace(
        report,
        seconds_before=times.before.seconds,
        seconds_after=times.after.seconds,
        slowdown=times.ratio,
        machine_busy=times.disturbed,
    )


def with_process(
    report: MemoryReport, whole: WholeProcess, best: Solution, command: str, context: PassContext
) -> MemoryReport:
    """`command` fits the same model again; it is empty if weights cannot be mapped."""
    if (provider := context.probe.provider) and not provider.is_host:
        return report
    old, new = (
        replace(whole.memory(each), file_bytes=file_bytes(each.trial.model))
        for each in (whole.given, best)
    )
    if (
        old.measured
        and _is_more(old.private_bytes, new.private_bytes)
        and report.max_memory is None
    ):
        context.warn("a process with default options takes more memory than for the original")
    tensors = (tensor for tensor, _ in walk.all_tensors(best.trial.model.proto))
    inline = sum(tensor_bytes(tensor) for tensor in tensors if not is_external(tensor))
    is_weighty = inline > max(_WEIGHTY_BYTES, new.private_bytes * _WEIGHTY)
    return replace(
        report,
        process_before=old,
        process_after=new,
        growth_before=old.run_bytes if old.measured else None,
        growth_after=new.run_bytes if new.measured else None,
        within_max_memory=True if report.max_memory is not None and new.measured else None,
        next_command=f"{command} --external-data" if is_weighty and command else None,
    )


def with_other_sizes(
    report: MemoryReport, given: Solution, best: Solution, context: PassContext
) -> MemoryReport:
    before = given.trial.model if given.cost else None
    sizes = at_other_sizes(context.probe, before, best.trial.model, report.seconds_after or 0)
    old, new = report.process_before, report.process_after
    # A sliced graph has more nodes, whatever the input.
    graph = max(new.weights_bytes - old.weights_bytes, 0) if old and new else 0
    for size in sizes:
        if _is_more(size.private_before, (size.private_after or 0) - graph):
            context.warn(
                f"at {show_dims(size.dims)}, the result takes more memory than the original"
            )
    return replace(report, other_sizes=sizes)
