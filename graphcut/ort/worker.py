"""Calls into the child process, so that a crash in onnxruntime becomes a message."""

from __future__ import annotations

import os
import pickle
import re
import signal
import subprocess
import sys
from collections.abc import Callable
from contextlib import suppress
from typing import ParamSpec, TypeVar, cast

from graphcut.ort.channel import Channel, shared_memory

P = ParamSpec("P")
R = TypeVar("R")
_NO_MEMORY = re.compile(
    r"bad_alloc|failed to allocate|unable to allocate|out of memory|MemoryError", re.I
)


class RunError(Exception):
    """onnxruntime could not load or run a model."""

    def __init__(self, message: str, crashed: bool = False) -> None:
        super().__init__(message)
        #: The child died, and its sessions with it.
        self.crashed = crashed

    @property
    def out_of_memory(self) -> bool:
        return bool(_NO_MEMORY.search(str(self)))


class Worker:
    """One child process, started at the first call and again after a crash."""

    _channel: Channel

    def __init__(self) -> None:
        self._process: subprocess.Popen[bytes] | None = None

    @property
    def running(self) -> bool:
        return self._process is not None

    def call(self, function: Callable[P, R], *arguments: P.args, **_: P.kwargs) -> R:
        """Return `function(*arguments)`, as computed in the child."""
        process = self._process or self._start()
        try:
            self._channel.send((function, arguments))
            ok, result = self._channel.receive()
        except (EOFError, OSError, pickle.UnpicklingError):
            code = process.wait()
            self.close()
            if code == -9:
                raise RunError("onnxruntime was killed, most likely out of memory", True) from None
            cause = signal.strsignal(-code) if code < 0 else f"exit code {code}"
            raise RunError(f"onnxruntime crashed ({cause})", True) from None
        except BaseException:  # the reply is still on its way, so the pipe is of no more use
            self.close()
            raise
        if not ok:
            raise RunError(result)
        return cast(R, result)

    def _start(self) -> subprocess.Popen[bytes]:
        # The child must find this very package, and nothing in the user's working folder.
        home = os.path.dirname(os.path.dirname(os.path.dirname(os.path.abspath(__file__))))
        start = (
            "import sys; sys.path.append(sys.argv[1]); "
            "import graphcut.ort.child as child; child.serve(int(sys.argv[2]))"
        )
        shared = shared_memory()
        self._process = process = subprocess.Popen(
            [sys.executable, "-P", "-c", start, home, str(shared)],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=subprocess.DEVNULL,
            pass_fds=[shared] if shared >= 0 else [],
        )
        assert process.stdin and process.stdout
        self._channel = Channel(process.stdout, process.stdin, shared)
        return process

    def close(self) -> None:
        process, self._process = self._process, None
        if process:
            process.kill()
            if self._channel.shared >= 0:
                os.close(self._channel.shared)
            del self._channel
            with suppress(OSError), process:
                pass
