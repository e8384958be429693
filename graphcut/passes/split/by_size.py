"""Choosing parts by size: a number of balanced ones, or the fewest that fit a budget."""

from __future__ import annotations

import itertools
from dataclasses import dataclass, replace
from typing import Literal

from graphcut.analysis.chain import build_chain, part_bytes, side_of
from graphcut.errors import InputError
from graphcut.ir import walk
from graphcut.ir.carve import Carver
from graphcut.ir.proto import pb
from graphcut.passes.pipeline import Work
from graphcut.passes.split.cut import Choice
from graphcut.plan.partition.balance import Balancer, Chain
from graphcut.plan.partition.labels import COPIED, Partition, members
from graphcut.units import count, show_size

Balance = Literal["memory", "time"]
MAX_PARTS = 512
_TIGHTENINGS = 4


@dataclass(frozen=True)
class BySize:
    parts: int | None = None
    budget: int | None = None
    balance: Balance = "memory"

    def choose(self, work: Work, constant: list[bool]) -> Choice:
        model = work.model
        index = model.index
        facts = work.probe.sized(index.names)
        if unknown := sum(facts[name].size is None for name in index.names):
            work.warn(f"the size of {count(unknown, 'tensor')} is unknown, and was guessed")
        chain = build_chain(model, constant, facts)
        most = min(len(chain.order), MAX_PARTS)
        if not most or (self.parts is not None and not 1 <= self.parts <= most):
            raise InputError(
                f"cannot make {count(self.parts or 1, 'part')}: the limit is {MAX_PARTS}, and the "
                f"model has {count(len(chain.order), 'node')} that are not constants"
            )
        if self.balance == "time":
            firsts = [walk.first_output(node) for node in index.nodes]
            chain = replace(chain, seconds=work.probe.times(firsts))
        balancer = Balancer(chain, side_of(model, chain.order))
        if self.budget is None:
            return _choice(chain, balancer.by_count(self.parts or 1))
        return self._fit(work, chain, balancer, self.budget)

    @staticmethod
    def _fit(work: Work, chain: Chain, balancer: Balancer, budget: int) -> Choice:
        cuts = balancer.by_budget(budget)
        if cuts is None:
            needs = [next(balancer.memory(place)) for place in range(len(chain.order))]
            node = work.model.index.label(chain.order[needs.index(max(needs))])
            raise InputError(
                f"the node {node} cannot fit in {show_size(budget)} with its weights, inputs and "
                f"outputs\nthe least budget that would do is {max(needs)} bytes ({show_size(max(needs))})"
            )
        # onnxruntime runs each part in an order of its own, which may take more than planned.
        limit, carver, facts = budget, Carver(work.model), work.probe.sized(())
        tried: list[Choice] = []
        while cuts and len(tried) < _TIGHTENINGS:
            choice = _choice(chain, cuts)
            largest = 0
            for nodes in members(chain.dag, choice.partition, choice.home):
                inside = set(nodes)
                leaving = (
                    v
                    for n in nodes
                    for v in chain.dag.writes[n]
                    if not inside.issuperset(chain.dag.readers[v])
                )
                inputs = (name for name in carver.needs(nodes) if not carver.is_weight(name))
                outputs = (work.model.index.names[value] for value in leaving)
                part = carver.carve(nodes, map(_named, inputs), map(_named, outputs))
                largest = max(largest, part_bytes(part, facts))
            if largest <= budget:
                return choice
            tried.append(choice)
            limit -= min(largest - budget, limit // 4) * len(tried)
            cuts = balancer.by_budget(limit)
        return tried[0]


def _named(name: str) -> pb.ValueInfoProto:
    return pb.ValueInfoProto(name=name)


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
