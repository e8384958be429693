"""The fallback: an If around a region, which runs its original nodes on inputs that slices do not suit."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

from graphcut.analysis.chunk.banded import Banded
from graphcut.analysis.chunk.dataflow import Dataflow
from graphcut.analysis.chunk.region import Region
from graphcut.analysis.chunk.style import Form, Forms, Slicing, unrolls
from graphcut.ir import walk

_OPS = frozenset({"If", "Where", "Equal", "Gather", "Greater", "Shape"})
#: A session holds the weights of 2-D convolutions once for each branch. An optional fallback may
#: add this share of the region's whole peak.
_MOST_WEIGHTS = 0.1
#: Slack for the estimate, when the fallback's peak is compared with the original's.
_AS_ORIGINAL = 1.02


class Fallback(NamedTuple):
    #: The values that the If returns.
    outputs: Sequence[int]
    #: The operands whose sizes are known only at run time, and decide the branch.
    dynamic: Sequence[int]
    #: Whether the slices are wrong or wasteful without it.
    needed: bool


def is_phased(slicing: Slicing) -> bool:
    return slicing.phased if isinstance(slicing, Banded) else slicing.region.phased


def fallback_of(
    flow: Dataflow, slicing: Slicing, forms: Sequence[Form], style: Forms
) -> Fallback | None:
    """Return the fallback that a region can have, if any."""
    region = slicing.region
    inner = set(region.inner)
    operands = dict.fromkeys(value for node in region.inner for value in flow.dag.reads[node])
    outer = (value for value in operands if flow.dag.producer[value] not in inner)
    dynamic = [v for v in outer if (f := flow.fact(v)).dims and f.shape is None and flow.bytes(v)]
    if not dynamic or not region.has_inputs_early or _OPS & style.forbidden or flow.opset < 11:
        return None
    if any(node in flow.dag.ordered or node in flow.index.bodies for node in inner):
        return None
    outputs = [value for value, _ in region.results]
    for node in region.inner:
        if not (own := region.members.get(node)) or not own.outputs:
            outputs += (v for v in flow.dag.writes[node] if _leaves(flow, v, inner))
    if not all(flow.fact(value).element for value in outputs):
        return None
    needed = is_phased(slicing) or any(map(unrolls, forms))
    spare = max(flow.during[region.start : region.end]) * _MOST_WEIGHTS
    is_cheap = not style.lean and _filters(flow, region) <= spare
    return Fallback(outputs, dynamic, needed) if needed or is_cheap else None


def is_writable(
    flow: Dataflow, slicing: Slicing, forms: Sequence[Form], fallback: Fallback | None
) -> bool:
    """Say whether every input is computed rightly, and in no more memory than the original's."""
    region = slicing.region
    sources = (*region.inputs, *(tensor for tensor, _ in region.generated()))
    if all(isinstance((flow.fact(v).dims or ())[label.axis], int) for v, label in sources):
        return True
    if is_phased(slicing):  # large inputs may take the fallback
        limit = max(flow.during) * _AS_ORIGINAL
        return fallback is not None and _fallback_peak(flow, region) <= limit
    # A fixed number of bands needs an input that is long enough for all of them.
    return fallback is not None or not (isinstance(slicing, Banded) and unrolls(forms[0]))


def _leaves(flow: Dataflow, value: int, inner: set[int]) -> bool:
    readers = flow.index.dag.readers[value]
    return value in flow.returned or not readers or not inner.issuperset(readers)


def _filters(flow: Dataflow, region: Region) -> int:
    """Return the bytes of the weights of the region's 2-D convolutions."""
    convolutions = (n for n in region.members if walk.is_op(flow.index.nodes[n], "Conv"))
    weights = {flow.input(node, 1) for node in convolutions}
    return sum(flow.bytes(value) for value in weights if len(flow.shape(value) or ()) == 4)


def _fallback_peak(flow: Dataflow, region: Region) -> int:
    """Return the peak of the original nodes in an If, which holds its inputs until it ends."""
    problem, nodes = flow.problem, flow.order[region.start : region.end]
    own = {buffer for node in nodes for buffer in problem.makes[node]}
    peak = held = 0
    for node in nodes:
        peak = max(peak, flow.during[flow.place[node]] + held)
        outer = (buffer for buffer in problem.uses[node] if buffer not in own)
        held += sum(problem.size[buffer] for buffer in outer if flow.freed_by[buffer] == node)
    return peak
