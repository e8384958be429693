"""The options by which `convert` and `split` are told which ops a target has."""

from __future__ import annotations

from graphcut.analysis.op_lists import OpList, OpSpec, read_ops
from graphcut.api.context import CommandContext
from graphcut.check.tolerance import Tolerance
from graphcut.errors import InputError, some
from graphcut.ort.providers import AUTO, CPU, parse_name


def accelerator(named: str, provider: str | None) -> str:
    """Return the provider of `--for`, which is also the one that the result is checked on."""
    name = parse_name(str(named), auto=False)
    if name == CPU:
        raise InputError("--for names an accelerator's provider; the CPU is the host")
    if provider is not None and parse_name(str(provider)) not in (AUTO, name):
        raise InputError(f"--for {name} checks the result on {name}; leave out --provider")
    return name


def op_list(
    context: CommandContext, unsupported: OpSpec | None, supported: OpSpec | None
) -> OpList | None:
    spec, proto = supported if unsupported is None else unsupported, context.reference.proto
    if spec is None:
        return None
    return OpList(read_ops(spec, proto, context.probe.runtime_ops), unsupported is None)


def warn_of_absent(context: CommandContext, ops: OpList | None) -> None:
    if ops and not ops.supported and (absent := ops.absent(context.reference.proto)):
        context.warn(f"the model has no {some(absent)}")


def has_tolerance(context: CommandContext) -> bool:
    """Say whether the user gave a tolerance, which allows coarse approximations."""
    return context.tolerance != Tolerance()
