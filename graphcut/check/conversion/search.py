"""Finding the worst of many layers with few runs, and the fewest to restore. Layers are numbers.

The harm of a set of layers is the squared error that they alone cause at the outputs. Rounding
errors are nearly independent, so harms add up: the harm of a group less that of a part is the
harm of the rest.
"""

from __future__ import annotations

import itertools
import math
import re
import statistics
from bisect import bisect_left
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass

from graphcut.analysis.scopes import Scope, outline
from graphcut.ir.proto import pb

#: About how many modules the layers are divided into, and the most groups measured at the start.
_MODULES, _GROUPS = 16, 8
#: Layers whose own squared error is this many times the median are measured as a group of their
#: own. Priors are clipped to this factor around the median.
_SUSPECT = 100.0
#: A group with this share of all harm may hide one bad layer, whatever the priors say.
_DOMINANT = 0.35
#: Above this share of its group's harm, subtracting a part is too inexact, so the rest is measured.
_EXPLAINS = 0.8
#: Single layers are dropped from a repair until this many have proved needed.
_PRUNING_MISSES = 6


@dataclass(frozen=True)
class _Group:
    members: list[int]
    harm: float
    #: How many of its likeliest layers have been measured alone, and did not explain it.
    misses: int = 0


class HarmSearch:
    def __init__(
        self,
        errors: Sequence[float],
        modules: Sequence[Hashable],
        kinds: Sequence[Hashable],
        harm: Callable[[Sequence[int]], float],
    ) -> None:
        """`errors` are the layers' own. Layers of one kind have the same place in their modules."""
        self._harm, self._kinds = harm, kinds
        median = statistics.median_low([e * e for e in errors if 0 < e < math.inf] or [1.0])
        self._prior = [min(max(e * e, median / _SUSPECT), median * _SUSPECT) for e in errors]
        #: The harm of each layer that was measured alone.
        self.alone: dict[int, float] = {}
        self.runs = 0
        self._groups: list[_Group] = []
        #: For each kind, log(measured / estimated harm) of its layers. It corrects the others' priors.
        self._surprises: dict[Hashable, list[float]] = {}
        suspects = {n for n, prior in enumerate(self._prior) if prior >= median * _SUSPECT}
        rest = [n for n in range(len(errors)) if n not in suspects]
        for members in filter(None, [sorted(suspects), *_bins(rest, modules)]):
            self._measure(members)

    def _measure(self, members: list[int], misses: int = 0) -> float:
        self.runs += 1
        harm = self._harm(members)
        if len(members) == 1:
            self.alone[members[0]] = harm
        else:
            self._groups.append(_Group(members, harm, misses))
        return harm

    def _weight(self, layer: int) -> float:
        surprises = self._surprises.get(self._kinds[layer], [])
        return self._prior[layer] * math.exp(sum(surprises) / max(len(surprises), 1))

    def _estimates(self, group: _Group) -> dict[int, float]:
        weights = {layer: self._weight(layer) for layer in group.members}
        total = sum(weights.values())
        return {layer: group.harm * (weight / total) for layer, weight in weights.items()}

    def order(self, costs: Sequence[float] | None = None) -> list[int]:
        """Return all layers by falling harm, measured or estimated, or by harm for each cost."""
        harms = self.alone | {n: h for g in self._groups for n, h in self._estimates(g).items()}
        return sorted(harms, key=lambda n: (-harms[n] / (costs[n] if costs else 1), n))

    def refine(self, runs: int) -> None:
        """Measure the likeliest layers until there have been `runs` runs.

        Up to as many again go to groups that may hide a layer worse than any found.
        """
        while self._groups:
            worst = max(self._groups, key=lambda group: group.harm)
            found = max(self.alone.values(), default=0.0)
            total = sum(self.alone.values()) + sum(group.harm for group in self._groups)
            hides = math.isinf(worst.harm) or worst.harm > max(found, _DOMINANT * total)
            if hides and self.runs < 2 * runs:
                self._divide(worst, halve=worst.misses > 0)
            elif self.runs < runs:
                likeliest = max(self._groups, key=lambda g: max(self._estimates(g).values()))
                self._divide(likeliest, halve=False)
            else:
                return

    def _divide(self, group: _Group, halve: bool) -> None:
        self._groups.remove(group)
        members = sorted(group.members, key=lambda layer: -self._weight(layer))
        cut = max(len(members) // 2, 1) if halve else 1
        part, rest = members[:cut], members[cut:]
        share = self._prior[part[0]] / sum(self._prior[layer] for layer in members)
        harm = self._measure(part, group.misses)
        if cut == 1 and 0 < harm < math.inf and 0 < group.harm < math.inf:
            surprise = math.log(min(harm / group.harm, 1) / share)
            self._surprises.setdefault(self._kinds[part[0]], []).append(surprise)
        if not rest:
            return
        if math.isfinite(group.harm) and harm <= _EXPLAINS * group.harm:
            self._groups.append(_Group(rest, group.harm - harm, group.misses + 1))
        elif math.isfinite(self._measure(rest) + harm) and math.isinf(group.harm):
            self._blame_together(sorted(members))

    def _blame_together(self, members: list[int]) -> None:
        """Some layers give a NaN or an infinity only together. Blame the last of the first such set."""

        def fails(count: int) -> bool:
            self.runs += 1
            return math.isinf(self._harm(members[: count + 1]))

        last = members[bisect_left(range(len(members) - 1), True, key=fails)]
        self.alone[last] = math.inf
        others = (([n for n in g.members if n != last], g) for g in self._groups)
        self._groups = [_Group(kept, group.harm, group.misses) for kept, group in others if kept]


def search_layers(
    nodes: Sequence[pb.NodeProto],
    scopes: Sequence[Scope],
    errors: Sequence[float],
    harm: Callable[[Sequence[int]], float],
    runs: int,
) -> HarmSearch:
    """Rank layers, each given by its main node, its scope and its own error, in about `runs` runs."""
    modules = outline(scopes, _MODULES)
    kinds = [
        (re.sub(r"\d+", "", "/".join(scope)), node.op_type)
        for node, scope in zip(nodes, scopes, strict=True)
    ]
    search = HarmSearch(errors, [modules[scope] for scope in scopes], kinds, harm)
    search.refine(runs)
    return search


def _bins(layers: list[int], modules: Sequence[Hashable]) -> list[list[int]]:
    """Divide layers into a few even groups, along their modules where those are small enough."""
    if len(layers) <= _GROUPS:
        return [[layer] for layer in layers]
    size = math.ceil(len(layers) / min(math.isqrt(len(layers)), _GROUPS))
    by_module: dict[Hashable, list[int]] = {}
    for layer in layers:
        by_module.setdefault(modules[layer], []).append(layer)
    bins: list[list[int]] = [[]]
    for members in by_module.values():
        pieces = max(round(len(members) / size), 1)
        ends = [len(members) * piece // pieces for piece in range(pieces + 1)]
        for start, end in itertools.pairwise(ends):
            if len(bins[-1]) + (end - start) / 2 > size:
                bins.append([])
            bins[-1] += members[start:end]
    return bins


def fewest(
    order: list[int], passes: Callable[[list[int]], bool], fails: int, keep: int = 0
) -> list[int]:
    """Return few layers that pass, given that all of `order` do and its first `fails` do not.

    The first `keep` stay in any case.
    """
    counts = range(fails + 1, len(order))
    count = fails + 1 + bisect_left(counts, True, key=lambda count: passes(order[:count]))
    *kept, last = order[:count]
    # The last layer may be enough with far fewer of those before it, so drop them in halves.
    size = (len(kept) - keep) // 2
    while size > 1:
        if passes([*kept[:-size], last]):
            del kept[-size:]
        size //= 2
    misses = 0
    for layer in kept[keep:][::-1]:
        if passes([*(other for other in kept if other != layer), last]):
            kept.remove(layer)
        elif (misses := misses + 1) == _PRUNING_MISSES:
            break
    return [*kept, last]
