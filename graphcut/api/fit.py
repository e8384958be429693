"""`graphcut fit`."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import replace
from typing import Unpack

from graphcut.analysis.chunk.style import Forms
from graphcut.analysis.op_lists import OpSpec, read_ops
from graphcut.api.context import CommandContext, as_list, open_context
from graphcut.api.flags import fit_command
from graphcut.api.options import PathLike, WriteOptions
from graphcut.api.rewrite import RewriteResult, rewrite
from graphcut.api.sources import ModelSource
from graphcut.errors import InputError
from graphcut.ir.proto import pb
from graphcut.ort.providers import AUTO, CPU, parse_name
from graphcut.passes.memory.devices import Device, FitFor, device_named
from graphcut.passes.memory.fit import LowerMemory
from graphcut.passes.memory.methods import METHODS, Goal, Limits
from graphcut.passes.sort import Sort
from graphcut.units import parse_size

#: Without a limit on memory, a run may take this many times as long.
DEFAULT_SLOWDOWN = 1.15


def fit(
    model: ModelSource,
    output: PathLike | None = None,
    *,
    max_memory: int | str | None = None,
    budget: int | str | None = None,
    max_slowdown: float | None = None,
    use: str | Sequence[str] | None = None,
    unsupported: OpSpec | None = None,
    for_provider: str | None = None,
    effort: float = 1.0,
    **options: Unpack[WriteOptions],
) -> RewriteResult:
    """Write a model with the same signature that a stock session runs in less memory.

    `max_memory` limits the private memory of a whole process, and `budget` the peak of activations;
    the quickest plan within them is taken. With neither, take the lowest within `max_slowdown`,
    which is then 1.15 by default. `for_provider` names the provider
    that will run the result, which need not be here; by default, it is the one that checks it.
    """
    size, methods = None if budget is None else parse_size(budget), _methods(use)
    limit = None if max_memory is None else parse_size(max_memory)
    if max_slowdown is None:
        max_slowdown = DEFAULT_SLOWDOWN if size is None and limit is None else None
    elif not (isinstance(max_slowdown, int | float) and 1 <= max_slowdown < math.inf):
        raise InputError(
            "--max-slowdown is a factor of at least 1, such as 1.5 for half as long again"
        )
    with open_context(model, options, WriteOptions) as context:
        forbidden = frozenset() if unsupported is None else _op_types(unsupported, context)
        device = _device(for_provider, context)
        forms = Forms(forbidden | device.lacks, device="" if device.is_host else device.name)
        limits = Limits(methods, context.settings.pin, effort, forms, device=device)
        if limit is not None and not device.is_host:
            raise InputError(
                f"--max-memory limits a process on the CPU, and this model is fitted for {device.name}\n"
                "add --provider cpu, or limit the device's activations with --budget"
            )
        goal, storage = Goal(size, max_slowdown, limit), context.settings.storage
        step = LowerMemory("fit", limits, goal, storage=storage, command=fit_command(context))
        return rewrite(context, [Sort(), FitFor(device), step], output, "fit")


def _device(named: str | None, context: CommandContext) -> Device:
    """Return the device to fit for, and tell the probe if another one runs the model here."""
    probe, runtime = context.probe, context.runtime
    here = probe.provider.name if probe.provider else runtime.requested.replace(AUTO, CPU)
    name = here if named is None else parse_name(str(named), auto=False)
    if named is not None:
        runtime.finder.check_name(name)
    if (device := device_named(name)) != device_named(here):
        context.probe = replace(probe, target=device.name)
    return device


def _methods(use: str | Sequence[str] | None) -> frozenset[str]:
    listed = METHODS if use is None else as_list(use)
    words = {word.lower() for item in listed for word in str(item).replace(",", " ").split()}
    if not words or not words.issubset(METHODS):
        wrong = f", not '{min(words - set(METHODS))}'" if words else ""
        raise InputError(f"--use takes some of {', '.join(METHODS)}{wrong}")
    return frozenset(words)


def _op_types(spec: OpSpec, context: CommandContext) -> frozenset[str]:
    """Return the ONNX ops that a list names, for any element type."""
    import onnx

    entries = read_ops(spec, context.reference.proto, context.probe.runtime_ops)
    nodes = (pb.NodeProto(op_type=s.name, domain=s.domain) for s in onnx.defs.get_all_schemas())
    return frozenset(node.op_type for node in nodes if any(entry.names(node) for entry in entries))
