"""Testing generated indices on the CPU. CUDA's Gather, and others, give zeros for a bad one."""

from __future__ import annotations

import re
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager

from graphcut.ir.model import Model
from graphcut.ort.sessions import Runtime, Session, Values
from graphcut.ort.worker import RunError

#: Other errors may be those of a kernel that the CPU has only in part, and do not count.
_BAD_INDEX = re.compile(r"\bind(ex|ices|ice)\b|out of (data )?(bounds|range)", re.IGNORECASE)


@contextmanager
def index_screen(runtime: Runtime, model: Model) -> Iterator[Callable[[Values], None]]:
    """Give a function that raises `RunError` for inputs in which the CPU finds a bad index.

    After the block it accepts everything.
    """
    session: Session | None = None
    active = not runtime.provider.is_host

    def screen(feeds: Values) -> None:
        nonlocal session, active
        loading = session is None or session.lost
        try:
            if active and loading:
                session = stack.enter_context(runtime.open(model, provider=runtime.host))
                loading = False
            if active and session:
                session.run(feeds, model.output_names[:1])  # every node runs all the same
        except RunError as error:
            active = not loading  # it may load only on the provider
            if error.crashed or (active and _BAD_INDEX.search(str(error))):
                raise

    with ExitStack() as stack:
        yield screen
        active = False
