"""Symbolic integers: polynomials over a model's dimension names, in a canonical form.

Two dims that compare equal are equal for every input. Arithmetic gives None, which stands for
"unknown", where an operand is None or the result grows too large.
"""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Callable, Hashable, Iterable, Mapping
from dataclasses import dataclass, field
from typing import Any, TypeAlias
from weakref import WeakValueDictionary

#: Larger polynomials count as unknown, so that a long chain of ops takes linear time.
_MOST_TERMS, _MOST_FACTORS = 16, 8
_INT64 = 2**63


@dataclass(frozen=True, eq=False)
class _Atom:
    """A variable: an unknown, or a function of dims that no polynomial expresses."""

    function: str
    operands: Any = field(repr=False)
    low: float
    high: float


#: A product of variables with their powers. A `str` is a dimension name, and so at least 0.
_Monomial = frozenset[tuple[str | _Atom, int]]
_ONE: _Monomial = frozenset()
_ATOMS: WeakValueDictionary[Hashable, _Atom] = WeakValueDictionary()


@dataclass(frozen=True)
class Symbolic:
    """A polynomial that is neither a number nor a plain name."""

    terms: frozenset[tuple[_Monomial, int]]

    def __repr__(self) -> str:
        words = []
        for monomial, number in self.terms:
            names = sorted(v if isinstance(v, str) else "?" for v, n in monomial for _ in range(n))
            factors = [str(abs(number))] * (abs(number) != 1 or not names) + names
            words.append((number < 0, not names, "*".join(factors)))
        return "".join("+-"[minus] + text for minus, _, text in sorted(words)).removeprefix("+")


#: A number, a name from the model, or an expression. None is unknown, and equal to nothing.
Dim: TypeAlias = int | str | Symbolic | None


def _terms(dim: int | str | Symbolic) -> dict[_Monomial, int]:
    if isinstance(dim, Symbolic):
        return dict(dim.terms)
    return {frozenset({(dim, 1)}): 1} if isinstance(dim, str) else {_ONE: dim}


def _canonical(terms: Mapping[_Monomial, int]) -> Dim:
    terms = {monomial: number for monomial, number in terms.items() if number}
    if len(terms) > _MOST_TERMS or any(
        not -_INT64 <= number < _INT64 or sum(power for _, power in monomial) > _MOST_FACTORS
        for monomial, number in terms.items()
    ):
        return None
    if terms.keys() <= {_ONE}:
        return terms.get(_ONE, 0)
    dim = Symbolic(frozenset(terms.items()))
    return name if isinstance(name := _variable(dim), str) else dim


def _variable(dim: Dim) -> str | _Atom | None:
    """Return the variable that `dim` consists of, if it is just one."""
    if isinstance(dim, Symbolic) and len(dim.terms) == 1:
        ((monomial, number),) = dim.terms
        if number == 1 and len(monomial) == 1:
            ((variable, power),) = monomial
            return variable if power == 1 else None
    return None


def _of(atom: _Atom) -> Symbolic:
    return Symbolic(frozenset({(frozenset({(atom, 1)}), 1)}))


def unknown(low: float = 0) -> Symbolic:
    """Return a new variable, which is equal only to itself."""
    return _of(_Atom("", (), low, math.inf))


def apply(function: str, operands: Hashable, low: float = 0, high: float = math.inf) -> Dim:
    """Return an uninterpreted function's value: the same variable for the same operands."""
    if isinstance(operands, tuple | frozenset) and None in operands:
        return None
    low, high = -math.inf if low < -_INT64 else low, math.inf if high > _INT64 else high
    atom = _Atom(function, operands, min(low, _INT64), max(high, -_INT64))
    return _of(_ATOMS.setdefault((function, operands), atom))


def _operands(dim: Dim, function: str) -> Any:
    atom = _variable(dim)
    return atom.operands if isinstance(atom, _Atom) and atom.function == function else None


def unexplained(dim: Dim) -> bool:
    """Say whether `dim` is anything but a polynomial over the model's own dimension names."""
    if isinstance(dim, Symbolic):
        return any(isinstance(v, _Atom) for monomial, _ in dim.terms for v, _ in monomial)
    return dim is None


def bounds(dim: Dim) -> tuple[float, float]:
    """Return a lower and an upper bound, by interval arithmetic."""
    if not isinstance(dim, Symbolic):
        return (dim, dim) if isinstance(dim, int) else (-math.inf if dim is None else 0, math.inf)
    low: float = 0
    high: float = 0
    for monomial, number in dim.terms:
        ends: list[float] = [number]
        for variable, power in monomial:
            span = (0, math.inf) if isinstance(variable, str) else (variable.low, variable.high)
            for _ in range(power):
                ends = [a * b if a and b else 0 for a in (min(ends), max(ends)) for b in span]
        low, high = low + min(ends), high + max(ends)
    return low, high


def at_least(dim: Dim, number: int) -> bool:
    return bounds(dim)[0] >= number


def add(*dims: Dim) -> Dim:
    total = Counter[_Monomial]()
    for dim in dims:
        if dim is None:
            return None
        total.update(_terms(dim))
    return _canonical(total)


def subtract(left: Dim, right: Dim) -> Dim:
    return add(left, multiply(-1, right))


def multiply(*dims: Dim) -> Dim:
    product: Dim = 1
    for dim in dims:
        if dim is None or product is None:
            return None
        terms = Counter[_Monomial]()
        for left, a in _terms(product).items():
            for right, b in _terms(dim).items():
                terms[frozenset((Counter(dict(left)) + Counter(dict(right))).items())] += a * b
        product = _canonical(terms)
    return product


def quotient(above: Iterable[Dim], below: Iterable[Dim] = ()) -> Dim:
    """Return the product of `above` over that of `below`, or None unless it divides exactly."""
    over, under = Counter(above), Counter(below)
    if None in over or None in under or 0 in under:
        return None
    top, bottom = multiply(*(over - under).elements()), multiply(*(under - over).elements())
    if top is None or bottom is None:
        return None
    if len(divisors := _terms(bottom)) > 1:  # a sum divides only its multiples by a number
        monomial, number = next(iter(divisors.items()))
        times = _terms(top).get(monomial, 0) // number
        return times if multiply(times, bottom) == top else None
    ((divisor, scale),) = divisors.items()
    terms, powers = {}, Counter(dict(divisor))
    for monomial, number in _terms(top).items():
        if number % scale or (number and powers - Counter(dict(monomial))):
            return None
        terms[frozenset((Counter(dict(monomial)) - powers).items())] = number // scale
    return _canonical(terms)


def vanishes_with(dim: Dim, other: Dim) -> bool:
    """Say whether `dim` is 0 whenever `other` is."""
    if dim is None or other is None:
        return False
    if len(terms := _terms(other)) > 1:
        return quotient([dim], [other]) is not None
    factors = {variable for variable, _ in next(iter(terms))}
    zeros = {v for v in factors if isinstance(v, str) or v.low <= 0}
    return bool(factors) and all(zeros <= dict(monomial).keys() for monomial in _terms(dim))


def floor_divide(dim: Dim, divisor: int) -> Dim:
    """Divide by a positive number, rounding down."""
    if dim is None or divisor < 1:
        return None
    terms = _terms(dim)
    whole = _canonical({monomial: number // divisor for monomial, number in terms.items()})
    rest = _canonical({monomial: number % divisor for monomial, number in terms.items()})
    if isinstance(rest, int):
        return whole
    low, high = (end if math.isinf(end) else end // divisor for end in bounds(rest))
    return add(whole, apply("floor", (rest, divisor), low, high))


def ceil_divide(dim: Dim, divisor: int) -> Dim:
    return floor_divide(add(dim, divisor - 1), divisor)


def divide(dim: Dim, divisor: Dim) -> Dim:
    """Divide as C does, rounding towards zero."""
    if (exact := quotient([dim], [divisor])) is not None or divisor == 0:
        return exact
    if isinstance(dim, int) and isinstance(divisor, int):
        return abs(dim) // abs(divisor) * (1 if (dim < 0) == (divisor < 0) else -1)
    if isinstance(divisor, int) and divisor > 0 and at_least(dim, 0):
        return floor_divide(dim, divisor)
    positive = at_least(dim, 0) and at_least(divisor, 0)
    return apply("divide", (dim, divisor), 0 if positive else -math.inf)


def _members(function: str, dims: Iterable[Dim]) -> frozenset[Dim]:
    """Flatten nested uses of an associative and idempotent function."""
    given = frozenset(dims)
    flat = frozenset(member for dim in given for member in _operands(dim, function) or [dim])
    return flat if len(flat) <= _MOST_TERMS else given


def _extreme(pick: Callable[[Iterable[float]], float], sign: int, left: Dim, right: Dim) -> Dim:
    low, high = bounds(multiply(sign, subtract(left, right)))
    if low >= 0 or high <= 0:
        return left if low >= 0 else right
    members = _members(pick.__name__, (left, right))
    lows, highs = zip(*map(bounds, members), strict=True)
    return apply(pick.__name__, members, pick(lows), pick(highs))


def minimum(left: Dim, right: Dim) -> Dim:
    return _extreme(min, -1, left, right)


def maximum(left: Dim, right: Dim) -> Dim:
    return _extreme(max, 1, left, right)


def if_zero(dim: Dim, instead: Dim) -> Dim:
    """Return `dim`, or `instead` where it is 0. Neither may be negative."""
    if at_least(dim, 1) or vanishes_with(instead, dim):
        return dim
    return instead if dim == 0 else apply("if_zero", (dim, instead), int(at_least(instead, 1)))


def equal(*dims: Dim) -> Dim:
    """Return the simplest of dims that must be equal for an op to run."""
    kinds = (int, str, Symbolic, type(None))
    return min(dims, key=lambda dim: (kinds.index(type(dim)), unexplained(dim)))


def broadcast(*dims: Dim) -> Dim:
    """Return the size that `dims` broadcast to, given that they do."""
    sizes = [dim for dim in dict.fromkeys(dims) if dim != 1]
    if len(sizes) < 2:
        return sizes[0] if sizes else 1
    if fixed := [dim for dim in sizes if dim == 0 or at_least(dim, 2)]:
        return equal(*fixed)
    members = _members("broadcast", sizes)
    members = frozenset(dim for dim in members if not _absorbed(dim, members))
    return next(iter(members)) if len(members) == 1 else apply("broadcast", members)


def _absorbed(dim: Dim, others: frozenset[Dim]) -> bool:
    """Say whether `dim` can be 1 only where one of `others` is, and so decides no broadcast."""
    if limits := _operands(dim, "min"):
        rest = [limit for limit in limits if not at_least(limit, 2)]
        return len(rest) == 1 and rest[0] in others
    copied = _operands(dim, "if_zero")
    return bool(copied) and copied[0] in others
