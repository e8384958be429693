"""What a tiling rule is given, and what it answers."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Literal, NamedTuple

from graphcut.ir.dims import Dim
from graphcut.ir.proto import pb
from graphcut.ir.values import ValueFacts
from graphcut.ir.walk import has_input
from graphcut.plan.chunk.halo import POINTWISE, Halo


class Reduction(NamedTuple):
    """A reduction across the sliced axis. Each slice gives a part, and the parts are combined."""

    axes: tuple[int, ...]
    keep: bool = True
    #: The ops that make a part, and that combine the parts.
    part: str = "ReduceSum"
    combine: str = "ReduceSum"
    #: What follows: dividing by the count, a square root, or normalising the input itself.
    then: Literal["", "mean", "root", "normalise"] = ""


@dataclass(frozen=True)
class Tiling:
    """One axis along which a node can be computed in slices."""

    #: The sliced axis of each input, by position. The other inputs are read whole.
    inputs: Mapping[int, int]
    #: The sliced axis of each output, by position. A plain reduction has none.
    outputs: Mapping[int, int]
    halo: Halo = POINTWISE
    #: The position of an operand that gives the output's shape, and must give a slice's.
    target: int | None = None
    reduction: Reduction | None = None
    #: Some values make it fail, so it must not see the wrong ones at the edge of a window.
    may_fail: bool = False
    #: It is an attention with a causal mask, which a slice of queries needs written out.
    causal: bool = False
    #: It holds only where the output is `halo.up` times as long as the input, which is not proved.
    guarded: bool = False
    #: It is a convolution that pads with zeros, and these are its `pads`, for all spatial axes.
    pads: tuple[int, ...] | None = None
    #: Its padding depends on the input's length modulo the stride.
    phased: bool = False


class Site(NamedTuple):
    """A node, with what holds for all inputs of the model. The ranks of its outputs are known."""

    node: pb.NodeProto
    given: Sequence[ValueFacts]
    results: Sequence[ValueFacts]
    opset: int

    @property
    def rank(self) -> int:
        return len(self.results[0].dims or ())

    def dims(self, position: int) -> tuple[Dim, ...]:
        """Return the shape of an input. With an unknown rank, the node has no tiling."""
        if (dims := self.given[position].dims) is None:
            raise ValueError("unknown rank")
        return dims

    def has(self, position: int) -> bool:
        return has_input(self.node, position)

    def all_outputs(self, axis: int) -> dict[int, int]:
        return {position: axis for position, name in enumerate(self.node.output) if name}


TileRule = Callable[[Site], Iterable[Tiling]]
