"""A few numbers from every tensor of a run, by which its twin in another model can be found."""

from __future__ import annotations

import functools
import math
from bisect import bisect_left, bisect_right
from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import numpy as np

from graphcut import progress
from graphcut.analysis.infer import concrete_facts
from graphcut.check.bisect import unshaped
from graphcut.check.precision import as_type
from graphcut.check.segments import Segments
from graphcut.ir.arrays import Array
from graphcut.ir.model import Model
from graphcut.ir.values import ELEMENT_TYPES, ValueFacts
from graphcut.ort.providers import Provider
from graphcut.ort.sessions import Runtime, Values, parse_type
from graphcut.ort.worker import RunError

#: The elements taken from a tensor in each sample.
_POINTS = 64
#: Twins are this close, relative to their length: far above rounding, and far below chance.
_CLOSE, _CLOSE_IN_16_BITS = 1e-3, 1e-2
#: A tensor with fewer distinct values, such as a mask or a shape, can equal another by chance.
_DISTINCT = 4
#: A tensor is compared with at most this many of its nearest neighbours on a random line.
_NEIGHBOURS = 32
#: Stand-ins that equal themselves, and are far from any float32 even when compressed.
_NAN, _INFINITY = 1e150, 1e300


@dataclass(frozen=True)
class Sketch:
    #: The tensor's shape in each sample.
    shapes: tuple[tuple[int, ...], ...]
    #: Elements at places that depend only on its size, and the root mean square of all, with
    #: large values compressed.
    points: Array
    #: How far a twin may be, relative to the length; 0 for integers.
    tolerance: float

    @functools.cached_property
    def length(self) -> float:
        return float(np.linalg.norm(self.points))

    @functools.cached_property
    def is_telling(self) -> bool:
        return len(np.unique(self.points)) > _DISTINCT + len(self.shapes)

    def error(self, other: Sketch) -> float:
        """Return the distance to another sketch, relative to the shorter of the two."""
        if self.shapes != other.shapes:
            return math.inf
        distance = float(np.linalg.norm(self.points - other.points))
        shorter = min(self.length, other.length)
        return distance and (distance / shorter if shorter else math.inf)

    def agrees(self, other: Sketch) -> bool:
        return self.error(other) <= max(self.tolerance, other.tolerance)


@functools.lru_cache(maxsize=1024)
def _places(size: int) -> Array:
    rng = np.random.default_rng(size)
    return np.arange(size) if size <= _POINTS else rng.integers(size, size=_POINTS)


def _sketch(values: Sequence[object]) -> Sketch | None:
    arrays = [v for v in values if isinstance(v, np.ndarray) and v.dtype.kind in "biuf"]
    if len(arrays) < len(values):
        return None
    points: list[Array] = []
    with np.errstate(all="ignore"):
        for flat in (array.ravel() for array in arrays):
            mean_square = np.mean(np.square(flat, dtype=np.float64)) if flat.size else 0.0
            points += [flat[_places(flat.size)], np.array([math.sqrt(mean_square)])]
    # Masked scores, at minus infinity or near it, must not drown out the others.
    joined = np.concatenate(points, dtype=np.float64)
    finite = np.nan_to_num(joined, nan=_NAN, posinf=_INFINITY, neginf=-_INFINITY)
    dtype = arrays[0].dtype
    tolerance = 0 if dtype.kind != "f" else _CLOSE if dtype.itemsize > 2 else _CLOSE_IN_16_BITS
    return Sketch(tuple(array.shape for array in arrays), np.arcsinh(finite), tolerance)


class Sketcher:
    """Runs a model a window at a time, so that memory does not grow with its depth."""

    def __init__(
        self, runtime: Runtime, model: Model, provider: Provider, feeds: Sequence[Values]
    ) -> None:
        self._runtime, self._provider, self._feeds = runtime, provider, feeds
        self._segments, self._facts = Segments(model, ()), concrete_facts(model, feeds[0])
        self._windows = self._segments.windows(self._facts, len(feeds))

    def run(self, given: Sequence[Values] = ()) -> dict[str, Sketch]:
        """Sketch all that runs. Readers get the values in `given`, for each sample, instead."""
        model, index = self._segments.model, self._segments.index
        given = given or [{} for _ in self._feeds]
        types = {value.name: unshaped(value.type) for value in model.feedable}
        for name, array in given[0].items():
            element = self._facts[name].element or ELEMENT_TYPES[array.dtype.name]
            types[name] = ValueFacts(element).type_proto()
        known = [
            {
                n: as_type(v, types[n].tensor_type.elem_type)
                for n, v in (feeds | more).items()
                if n in types
            }
            for feeds, more in zip(self._feeds, given, strict=True)
        ]
        unread = [len(readers) for readers in index.dag.readers]
        found: dict[str, Sketch | None] = {}
        stack, done = self._windows[::-1], 0
        while stack:
            progress.step("pairing tensors by their values", done, len(index.nodes))
            nodes = self._runnable(stack.pop(), known[0])
            names = [
                n for node in nodes for n in index.nodes[node].output if n and n not in given[0]
            ]
            read = dict.fromkeys(value for node in nodes for value in index.dag.reads[node])
            inputs = [index.names[value] for value in read if index.names[value] in known[0]]
            subgraph, meanings = self._segments.build(nodes, names, types, inputs=inputs)
            try:
                with self._runtime.open(subgraph, provider=self._provider) as session:
                    types |= {name: parse_type(session.declared[name][0]) for name in names}
                    for values in known:
                        feeds = {i: values[n] for i, n in meanings.items() if n in values}
                        values |= session.run(feeds, names)
            except RunError:  # what cannot run has no sketch, nor has what follows from it
                for values in known:
                    for name in names:
                        values.pop(name, None)
                if len(nodes) > 1:
                    stack += [nodes[len(nodes) // 2 :], nodes[: len(nodes) // 2]]
                continue
            found |= {name: _sketch([values[name] for values in known]) for name in names}
            for value in (value for node in nodes for value in index.dag.reads[node]):
                unread[value] -= 1
            known = [{n: v for n, v in each.items() if unread[index.ids[n]]} for each in known]
            done += len(nodes)
        return {name: sketch for name, sketch in found.items() if sketch}

    def _runnable(self, nodes: list[int], known: Values) -> list[int]:
        dag, names, found = self._segments.index.dag, self._segments.index.names, dict[int, None]()
        for node in nodes:
            if all(
                dag.producer[value] < 0 or dag.producer[value] in found or names[value] in known
                for value in dag.reads[node]
            ):
                found[node] = None
        return list(found)


def equal_pairs(ours: Mapping[str, Sketch], theirs: Mapping[str, Sketch]) -> dict[str, str]:
    """Return the tensors that agree with exactly one of the other model's, and that one only them."""
    by_shape = defaultdict[object, list[tuple[float, str]]](list)
    for name, sketch in theirs.items():
        if sketch.is_telling:
            by_shape[sketch.shapes].append((_position(sketch), name))
    for line in by_shape.values():
        line.sort()
    twins, claims = {}, defaultdict[str, int](int)
    for name, sketch in ours.items():
        if sketch.is_telling and (line := by_shape[sketch.shapes]):
            at, reach = _position(sketch), sketch.tolerance * sketch.length
            first = bisect_left(line, at - reach, key=lambda entry: entry[0])
            last = bisect_right(line, at + reach, key=lambda entry: entry[0])
            middle = bisect_left(line, at, key=lambda entry: entry[0])
            near = line[
                max(first, middle - _NEIGHBOURS // 2) : min(last, middle + _NEIGHBOURS // 2)
            ]
            agreeing = [other for _, other in near if sketch.agrees(theirs[other])]
            for other in agreeing:
                claims[other] += 1
            if len(agreeing) == 1:
                twins[name] = agreeing[0]
    return {name: twin for name, twin in twins.items() if claims[twin] == 1}


def _position(sketch: Sketch) -> float:
    """Project a sketch on a fixed direction, which brings no two further apart."""
    return float(sketch.points @ _direction(len(sketch.points)))


@functools.cache
def _direction(size: int) -> Array:
    vector = np.random.default_rng(size).standard_normal(size)
    return vector / np.linalg.norm(vector)
