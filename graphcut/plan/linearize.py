"""A graph as a chain of blocks: the cut points of an order, which few values cross."""

from __future__ import annotations

import itertools
from collections.abc import Collection, Sequence

from graphcut.plan.dag import Dag

#: The most values that may cross a cut point, tried in turn: narrow cuts are cheap to send.
CUT_WIDTHS = (1, 2, 4)
#: A value with more readers than this, over half the graph, is shared by the layers like a mask.
_SHARED_READERS = 3


def spans(dag: Dag, order: Sequence[int]) -> dict[int, tuple[int, int]]:
    """Return the places of the writer and the last reader of each value within `order`."""
    found: dict[int, tuple[int, int]] = {}
    for place, node in enumerate(order):
        found |= {value: (found[value][0], place) for value in dag.reads[node] if value in found}
        found |= dict.fromkeys(dag.writes[node], (place, place))
    return found


def side_values(
    dag: Dag, order: Sequence[int], seeds: Collection[int], inputs: Collection[int]
) -> set[int]:
    """Return masks and shapes. Every layer reads them, so the search for cut points ignores them.

    They are `seeds` (shapes and masks), what follows from those and from weights alone, and what
    many nodes read across half the graph. `inputs` are the values that the main data comes from.
    """
    main = set(inputs).difference(seeds)
    for node in order:
        if not main.isdisjoint(dag.reads[node]):
            main.update(value for value in dag.writes[node] if value not in seeds)
    return {
        value
        for value, (first, last) in spans(dag, order).items()
        if value not in main
        or (len(dag.readers[value]) > _SHARED_READERS and 2 * (last - first) > len(order))
    }


def handed_on(dag: Dag, order: Sequence[int], amount: Sequence[int]) -> list[int]:
    """Return, for each place from 0 to the end, the `amount` of the values that pass it."""
    change = [0] * (len(order) + 2)
    for value, (first, last) in spans(dag, order).items():
        change[first + 1] += amount[value]
        change[last + 1] -= amount[value]
    return list(itertools.accumulate(change))[:-1]


def linearize(dag: Dag, order: Sequence[int], side: Collection[int], width: int = 1) -> list[int]:
    """Return the places, 0 and the end among them, that at most `width` main values pass."""
    passing = handed_on(dag, order, [value not in side for value in range(dag.values)])
    return [place for place, number in enumerate(passing) if number <= width]


def thin(places: Sequence[int], load: Sequence[float], cost: Sequence[int], most: int) -> list[int]:
    """Keep about `most` places, spread evenly by `load` so far: of each stretch, the cheapest."""
    if len(places) <= most:
        return list(places)
    step = (load[places[-1]] or 1) / most
    stretches = itertools.groupby(places[1:-1], key=lambda place: load[place] // step)
    return [
        places[0],
        *(min(stretch, key=cost.__getitem__) for _, stretch in stretches),
        places[-1],
    ]
