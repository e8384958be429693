"""What a sample costs, by a count of work: the same models always get the same samples.

A unit of work is one element read or written, or as many multiply-adds as take that long.
"""

from __future__ import annotations

import math
import statistics
from collections.abc import Collection, Iterator, Mapping, Sequence
from typing import NamedTuple

from graphcut.analysis.costs import operation_count
from graphcut.analysis.infer import concrete_facts
from graphcut.inputs.generate import Generator
from graphcut.inputs.sizes import PLANNING
from graphcut.ir import walk
from graphcut.ir.facts import Facts
from graphcut.ir.model import Model
from graphcut.ir.ops import op_of
from graphcut.ir.proto import pb
from graphcut.ir.values import UNKNOWN
from graphcut.ort.machine import machine_memory

#: Fixed overheads, in units of work: of a call to the child, of a node, of an input or output.
_CALL, _NODE, _VALUE = 5e5, 5e3, 5e4
#: The work of loading a node, and of inferring its shapes; loading a weight takes 1 for each byte.
_LOAD, _INFER = 6e4, 6e4
#: Shapes are not inferred for a model with more nodes, as that would take longer than the runs.
_MOST_NODES = 20_000
#: The assumed work for each element of a weight whose other operand has a data-dependent size.
_APPLICATIONS = 1000 / 24

#: The budget for trials, as a share of the work of one load and the ordinary samples. It adds
#: about a third to a check's time, as the rest of the check does that work four times.
_SHARE = 0.65
#: The share for a model with a dynamic batch, whose ordinary samples are cheaper.
_SHARE_IF_BATCHED = 1.7
#: The budget for a tiny model: about a third of the time that a check takes to start.
_BASE_WORK = 1.5e8
#: The most that one trial may take of the remaining budget; more at the model's longest input.
_LARGEST_SHARE, _SHARE_AT_LIMIT = 0.75, 1.35
#: Memory limits for trials: bytes of all results, and elements of one tensor. Three times what
#: the ordinary samples need is allowed too.
_BASE_BYTES, _BASE_ELEMENTS = 1 << 25, 1 << 22
#: The share of a run's work that is charged if the reference rejects it, which it does early.
_REJECTED = 0.1
#: Where sizes depend on data, results this many times larger than expected show a costly sample.
_OUTLIER = 3
#: A run holds several tensors as large as its largest, and needs about this much memory for each
#: element of that.
_BYTES_PER_ELEMENT = 48


class Cost(NamedTuple):
    work: float
    #: The elements of the largest tensor.
    largest: float


class CostModel:
    """Infers shapes at a few sizes, and scales from the nearest of them."""

    def __init__(self, model: Model, generator: Generator, outputs: Collection[str]) -> None:
        self._model, self._generator = model, generator
        self._nodes = sum(1 for _ in walk.all_nodes(model.proto))
        self._overhead = _CALL + self._nodes * _NODE + (len(outputs) + len(model.inputs)) * _VALUE
        free = set(generator.sizes.free)
        self._dynamic = [n for n, dims in generator.sizes.dims.items() if not free.isdisjoint(dims)]
        self._weights = model.weight_bytes()
        #: The weights that a run reads, whatever the size of its inputs.
        self._read = 0.0
        self._known: list[tuple[Mapping[str, int], Cost]] = []
        #: Whether a product or convolution has a size that depends on the values of the inputs.
        self.data_dependent = False
        #: The work of loading the model, and of one inference.
        self.load = self._weights + self._nodes * _LOAD
        self.inference = self._nodes * _INFER

    def growth(self, start: Mapping[str, int], sizes: Mapping[str, int]) -> float:
        """Return by what factor the input that grows most is larger at `sizes`."""
        table = self._generator.sizes
        ratios = (
            math.prod(table.shape(name, sizes)) / max(math.prod(table.shape(name, start)), 1)
            for name in self._dynamic
        )
        return max(ratios, default=1.0)

    def covers(self, sizes: Mapping[str, int]) -> bool:
        """Say whether `sizes` are near enough to an inferred size to extrapolate linearly."""
        return any(all(sizes[n] <= known[n] for n in sizes) for known, _ in self._known)

    def scaled(self, sizes: Mapping[str, int]) -> Cost:
        """Return the cost, if it grows as the inputs do."""
        above = [pair for pair in self._known if all(sizes[n] <= pair[0][n] for n in sizes)]
        costs = []
        for known, cost in above or self._known[:1]:
            growth = self.growth(known, sizes)
            work = self._overhead + self._read + cost.work * growth
            costs.append(Cost(work, cost.largest * growth))
        return min(costs)

    def infer(self, sizes: Mapping[str, int]) -> None:
        """Count the work at `sizes`, for `scaled` to start from."""
        largest = self._generator.sizes.largest(sizes)
        if self._nodes > _MOST_NODES:
            work = self._nodes * largest + self._weights * _APPLICATIONS
            self._known.append((sizes, Cost(work, largest)))
            return
        weight_names, self._read = set(walk.weight_names(self._model.graph)), 0
        work, values = 0.0, self._generator.values(sizes, PLANNING, hollow=True)
        inferred = concrete_facts(self._model, values, shape_only=self._generator.plain_floats)
        for node, facts in nodes_with_facts(self._model, inferred):
            names = () if op_of(node).lookup else weight_names.intersection(node.input)
            self._read += (
                read := sum(math.prod(facts[n].shape or ()) for n in names if n in facts)
            )
            if (shape := facts.get(walk.first_output(node), UNKNOWN).shape) is not None:
                work += (count := max(operation_count(node, facts) - read, 0))
                largest = max(largest, min(math.prod(shape), int(count)))
            elif op_of(node).cost:
                self.data_dependent = True
                weights = (facts.get(name, UNKNOWN).shape or () for name in node.input[1:])
                work += largest + sum(map(math.prod, weights)) * _APPLICATIONS
            else:
                work += largest
        self._known.append((sizes, Cost(work, largest)))


class Budget:
    """The work and the memory that a check may spend on trials."""

    def __init__(
        self, costs: CostModel, ordinary: Sequence[tuple[Mapping[str, int], int]], batched: bool
    ) -> None:
        """`ordinary` has the sizes and the bytes of each ordinary sample, the smallest first."""
        self._costs, (self._small, self._small_bytes) = costs, ordinary[0]
        costs.infer({name: max(sizes[name] for sizes, _ in ordinary) for name in self._small})
        usual = [costs.scaled(sizes) for sizes, _ in ordinary]
        #: What is left.
        self.work = _BASE_WORK + _SHARE * costs.load
        self.work += (_SHARE_IF_BATCHED if batched else _SHARE) * sum(cost.work for cost in usual)
        self.work -= costs.inference / 2  # inference runs once, and work is counted for two models
        self.bytes = max(_BASE_BYTES, 3 * sum(size for _, size in ordinary))
        self._start = self.work
        self._typical = statistics.median(size for _, size in ordinary)
        self._rate = statistics.median(n / costs.growth(self._small, s) for s, n in ordinary)
        self._elements = max(_BASE_ELEMENTS, 3 * max(cost.largest for cost in usual))

    def price(self, sizes: Mapping[str, int], at_limit: bool = False) -> float | None:
        """Return the work of a run at `sizes`, unless it is more than can be spared."""
        costs = self._costs

        def price() -> float | None:
            cost, held = costs.scaled(sizes), self._small_bytes * costs.growth(self._small, sizes)
            share = 1 if sizes == self._small else _LARGEST_SHARE
            fits = cost.largest <= self._elements and held <= share * self.bytes
            share = _SHARE_AT_LIMIT if at_limit else share
            return cost.work if fits and cost.work <= share * self.work else None

        if price() and not costs.covers(sizes):
            costs.infer(sizes)
            self.work -= costs.inference / 2
        return price()

    def fits_in_memory(self, sizes: Mapping[str, int]) -> bool:
        self._costs.infer(sizes)
        return self._costs.scaled(sizes).largest * _BYTES_PER_ELEMENT <= machine_memory()

    def overrun(self, sizes: Mapping[str, int], held: int) -> float:
        """Return how many times its price a sample of `held` bytes has cost.

        A speech model may stretch a few unusual tokens into a long sound, which no count foresees.
        """
        expected = max(self._typical, self._rate * self._costs.growth(self._small, sizes), 1)
        return held / expected if self._costs.data_dependent and held > _OUTLIER * expected else 1

    def charge_discarded(self, sizes: Mapping[str, int], overrun: float) -> None:
        """Charge for an ordinary sample that cost too much, but leave room for small trials."""
        self.work -= min(overrun * self._costs.scaled(sizes).work, _LARGEST_SHARE * self.work)

    def charge_rejected(self, work: float, crashed: bool) -> None:
        self.work -= work * _REJECTED + self._costs.load * crashed

    def extend(self) -> None:
        """Raise the budget, to search for inputs that reach untested branches."""
        self.work = max(self.work, self._start / 4)


def nodes_with_facts(model: Model, facts: Facts) -> Iterator[tuple[pb.NodeProto, Facts]]:
    """Yield each node that may run, at any depth, with the facts of its scope."""
    queue = [(model.index, facts)]
    for index, known in queue:
        for number, node in enumerate(index.nodes):
            yield node, known
            if known.inner:
                queue += model.inside(index, number, known)
