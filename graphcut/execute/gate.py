"""Closing something that several threads use."""

from __future__ import annotations

import threading
from collections.abc import Iterator
from contextlib import contextmanager

from graphcut.errors import InputError


class Gate:
    """Admits any number of calls at once until it is closed."""

    def __init__(self) -> None:
        self._changed = threading.Condition()
        self._threads: list[int] = []
        self._closed = False

    def check(self) -> None:
        if self._closed:
            raise InputError("this Runner is closed")

    @contextmanager
    def call(self) -> Iterator[None]:
        with self._changed:
            self.check()
            self._threads.append(threading.get_ident())
        try:
            yield
        finally:
            with self._changed:
                self._threads.remove(threading.get_ident())
                self._changed.notify_all()

    def close(self) -> None:
        """Refuse new calls, and wait for those that other threads have begun."""
        with self._changed:
            self._closed = True
            self._changed.wait_for(lambda: set(self._threads) <= {threading.get_ident()})
