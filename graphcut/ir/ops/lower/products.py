"""Matrix products."""

from __future__ import annotations

import re
import string

from graphcut.ir.ops.lower.rule import rule
from graphcut.ir.ops.lower.site import Refusal, Site, Value, product, require

#: A tensor, and the label of each of its axes.
Term = tuple[Value, list[str]]


@rule("Gemm")
def _gemm(site: Site) -> Value:
    left = site[0].swap(-1, -2) if site.attribute("transA", 0) and site[0].rank > 1 else site[0]
    right = site[1].transpose(1, 0) if site.attribute("transB", 0) else site[1]
    alpha, beta, bias = site.attribute("alpha", 1.0), site.attribute("beta", 1.0), site.optional(2)
    require(left.like([alpha, beta]).known.dtype.kind not in "iu" or alpha == beta == 1, "")  # type: ignore[union-attr]
    result = left.op("MatMul", right)
    result = result if alpha == 1 else result * alpha
    return result + (bias if beta == 1 else bias * beta) if bias and beta else result


@rule("MatMul")
def _product_by_gemm(site: Site) -> Value:
    left, right = site[0], site[1]
    require(right.rank == 2, "its second input is no matrix")
    rows = left.op("Flatten", axis=left.rank - 1).op("Gemm", right)
    return rows.reshape(*left.sizes()[:-1], right.size(1))


@rule("Einsum")
def _einsum(site: Site) -> Value:
    """Contract from left to right, each pair by one MatMul."""
    terms, wanted = _parsed(site.attribute("equation"), site.operands)
    first, *others = map(_without_diagonals, terms)
    while others:
        second = others.pop(0)
        needed = {*wanted, *(label for _, labels in others for label in labels)}
        first = _summed(first, needed | {*second[1]})
        first = _contracted(first, _summed(second, needed | {*first[1]}), needed)
    return _ordered(_summed(first, {*wanted}), wanted)


def _parsed(equation: str, operands: list[Value]) -> tuple[list[Term], list[str]]:
    """An ellipsis becomes labels that count from its end, so that ellipses broadcast."""
    given, arrow, result = equation.replace(" ", "").partition("->")
    texts = given.split(",")
    require(len(texts) == len(operands), "its equation does not match its inputs")

    def labels(text: str, hidden: int) -> list[str]:
        dots = [str(place) for place in range(hidden, 0, -1)]
        return [n for word in re.findall(r"\.\.\.|.", text) for n in (dots if word[1:] else word)]

    counts = [
        x.rank - len(text.replace("...", "")) for x, text in zip(operands, texts, strict=True)
    ]
    terms = [(x, labels(t, n)) for x, t, n in zip(operands, texts, counts, strict=True)]
    require(all(x.rank == len(axes) for x, axes in terms), "its equation does not match its inputs")
    if not arrow:
        result = "..." + "".join(sorted(n for n in string.ascii_letters if given.count(n) == 1))
    return terms, labels(result, max(counts))


def _without_diagonals(term: Term) -> Term:
    x, labels = term
    while repeated := next((label for label in labels if labels.count(label) > 1), ""):
        one, other = [axis for axis, label in enumerate(labels) if label == repeated][:2]
        rest = [axis for axis in range(x.rank) if axis not in (one, other)]
        length = x.size(one)
        square = x.transpose(*rest, one, other).reshape(*map(x.size, rest), length * length)
        x = square.op("Gather", x.site.positions(length) * (length + 1), axis=-1)
        labels = [*(labels[axis] for axis in rest), repeated]
    return x, labels


def _summed(term: Term, kept: set[str]) -> Term:
    x, labels = term
    axes = [axis for axis, label in enumerate(labels) if label not in kept]
    return x.reduce("ReduceSum", axes, keep=False), [label for label in labels if label in kept]


def _ordered(term: Term, order: list[str]) -> Value:
    x, labels = term
    if sorted(labels) != sorted(order):
        raise Refusal("its equation does not match its inputs")
    return x.transpose(*map(labels.index, order))


def _contracted(left: Term, right: Term, needed: set[str]) -> Term:
    (x, ours), (y, theirs) = left, right
    batch = [label for label in ours if label in theirs and label in needed]
    summed = [label for label in ours if label in theirs and label not in needed]
    rows = [label for label in ours if label not in theirs]
    columns = [label for label in theirs if label not in ours]
    labels = batch + rows + columns
    ones = [(x.dims[ours.index(n)] == 1, y.dims[theirs.index(n)] == 1) for n in summed]
    if broadcast := {n for n, (a, b) in zip(summed, ones, strict=True) if a != b}:
        kept = {*ours, *theirs} - broadcast
        return _contracted(_summed(left, kept), _summed(right, kept), needed)
    x, y = _ordered(left, batch + rows + summed), _ordered(right, batch + summed + columns)
    start = len(batch)
    if not summed:
        x = x.unsqueeze(*range(start + len(rows), len(labels)))
        return x * y.unsqueeze(*range(start, start + len(rows))), labels
    if len(summed) == len(columns) == 1 and (len(rows) == 1 or not batch):
        return x.op("MatMul", y), labels
    result = _as_matrices(x, start, len(rows)).op("MatMul", _as_matrices(y, start, len(summed)))
    sizes = [
        *result.sizes()[:start],
        *x.sizes()[start : start + len(rows)],
        *y.sizes()[start + len(summed) :],
    ]
    return result.reshape(*sizes), labels


def _as_matrices(x: Value, batch: int, rows: int) -> Value:
    sizes = x.sizes()
    return x.reshape(
        *sizes[:batch], product(sizes[batch : batch + rows]), product(sizes[batch + rows :])
    )
