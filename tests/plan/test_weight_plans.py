"""The choice for each weight, against brute force."""

import itertools

from hypothesis import given, settings
from hypothesis import strategies as st

from graphcut.plan.weights import Weight, plans

MIB = 1 << 20


@settings(max_examples=40)
@given(st.lists(st.tuples(st.integers(1, 50), st.integers(1, 50)), min_size=1, max_size=7))
def test_no_other_choice_saves_as_much_in_less_time(items):
    weights = [Weight(size * MIB, view_time=time / 100) for size, time in items]
    subsets = [s for n in range(len(weights) + 1) for s in itertools.combinations(weights, n)]
    found = list(plans(weights))
    assert found[0].time == 0 and found[-1].private == 0
    for plan in found:
        chosen = [weights[choice.weight] for choice in plan.choices]
        saved = sum(weight.private for weight in chosen)
        assert saved + plan.private == sum(weight.private for weight in weights)
        enough = (s for s in subsets if sum(weight.private for weight in s) >= saved)
        assert plan.time <= min(sum(w.view_time for w in s) for s in enough) * 1.02 + 1e-9


def test_a_large_weight_is_stored_whole_viewed_or_divided():
    head = Weight(100 * MIB, 100 * MIB, view_time=0.2, joined=MIB, join_time=0.01)
    ways = {(p.choices[0][1:], p.loading, p.joined) for p in plans([head]) if p.choices}
    assert ways >= {
        (("store", False), 100 * MIB, 0),
        (("view", False), 0, 0),
        (("store", True), 4 * MIB, MIB),
    }
    assert not any(c.divided for plan in plans([head], may_divide=False) for c in plan.choices)
