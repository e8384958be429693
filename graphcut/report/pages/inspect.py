"""The page of `inspect`."""

from __future__ import annotations

from graphcut.api.inspect import InspectResult
from graphcut.api.pictures import Pictures
from graphcut.report import inspect
from graphcut.report.advice import split_comment
from graphcut.report.page import Content, Page, Section, ShellCommand, Verdict
from graphcut.report.pages import shared
from graphcut.report.terminal import recorded
from graphcut.shown import Table, sentence
from graphcut.units import count, show_size


def _finding(result: InspectResult) -> str:
    peak, name = result.peak_bytes, result.path.name if result.path else ""
    start = f"{name or 'The model'} has {' and '.join(inspect.contents(result).rsplit(', ', 1))}."
    if result.listed_nodes:
        return f"{start} This page lists {len(result.listed_nodes):,} of its nodes."
    if process := result.process:
        about = "an estimated " * (not process.measured)
        return f"{start} A process needs {about}{show_size(process.private_bytes)} of private memory for it."
    if peak.measured is None:
        return f"{start} A run needs an estimated {show_size(peak.estimated)} at its peak, besides inputs and weights."
    what = "The fullest part" if result.parts else "A run"
    return (
        f"{start} {what} needs {show_size(peak.measured)} at its peak, besides inputs and weights."
    )


def _nodes(result: InspectResult) -> Section:
    rows = [
        [
            *([node.name, node.op, "yes" * node.cut_point] if not number else [""] * 3),
            role,
            tensor.name,
            tensor.type,
            show_size(tensor.bytes),
        ]
        for node in result.listed_nodes
        for number, (role, tensor) in enumerate(inspect.operands(node))
    ]
    header = ["node", "op", "cut point", "", "tensor", "type", ">bytes"]
    return Section("Nodes", [Table(header, rows)] if rows else [])


def inspect_page(result: InspectResult) -> Page:
    pictures, measured = result._pictures or Pictures(), result.peak_bytes.measured is not None
    remark = "The parts run in turn, and each one's inputs are left out. " * bool(
        result.parts and result.measured_run
    )
    memory = shared.timeline(pictures, remark=remark)
    notes = [*recorded(inspect.show_branches, result), sentence(inspect.as_written(result))]
    if result.unknown_sizes:
        notes.append(f"The estimate guesses the size of {count(result.unknown_sizes, 'tensor')}.")
    process = (
        [text.strip() for text in inspect.whole_process(result.process)] if result.process else []
    )
    advice: list[Content] = []
    for suggestion in result.suggestions:
        command, why = split_comment(suggestion)
        advice += [sentence(why), ShellCommand(command)]
    ran = (
        f"Memory was measured on {result.provider}"
        if measured
        else "Memory is estimated, not measured"
    )
    return Page(
        _finding(result),
        shared.sizes(pictures),
        Verdict(f"{ran}. Nothing was changed or compared."),
        [
            _nodes(result),
            *(shared.parts(result.parts, pictures) if result.parts else ()),
            Section("The whole process", process),
            Section("Memory of activations", [*memory.contents, *notes]),
            Section("What to try", advice),
            shared.modules(pictures),
            Section("Places to cut", recorded(inspect.show_cuts, result)),
            shared.signature(result.inputs, result.outputs),
            Section("Dead nodes and control edges", recorded(inspect.show_loose_ends, result)),
        ],
    )
