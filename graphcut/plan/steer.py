"""The order in which onnxruntime runs a graph, and how to make it run another.

It takes the unread nodes from last to first, and before each its producers, also from last to
first. Pins are unread nodes at the end of the file; fused nodes are numbered after even those.
"""

from __future__ import annotations

from collections.abc import Callable, Collection, Sequence

from graphcut.plan.dag import Dag, invert, post_order, ranks, stable_order


class Runner:
    """onnxruntime's default order, for one numbering of the nodes."""

    def __init__(self, dag: Dag, number: Sequence[int] | None = None) -> None:
        """Numbers from `len(dag)` up are those of nodes that an optimisation made."""
        key = (number or range(len(dag))).__getitem__
        self._visit = [sorted(set(sources), key=key, reverse=True) for sources in dag.sources]
        leaves = sorted(dag.leaves(), key=key, reverse=True)
        self._made = [leaf for leaf in leaves if key(leaf) >= len(dag)]
        self._leaves = leaves

    def order(self, pins: Sequence[int] = ()) -> list[int]:
        pinned = set(pins) if self._made else ()
        first = [leaf for leaf in self._made if leaf not in pinned]
        return post_order([*first, *pins, *self._leaves], self._visit)


def file_order(dag: Dag, wanted: Sequence[int]) -> list[int]:
    """Return a valid order for the file under which onnxruntime comes closest to `wanted`."""
    return stable_order(invert(dag.preds, len(dag)), wanted)[::-1]


def numberings(dag: Dag, wanted: Sequence[int], made: Collection[int]) -> list[list[int]]:
    """Return the numbers that nodes may get, as the order of those `made` cannot be known."""
    number, rank = ranks(file_order(dag, wanted)), ranks(wanted)
    size = len(dag)
    return [
        [
            size + (rank[n] if up else size - rank[n]) if n in made else number[n]
            for n in range(size)
        ]
        for up in ([True, False] if made else [True])
    ]


def fewest_pins(pins: list[int], good: Callable[[list[int]], bool], tries: int) -> list[int]:
    """Drop runs of pins, long runs first, for as long as the rest is `good`."""
    length = len(pins)
    while length and tries > 0:
        at = len(pins)
        while at > 0 and tries > 0:
            start = max(at - length, 0)
            rest = pins[:start] + pins[at:]
            tries -= 1
            if good(rest):
                pins = rest
            at = start
        length //= 2
    return pins
