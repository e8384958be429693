"""Choosing parts by size: a number of balanced ones, or the fewest that fit a budget."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from typing import Literal

from graphcut.analysis.chain import build_chain, part_bytes, side_of
from graphcut.errors import InputError
from graphcut.ir.model import Model
from graphcut.measure.probe import Probe
from graphcut.measure.process import part_cost
from graphcut.passes.keep_best import History, keep_best
from graphcut.passes.memory.weights.plain import has_data_file, stored_as
from graphcut.passes.pipeline import PassContext
from graphcut.passes.split.cut import Choice, Split
from graphcut.passes.split.qdq import QdqGroups
from graphcut.plan.partition.balance import Balancer, Chain
from graphcut.plan.partition.labels import COPIED, Partition
from graphcut.storage.write import Storage
from graphcut.units import count, show_size

Balance = Literal["memory", "time"]
MAX_PARTS = 512
#: How often a plan is tightened. Each round loads and runs every part.
_TIGHTENINGS = 10
#: A shorter part rarely sheds its full share of the excess. Charging more saves rounds.
_OVERCHARGE = 1.25
#: Loading may hold inline weights this many times. Below this size, a process's pages do not show that.
_LOADED, _MEASURABLE = 2.2, 1 << 20


class _NoRoomError(InputError):
    """No split meets the budget."""


@dataclass(frozen=True)
class _Tried:
    cuts: list[int]
    split: Split
    #: Weights, inputs and peak of each part: measured where it ran, or else estimated.
    needs: list[int]


@dataclass(frozen=True)
class BySize:
    parts: int | None = None
    budget: int | None = None
    balance: Balance = "memory"
    #: How the parts' weights will be written.
    storage: Storage = "keep"
    #: The command that fits this model at these sizes.
    fit_command: str = "graphcut fit"

    def split(self, model: Model, context: PassContext, cut: Callable[[Choice], Split]) -> Split:
        facts = context.probe.sized(model)
        if unknown := sum(facts[name].size is None for name in model.index.names):
            context.warn(f"the size of {count(unknown, 'tensor')} is unknown, and was guessed")
        chain = build_chain(model, model.constant_nodes(), facts)
        most = min(len(chain.order), MAX_PARTS)
        if not most or (self.parts is not None and not 1 <= self.parts <= most):
            raise InputError(
                f"cannot make {count(self.parts or 1, 'part')}: the limit is {MAX_PARTS}, and the "
                f"model has {count(len(chain.order), 'node')} that are not constants"
            )
        if self.balance == "time":
            chain = replace(chain, seconds=context.probe.times(model))
        balancer = Balancer(chain, side_of(model, chain.order))
        if self.budget is None:
            return cut(_regrouped(model, _choice(chain, balancer.by_count(self.parts or 1))))

        def measure(cuts: list[int]) -> _Tried:
            split = _measured(
                cut(_choice(chain, cuts)), context.probe, self.budget or 0, self.storage
            )
            needs = [p.measured_bytes or part_bytes(p.model, facts) for p in split.parts]
            return _Tried(cuts, split, needs)

        try:
            split = _within(self.budget, model, chain, balancer, measure)
        except _NoRoomError as error:
            from graphcut.passes.split.fit_hint import fit_hint

            hint = fit_hint(model, context.probe, self.budget, self.fit_command)
            raise InputError(f"{error}{hint}") from None
        moved = sum(has_data_file(part.model) for part in split.parts)
        if moved and self.storage == "keep" and not has_data_file(model):
            context.warn(
                f"the weights of {count(moved, 'part')} are in a data file, as loading would "
                "hold inline ones twice"
            )
        return split


def _within(
    budget: int,
    model: Model,
    chain: Chain,
    balancer: Balancer,
    measure: Callable[[list[int]], _Tried],
) -> Split:
    """Return the fewest parts that fit. A session may need more than planned: tighten and retry."""
    alone = [next(balancer.memory(place)) for place in range(len(chain.order))]

    def refuse(place: int, needed: int, how: str) -> InputError:
        return _NoRoomError(
            f"the node {model.index.label(chain.order[place])} cannot fit in {show_size(budget)} "
            f"with its weights, inputs and outputs\nthe least budget that would do is {needed} "
            f"bytes ({show_size(needed)}), as {how}"
        )

    if max(alone) > budget:
        raise refuse(alone.index(max(alone)), max(alone), "estimated")
    extra = [0.0] * len(alone)

    def tighter(history: History[_Tried]) -> Iterator[list[int]]:
        for _ in range(_TIGHTENINGS):
            tried = history.last or history.best
            spans = zip(itertools.pairwise(tried.cuts), tried.needs, strict=True)
            over = [(start, end, needed) for (start, end), needed in spans if needed > budget]
            if not any(end - start > 1 for start, end, _ in over):
                return
            for start, end, needed in over:
                # Which nodes cause the excess is not known, so each is charged its share.
                excess = needed - balancer.load(start, end) - sum(extra[start:end])
                share = max(excess, 0) * _OVERCHARGE / (end - start)
                extra[start:end] = [old + share for old in extra[start:end]]
            yield balancer.by_budget(budget, extra)

    first = measure(balancer.by_budget(budget, extra))
    best = keep_best(first, tighter, measure, lambda new, old: max(new.needs) < max(old.needs))
    if (needed := max(best.needs)) <= budget:
        return best.split
    worst = best.needs.index(needed)
    start, end = best.cuts[worst : worst + 2]
    how = "measured" if best.split.parts[worst].measured_bytes else "estimated"
    if end - start == 1:
        raise refuse(start, needed, how)
    raise _NoRoomError(
        f"no split was found whose parts all fit in {show_size(budget)}\nthe best had a part of "
        f"{needed} bytes ({show_size(needed)}), as {how}; try --mem-efficient, or a larger budget"
    )


def _measured(split: Split, probe: Probe, budget: int, storage: Storage) -> Split:
    """Run the parts in turn, and note what each needs: by its tensors, or in a process as `run` has it."""
    parts = []
    for part in split.parts:
        model, facts = stored_as(part.model, storage), probe.sized(part.model, ())
        inputs = sum(facts[value.name].size or 0 for value in model.inputs)
        weighty = model.weight_bytes() >= _MEASURABLE
        if weighty and storage == "keep" and inputs + _LOADED * model.weight_bytes() > budget:
            model = stored_as(model, "external")
        seen = probe.observe(model, run=True) if probe.may_measure else None
        needed = None
        if seen and seen.measured:
            weights = max(model.weight_bytes(), seen.ran.weight_bytes())  # folding may add
            needed = weights + inputs + seen.measured.peak
            if weighty and needed <= budget:
                needed = max(needed, inputs + (part_cost(probe, model) or 0))
        probe = probe.after(seen.outputs) if seen else probe
        parts.append(replace(part, model=model, measured_bytes=needed))
    return replace(split, parts=parts)


def _regrouped(model: Model, choice: Choice) -> Choice:
    """Move the cuts to between Q and DQ, unless that would leave a part empty."""
    before = choice.partition.part_of
    after = QdqGroups(model, [part == COPIED for part in before]).regroup(before)
    if not set(after).issuperset(before):
        return choice
    return replace(choice, partition=replace(choice.partition, part_of=after))


def _choice(chain: Chain, cuts: list[int]) -> Choice:
    part_of = [COPIED] * len(chain.dag)
    for part, (start, end) in enumerate(itertools.pairwise(cuts)):
        for node in chain.order[start:end]:
            part_of[node] = part
    parts = range(len(cuts) - 1)
    return Choice(
        Partition(part_of, list(parts)),
        [f"part.{part}" for part in parts],
        [parts[-1]] * len(part_of),
    )
