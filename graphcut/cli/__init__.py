"""The command line: each command parses, calls the API, renders and gives an exit code.

This module imports next to nothing, so that `main` handles Ctrl-C from the start.
"""

from __future__ import annotations

import gc
import os
import sys

TYPE_CHECKING = False
if TYPE_CHECKING:
    from types import FrameType
    from typing import NoReturn

#: How soon an interrupt that could not be raised is tried again.
_RETRY_SECONDS = 0.001


def main() -> NoReturn:
    gc.set_threshold(200_000, 50, 100)  # a graph is many small lists, with few reference cycles
    os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")  # numpy's idle threads would spin at import
    try:
        try:
            _handle_interrupts()
            from graphcut.cli.group import run_process

            code = run_process(sys.argv[1:])
        finally:
            _ignore_interrupts()
    except KeyboardInterrupt:
        _ignore_interrupts()
        from graphcut.cli.group import interrupted

        code = interrupted(sys.argv[1:])
    sys.exit(code)


def _handle_interrupts() -> None:
    """Make Ctrl-C and SIGTERM raise KeyboardInterrupt, at a point where that is safe.

    In an import, extension modules turn it into other errors or crash. In a finaliser, Python
    prints it and carries on.
    """
    import signal  # not at the top, as it takes milliseconds

    signal.signal(signal.SIGTERM, signal.default_int_handler)
    if sys.platform == "win32":  # it has no interval timer
        return

    def interrupt(_number: int, frame: FrameType | None) -> None:
        while frame and not frame.f_code.co_filename.startswith("<frozen importlib"):
            frame = frame.f_back
        if frame is None:
            raise KeyboardInterrupt
        signal.setitimer(signal.ITIMER_REAL, _RETRY_SECONDS)

    def unraisable(event: sys.UnraisableHookArgs) -> None:
        if event.exc_type is KeyboardInterrupt:
            signal.setitimer(signal.ITIMER_REAL, _RETRY_SECONDS)
        else:
            sys.__unraisablehook__(event)

    sys.unraisablehook = unraisable
    signal.signal(signal.SIGALRM, interrupt)
    signal.signal(signal.SIGTERM, interrupt)
    if signal.getsignal(signal.SIGINT) != signal.SIG_IGN:  # as it is for a background job
        signal.signal(signal.SIGINT, interrupt)


def _ignore_interrupts() -> None:
    """The outcome is settled, and an interrupt at exit would only print a traceback."""
    import signal

    for name in ("SIGINT", "SIGTERM", "SIGALRM"):
        if hasattr(signal, name):
            signal.signal(getattr(signal, name), signal.SIG_IGN)
