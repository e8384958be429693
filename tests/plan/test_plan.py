"""Planners against brute force."""

import itertools
import random
from dataclasses import replace
from functools import cache

from hypothesis import given, settings
from hypothesis import strategies as st

from graphcut.plan.dag import Dag, ranks, stable_order
from graphcut.plan.liveness import build_problem, live_ranges, peak, timeline, timeline_with_reuse
from graphcut.plan.order.bound import lower_bound
from graphcut.plan.order.schedule import schedule
from graphcut.plan.order.steer import DepthFirstOrder, PinProblem, file_order, steer
from graphcut.plan.partition import labels as partition

SEEDS = st.integers(0, 10**6)


def random_dag(rng, size, control=0):
    """Node n writes value n + 1; value 0 is the input."""
    span = rng.choice([3, 6, size])
    reads = [
        tuple(
            {
                rng.randint(max(0, n - span), n) * (rng.random() < 0.9)
                for _ in range(rng.randint(1, 3))
            }
        )
        for n in range(size)
    ]
    edges = [tuple(sorted(rng.sample(range(size), 2))) for _ in range(control)]
    outputs = [size, rng.randint(1, size)]
    return Dag(reads, [(n + 1,) for n in range(size)], size + 1, outputs, edges)


def least_peak(dag, size, aliases, in_place):
    """Try every set of finished nodes, and work out what is held from the definitions."""
    root = [-1]
    for node in range(len(dag)):
        shared = node in aliases and node + 1 not in dag.outputs
        root.append(root[aliases[node]] if shared else node + 1)
    forever = {root[v] for v in range(dag.values) if v in dag.outputs or not dag.readers[v]}

    @cache
    def held(done):
        needed = {root[v] for n in range(len(dag)) if n not in done for v in dag.reads[n]}
        return {b for b in needed | forever if b - 1 in done}

    @cache
    def best(done):
        options = []
        for node in set(range(len(dag))) - done:
            if done.issuperset(dag.preds[node]):
                during, after = sum(size[b] for b in held(done)), done | {node}
                source = root[in_place[node]] if node in in_place else -1
                overwrites = (
                    source in held(done) - held(after)
                    and size[source] == size[node + 1]
                    and node + 1 not in dag.outputs
                )
                during += size[node + 1] * (root[node + 1] == node + 1 and not overwrites)
                options.append(max(during, best(after)))
        return min(options, default=0)

    return best(frozenset())


def random_problem(rng, nodes):
    dag = random_dag(rng, nodes, rng.randint(0, 2))
    size = [0] + [
        rng.choice([0, 1, 2, 8, 8, 8, 40, 100, rng.randint(1, 5000)]) for _ in range(nodes)
    ]
    kinds = [rng.random() for _ in range(nodes)]
    aliases = {n: dag.reads[n][0] for n in range(nodes) if kinds[n] < 0.12}
    in_place = {n: dag.reads[n][0] for n in range(nodes) if kinds[n] > 0.7}
    return dag, size, aliases, in_place


@settings(max_examples=400)
@given(SEEDS)
def test_schedule_equals_brute_force(seed):
    rng = random.Random(seed)
    parts = random_problem(rng, rng.randint(2, 14) if seed % 20 else rng.randint(20, 25))
    problem, start = build_problem(*parts), list(range(len(parts[0])))
    found, least = schedule(problem, [start]), least_peak(*parts)
    rank = ranks(found.order)
    assert sorted(found.order) == start
    assert all(rank[pred] < rank[node] for node in start for pred in problem.preds[node])
    assert found.peak == found.bound == peak(problem, found.order) == least
    assert lower_bound(problem, start, len(start)) <= least


def naive_timeline(dag, size, aliases, in_place, order, scratch, pool):
    """Give each value a buffer as onnxruntime does, then add up those that are held at each step."""
    step = {node: at for at, node in enumerate(order)}
    root = [-1]
    for node in range(len(dag)):
        root.append(
            root[aliases[node]] if node in aliases and node + 1 not in dag.outputs else node + 1
        )
    last = dict.fromkeys(root, 0)
    for value in range(dag.values):
        readers = [step[reader] for reader in dag.readers[value]]
        forever = value in dag.outputs or not readers
        last[root[value]] = max(last[root[value]], len(order) if forever else max(readers))
    buffers = []  # [first step, last step, the value that it holds]
    for at, node in enumerate(order):
        if root[value := node + 1] != value:
            continue
        source = root[in_place[node]] if node in in_place and value not in dag.outputs else -1
        taken = [
            b for b in buffers if b[2] == source and b[1] == at and size[source] == size[value]
        ]
        spare = [
            b for b in buffers if b[1] < at and value in pool and pool.get(b[2]) == pool[value]
        ]
        if reused := taken or sorted(spare, key=lambda b: -b[1]):
            reused[0][1:] = last[value], value
        else:
            buffers.append([at, last[value], value])
    return [
        scratch.get(node, 0)
        + sum(size[value] for first, end, value in buffers if first <= at <= end)
        for at, node in enumerate(order)
    ]


@settings(max_examples=300)
@given(SEEDS)
def test_liveness_equals_a_naive_validator(seed):
    rng = random.Random(seed)
    dag, size, aliases, in_place = parts = random_problem(rng, 14)
    order = stable_order(dag.preds, rng.sample(range(14), 14))
    scratch = {rng.randrange(14): rng.randint(1, 500) for _ in range(2)}
    pool = {value: size[value] for value in range(dag.values) if size[value] in (8, 40)}
    problem = build_problem(dag, size, aliases, in_place, (), scratch)
    expected = naive_timeline(*parts, order, scratch, {})
    assert timeline(problem, order) == expected
    assert timeline_with_reuse(problem, order, pool) == naive_timeline(*parts, order, scratch, pool)
    ranges = live_ranges(problem, order).items()
    assert [
        sum(problem.size[b] for b, (i, j) in ranges if i <= at <= j) for at in range(14)
    ] == expected
    found = schedule(problem, [order])
    assert found.bound <= found.peak == max(naive_timeline(*parts, found.order, scratch, {}))


@settings(max_examples=15)
@given(SEEDS)
def test_a_large_graph_is_never_worse_and_never_below_its_bound(seed):
    problem = build_problem(*random_problem(random.Random(seed), 150))
    quick, slow = (schedule(problem, [range(150)], effort) for effort in (0.001, 0.03))
    assert max(quick.bound, slow.bound) <= min(quick.peak, slow.peak)
    assert max(quick.peak, slow.peak) <= peak(problem, range(150))


@settings(max_examples=200)
@given(SEEDS)
def test_free_nodes_send_the_fewest_bytes_across(seed):
    rng = random.Random(seed)
    dag = random_dag(rng, 10, rng.randint(0, 1))
    part_of = [0, *(rng.choice([-1, -1, n > 4]) + 0 for n in range(1, 9)), 1]
    cost = [rng.randint(1, 50) for _ in range(dag.values)]

    def crossing(parts):
        if any(parts[pred] > parts[node] for node in range(10) for pred in dag.preds[node]):
            return float("inf")
        return sum(
            cost[n + 1] for n in range(10) if any(parts[r] != parts[n] for r in dag.readers[n + 1])
        )

    choices = itertools.product(*([part] if part >= 0 else [0, 1] for part in part_of))
    placed = partition.place(dag, partition.Partition(part_of, [0, 1]), cost)
    assert crossing(placed.part_of) == min(map(crossing, choices))


@settings(max_examples=200)
@given(SEEDS)
def test_runs_and_absorb_leave_no_cycle(seed):
    rng = random.Random(seed)
    dag = random_dag(rng, 16, rng.randint(0, 2))
    labels = [0, 1, 2, 3, *(rng.randint(-1, 3) for _ in range(12))]
    rng.shuffle(labels)
    placed = partition.place(dag, partition.runs(dag, labels, 4), [1] * dag.values)
    assert all(placed.part_of[p] <= placed.part_of[n] for n in range(16) for p in dag.preds[n])
    assert all(
        label in (-1, placed.labels[part])
        for label, part in zip(labels, placed.part_of, strict=True)
    )
    if not partition.label_cycle(dag, labels, 4):
        assert len(placed.labels) == 4
    assert not partition.label_cycle(dag, partition.absorb(dag, labels, 4), 4)


@settings(max_examples=200)
@given(SEEDS)
def test_pins_make_the_default_order_any_order(seed):
    rng = random.Random(seed)
    dag = random_dag(rng, 14)
    wanted = stable_order(dag.preds, rng.sample(range(14), 14))
    traversal = DepthFirstOrder(dag, ranks(file_order(dag, wanted)))
    assert traversal.order(traversal.pins_for(wanted)) == wanted
    natural = traversal.order()
    assert set(traversal.pins_for(natural)) == set(dag.leaves())


@settings(max_examples=100)
@given(SEEDS)
def test_steering_reaches_the_planned_peak(seed):
    dag, size, aliases, in_place = random_problem(random.Random(seed), 16)
    dag = replace(dag, control=())
    problem = build_problem(dag, size, aliases, in_place)
    plan = schedule(problem, [range(16)])
    pinning = PinProblem(dag, problem, {}, made=(), pinnable=range(16), unread={})
    steering = steer(pinning, plan.order, plan.peak, 1)
    order = pinning.traversals(steering.order)[0].order(steering.pins[0])
    assert steering.peak == plan.peak and peak(problem, order) <= plan.peak * 1.005
