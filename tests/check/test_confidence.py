"""The confidence bound, against the exact binomial distribution."""

import math
from types import SimpleNamespace

import pytest

from graphcut.check.conversion.confidence import Confidence


def bound(agreeing, total, claim=0.99, attempts=1):
    output = SimpleNamespace(top1=agreeing / total, tolerance={"min_top1": claim})
    return Confidence.of(SimpleNamespace(outputs=[output]), total, attempts)


@pytest.mark.parametrize("true", [0.5, 0.9, 0.97])
def test_the_bound_is_above_the_truth_no_more_often_than_it_says(true):
    total = 60
    chances = (
        math.comb(total, k) * true**k * (1 - true) ** (total - k)
        for k in range(total + 1)
        if bound(k, total).lower_bound > true
    )
    assert sum(chances) <= 0.025


def test_the_samples_needed_are_the_fewest_that_show_the_claim():
    found = bound(60, 60)
    assert found.lower_bound == pytest.approx(0.025 ** (1 / 60))
    enough, too_few = (bound(n, n) for n in (found.samples_needed, found.samples_needed - 1))
    assert too_few.lower_bound < 0.99 <= enough.lower_bound
    assert bound(60, 60, attempts=3).lower_bound < found.lower_bound
    assert bound(99, 100).samples_needed is None
