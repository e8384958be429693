"""The loop that all searches share: propose by estimate, measure, and keep the best."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Generic, TypeVar

Proposal = TypeVar("Proposal")
Result = TypeVar("Result")


@dataclass
class History(Generic[Result]):
    """What a generator of proposals may look at. It is up to date after each `yield`."""

    best: Result
    #: The result of the latest proposal; None if that could not be measured.
    last: Result | None = None


def keep_best(
    start: Result,
    propose: Callable[[History[Result]], Iterable[Proposal]],
    measure: Callable[[Proposal], Result | None],
    better: Callable[[Result, Result], bool],
) -> Result:
    """Return `start`, or the last result that was `better` than the best before it."""
    history = History(start)
    for proposal in propose(history):
        history.last = None  # a result may be large
        history.last = result = measure(proposal)
        if result is not None and better(result, history.best):
            history.best = result
        del result
    return history.best


def pareto_front(
    by_time: Iterable[Result], lower: Callable[[Result, Result], bool]
) -> list[Result]:
    """Return the plans, sorted from the quickest, that are `lower` than every quicker one."""
    front: list[Result] = []
    for plan in by_time:
        if not front or lower(plan, front[-1]):
            front.append(plan)
    return front
