"""What holds of the values that enter and leave the bodies of If, Loop and Scan."""

from __future__ import annotations

from collections.abc import Sequence

from graphcut.analysis.node_facts import without_shape
from graphcut.ir import dims as d
from graphcut.ir import walk
from graphcut.ir.dims import Dim
from graphcut.ir.proto import pb
from graphcut.ir.values import ValueFacts, facts_of

_T = pb.TensorProto


def either(one: ValueFacts, other: ValueFacts) -> ValueFacts:
    """Return what holds of a value that is one of two."""
    if one == other:
        return one
    if one.empty or other.empty:
        return other if one.empty else one
    if one.dims is not None and other.dims is not None and len(one.dims) == len(other.dims):
        pairs = zip(one.dims, other.dims, strict=True)
        return ValueFacts(one.element, tuple(a if a == b else None for a, b in pairs))
    optional = other.other and other.type_proto().HasField("optional_type")
    return without_shape(one if one.typed and not optional else other)


class Iteration:
    """A Loop or a Scan. Its body reads `before`, the state and `after`, in that order."""

    def __init__(self, node: pb.NodeProto, given: Sequence[ValueFacts], body: pb.GraphProto):
        self._node, self._given, self._body = node, given, body
        self.is_loop = node.op_type == "Loop"
        self.before: list[ValueFacts] = []
        self.after: list[ValueFacts] = []
        self._length: Dim = None
        if self.is_loop:
            # The condition keeps the shape that it is given, which may be [1].
            counter = facts_of(body.input[0].type).dims or ()
            going = given[1].dims if node.input[1] else facts_of(body.input[1].type).dims or ()
            self.before = [ValueFacts(_T.INT64, counter), ValueFacts(_T.BOOL, going)]
            self.initial = list(given[2:])
            return
        count = len(given) - walk.attribute(node, "num_scan_inputs", 0)
        self.initial = list(given[:count])
        axes = walk.attribute(node, "scan_input_axes") or [0] * len(given)
        for fact, axis in zip(given[count:], axes, strict=False):
            dims = list(fact.dims or ())
            if dims:
                self._length = d.equal(self._length, dims.pop(axis % len(dims)))
            self.after.append(ValueFacts(fact.element, tuple(dims) if fact.dims else None))

    def first_trip(self) -> list[ValueFacts]:
        pairs = zip(self.before, (0, True), strict=False)
        counters = [f._replace(content=(v,)) if f.shape in ((), (1,)) else f for f, v in pairs]
        return [*counters, *self.initial, *self.after]

    def any_trip(self, state: Sequence[ValueFacts]) -> list[ValueFacts]:
        """Return the body's inputs. A Loop's body runs only while its condition is true."""
        return [*self.before[:1], *self.first_trip()[1 : len(self.before)], *state, *self.after]

    def widened(
        self, state: Sequence[ValueFacts], returned: Sequence[ValueFacts]
    ) -> list[ValueFacts]:
        """Return what holds of the state both before and after a trip."""
        return [either(a, b) for a, b in zip(state, returned[self.is_loop :], strict=False)]

    def outputs(
        self, state: Sequence[ValueFacts], returned: Sequence[ValueFacts]
    ) -> list[ValueFacts]:
        """Return the node's outputs, from the invariant state and what the body then returns."""
        first, results = self.is_loop + len(state), list(state)
        length, runs = self._trips(returned[0]) if self.is_loop else (self._length, True)
        axes = walk.attribute(self._node, "scan_output_axes") or [0] * len(returned)
        for fact, value, axis in zip(
            returned[first:], self._body.output[first:], axes, strict=False
        ):
            if not runs:  # with no trip, onnxruntime takes the shape from the body's declaration
                declared = facts_of(value.type)
                sizes = declared.dims and tuple(
                    n if isinstance(n, int) else 0 for n in declared.dims
                )
                fact = either(fact, declared._replace(dims=sizes))
            dims = None if fact.dims is None else list(fact.dims)
            if dims is not None:
                dims.insert(axis % (len(dims) + 1), length)
            results.append(ValueFacts(fact.element, None if dims is None else tuple(dims)))
        return results

    def _trips(self, goes_on: ValueFacts) -> tuple[Dim, bool]:
        """Return a Loop's number of trips, and whether it is proved to make at least one."""
        limit, condition = self._given[:2]
        most = limit.content[0] if limit.content else None
        starts = not self._node.input[1] or condition.content == (True,)
        runs = starts and (not self._node.input[0] or d.at_least(most, 1))
        return d.maximum(most, 0) if starts and goes_on.content == (True,) else None, runs
