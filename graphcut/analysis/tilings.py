"""The axes along which a node can be computed in slices, for all inputs of the model."""

from __future__ import annotations

from collections.abc import Mapping
from contextlib import suppress

from graphcut.ir.ops import is_random, op_of
from graphcut.ir.ops.reviewed import is_reviewed
from graphcut.ir.ops.tiles.devices import stays_on
from graphcut.ir.ops.tiling import Site, Tiling
from graphcut.ir.proto import pb
from graphcut.ir.values import UNKNOWN, ValueFacts


def tilings_of(
    node: pb.NodeProto,
    proved: Mapping[str, ValueFacts],
    opset: int,
    guarded: bool = False,
    device: str = "",
) -> list[Tiling]:
    """Return the node's tilings. `proved` are symbolic facts: a run proves nothing.

    With `guarded`, the caller undertakes to check at run time what some tilings assume.
    `device` names the provider that the slices must stay on, if that is not the CPU.
    """
    rule, found = op_of(node).tile, []
    results = [proved.get(name, UNKNOWN) for name in node.output]
    if (
        rule is None
        or is_random(node)
        or not results
        or results[0].dims is None
        or not is_reviewed(node)
    ):
        return []
    site = Site(node, [proved.get(name, UNKNOWN) for name in node.input], results, opset)
    # A rule raises where an operand that it needs is unknown; its earlier answers still hold.
    with suppress(ArithmeticError, LookupError, TypeError, ValueError):
        for tiling in rule(site):
            if device and not stays_on(device, site, tiling):
                continue
            if all(axis < len(site.dims(at)) for at, axis in tiling.inputs.items()):
                found += [tiling] if guarded or not tiling.guarded else []
    return found
