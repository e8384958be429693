"""The time that slices add to a default session, in the units of `operation_count`."""

from __future__ import annotations

import math
from collections.abc import Iterable, Iterator

from graphcut.analysis.chunk.dataflow import Dataflow
from graphcut.analysis.chunk.region import Region
from graphcut.ir.ops import op_of

#: Starting a node takes as long as reading this many elements. One that computes also shares its
#: work among the threads, and waits for the slowest.
NODE_TIME, _FORK_TIME = 4000, 12_000
#: Copying an element of a whole tensor, and one of a slice, which is in the cache.
COPY_TIME, CACHED_COPY_TIME = 1, 0.7
#: Reading an element of a weight again, which mostly overlaps with the arithmetic.
_REREAD_TIME = 0.4
#: A tensor of more bytes does not stay in the cache. Its slices save this much for each element
#: that is read or written.
_CACHE, _CACHE_GAIN = 2 << 20, 0.25
#: That gain depends on the machine, so at least this share of the copies and halos is counted.
_LEAST_SHARE = 0.1
#: The numbers of slices that are tried grow by this factor, up to the most.
_TRIPS_STEP, _MOST_TRIPS = 1.3, 256
#: Unrolling may write this many nodes for one region.
_MOST_UNROLLED = 9000


def elements(flow: Dataflow, values: Iterable[int]) -> int:
    return sum(map(flow.elements, values))


def time_per_trip(flow: Dataflow, region: Region, nodes: Iterable[int]) -> float:
    """Return what members take for any slice: to start, and to read their weights or keys again."""
    time = 0.0
    for node in nodes:
        time += NODE_TIME
        if op_of(flow.index.nodes[node]).cost:
            sliced = {value for value, _ in region.members[node].inputs.values()}
            whole = (value for value in flow.index.dag.reads[node] if value not in sliced)
            time += _FORK_TIME + _REREAD_TIME * elements(flow, whole)
    return time


def cache_gain(flow: Dataflow, region: Region) -> float:
    """Return the time saved by passing slices from node to node in the cache."""
    tensors = (
        value
        for node, own in region.members.items()
        if flow.time[node]
        for value, _ in (*own.inputs.values(), *own.outputs.values())
    )
    return _CACHE_GAIN * elements(flow, (value for value in tensors if flow.bytes(value) > _CACHE))


def net_time(costs: float, gain: float) -> float:
    return max(costs - gain, costs * _LEAST_SHARE)


def cores(units: int, unrolled_nodes: int) -> Iterator[int]:
    """Yield the units of the longest slice, for ever more slices. Each unrolls so many nodes."""
    trips, most = 2, _MOST_UNROLLED // unrolled_nodes if unrolled_nodes else _MOST_TRIPS
    while trips <= min(units, most):
        yield (core := -(-units // trips))
        if core == 1:
            return
        trips = min(max(math.ceil(trips * _TRIPS_STEP), -(-units // (core - 1))), units)
