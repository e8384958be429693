"""The time that slices add to a default session, in the units of `operation_count`."""

from __future__ import annotations

import math
from collections.abc import Iterable, Iterator

from graphcut.analysis.chunk.dataflow import Dataflow
from graphcut.analysis.chunk.region import Region
from graphcut.ir.ops import op_of

#: Starting a node and waking its threads takes as long as reading this many elements.
NODE_TIME = 6000
#: Copying an element of a whole tensor, and one of a slice, which is in the cache.
COPY_TIME, CACHED_COPY_TIME = 2, 0.5
#: The numbers of slices that are tried grow by this factor, up to the most.
_TRIPS_STEP, _MOST_TRIPS = 1.3, 256
#: Unrolling may write this many nodes for one region.
_MOST_UNROLLED = 6000


def elements(flow: Dataflow, values: Iterable[int]) -> int:
    return sum(math.prod(flow.shape(value) or ()) for value in values)


def time_per_trip(flow: Dataflow, region: Region, nodes: Iterable[int]) -> float:
    """Return what members take for any slice: to start, and to read their weights or keys again."""
    time = 0.0
    for node in nodes:
        time += NODE_TIME
        if op_of(flow.index.nodes[node]).cost:
            sliced = {value for value, _ in region.members[node].inputs.values()}
            time += elements(flow, (v for v in flow.index.dag.reads[node] if v not in sliced))
    return time


def cores(units: int, unrolled_nodes: int) -> Iterator[int]:
    """Yield the units of the longest slice, for ever more slices. Each unrolls so many nodes."""
    trips, most = 2, _MOST_UNROLLED // unrolled_nodes if unrolled_nodes else _MOST_TRIPS
    while trips <= min(units, most):
        yield (core := -(-units // trips))
        if core == 1:
            return
        trips = min(max(math.ceil(trips * _TRIPS_STEP), -(-units // (core - 1))), units)
