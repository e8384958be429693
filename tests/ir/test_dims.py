"""Symbolic dims against plain integers: what they claim must hold for every size."""

import itertools
import operator
import random

import pytest

from graphcut.ir import dims as d

SIZES = [dict(zip("ab", pair, strict=True)) for pair in itertools.product(range(8), repeat=2)]
BINARY = [
    (d.add, operator.add),
    (d.subtract, operator.sub),
    (d.multiply, operator.mul),
    (d.minimum, min),
    (d.maximum, max),
]
BY_NUMBER = [
    (d.floor_divide, operator.floordiv),
    (d.ceil_divide, lambda x, n: -(-x // n)),
    (d.divide, lambda x, n: int(x / n)),
]


def expressions(seed, count=150):
    """Return random dims, each with its values at all of SIZES."""
    rng = random.Random(seed)
    found = [(name, [sizes[name] for sizes in SIZES]) for name in "ab"]
    found += [(number, [number] * len(SIZES)) for number in (0, 1, 2, 3, -1)]
    while len(found) < count:
        (left, lefts), (right, rights) = (
            rng.choice(found[: rng.choice([7, 30, count])]) for _ in "lr"
        )
        if rng.random() < 0.3:
            (symbolic, plain), right = rng.choice(BY_NUMBER), rng.choice([2, 3, 4])
            rights = [right] * len(SIZES)
        else:
            symbolic, plain = rng.choice(BINARY)
        if (dim := symbolic(left, right)) is not None:
            found.append((dim, list(map(plain, lefts, rights))))
    return found


@pytest.mark.parametrize("seed", range(6))
def test_equal_dims_bounds_and_zeros_hold_at_every_size(seed):
    found, by_dim = expressions(seed), {}
    for dim, values in found:
        assert by_dim.setdefault(dim, values) == values, dim
        low, high = d.bounds(dim)
        assert low <= min(values) and max(values) <= high, dim
    assert len(by_dim) < len(found)
    for (dim, values), (other, others) in itertools.pairwise(found):
        if d.vanishes_with(dim, other):
            assert all(x == 0 for x, y in zip(values, others, strict=True) if y == 0)


def test_spellings_of_one_size_are_equal():
    assert d.multiply(d.add("a", 1), d.subtract("a", 1)) == d.subtract(d.multiply("a", "a"), 1)
    assert d.floor_divide(d.add(d.multiply(4, "a"), 3), 4) == "a"
    assert d.quotient(["a", 12, "b"], [4, "b"]) == d.multiply(3, "a")
    assert d.minimum("a", d.add("a", 1)) == d.broadcast(1, "a", "a") == "a"


def test_what_is_not_proved_is_unknown():
    assert d.quotient(["a"], [2]) is None and d.add("a", None) is None
    assert d.unknown() != d.unknown()
    assert d.broadcast("a", "b") not in ("a", "b")
    assert d.multiply(*(d.add(name, 1) for name in "abcde")) is None
