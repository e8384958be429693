"""Where long work says how far it is. Nothing listens unless the command line does."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar

Listener = Callable[[str, int, int | None], None]
listener: ContextVar[Listener | None] = ContextVar("listener", default=None)


@contextmanager
def muted() -> Iterator[None]:
    """Announce no steps, so that the work which they are a detail of stays in view."""
    token = listener.set(None)
    try:
        yield
    finally:
        listener.reset(token)


def step(what: str, done: int = 0, total: int | None = None) -> None:
    """Announce the work in hand and, where it can be counted, how much of it is done."""
    if listen := listener.get():
        listen(what, done, total)
