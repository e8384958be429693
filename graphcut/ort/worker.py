"""Calls into the child process, so that a crash in onnxruntime becomes a message."""

from __future__ import annotations

import errno
import itertools
import os
import pickle
import re
import signal
import subprocess
import sys
from collections.abc import Callable
from contextlib import ExitStack, suppress
from typing import TYPE_CHECKING, ParamSpec, TypeVar, cast

from graphcut.errors import CheckError

if TYPE_CHECKING:
    from graphcut.ort.channel import Channel

P = ParamSpec("P")
R = TypeVar("R")
_NO_MEMORY = re.compile(
    r"bad_alloc|failed to allocate|unable to allocate|out of memory|cannot allocate|MemoryError",
    re.I,
)
#: How long a child that has closed its pipe gets to exit, so that its own exit code is reported.
_EXIT_SECONDS = 5
#: The child imports this very package, and nothing else from beside it: that would put our
#: onnxruntime into another environment. Nor does it import from the user's working folder.
#: What a start-up script prints comes before the greeting, and is skipped.
_CHILD = """
import os, sys
sys.path[:] = filter(None, sys.path)
os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")  # numpy's idle threads would spin at import
try:
    if sys.version_info < (3, 10):
        raise ImportError("it is Python %d.%d" % sys.version_info[:2])
    import importlib.machinery, importlib.util
    spec = importlib.machinery.PathFinder.find_spec("graphcut", [sys.argv[1]])
    sys.modules["graphcut"] = importlib.util.module_from_spec(spec)
    import graphcut.ort.child as child
except Exception as error:
    print("\\ngraphcut: " + " ".join(str(error).split()))
else:
    print("\\ngraphcut:")
    sys.stdout.flush()
    child.serve(*map(int, sys.argv[2:]))
"""
_GREETING = b"graphcut:"
#: A program that prints this many lines and no greeting is not running that script.
_LINES_BEFORE_GREETING = 1000


class RunError(Exception):
    """onnxruntime could not load or run a model."""

    def __init__(self, message: str, crashed: bool = False) -> None:
        super().__init__(message)
        #: The child died, and its sessions with it.
        self.crashed = crashed

    @property
    def out_of_memory(self) -> bool:
        return bool(_NO_MEMORY.search(str(self)))


def _shared_memory() -> int:
    """Return a descriptor of memory that a child can inherit, or -1 without memfd_create."""
    with suppress(AttributeError, OSError):
        return os.memfd_create("graphcut")
    return -1


class Worker:
    """One child process, started at the first call and again after a crash. Not thread-safe."""

    def __init__(self, python: str = "") -> None:
        """`python` is the interpreter of another environment."""
        self._python = python or sys.executable
        self._process: subprocess.Popen[bytes] | None = None
        self._channel: Channel | None = None
        self._owner, self._shared = os.getpid(), -1
        #: How many children have been started.
        self.starts = 0
        self._descriptors = ExitStack()

    @property
    def running(self) -> bool:
        """A fork needs a child of its own, or it would read its parent's replies."""
        return self._process is not None and self._owner == os.getpid()

    @property
    def pid(self) -> int | None:
        return self._process.pid if self._process else None

    def call(self, function: Callable[P, R], /, *arguments: P.args, **keywords: P.kwargs) -> R:
        """Return `function(*arguments, **keywords)`, as computed in the child."""
        self.start()
        channel = self._channel or self._connect()
        try:
            channel.send((function, arguments, keywords))
            ok, result = channel.receive()
        except (EOFError, BrokenPipeError, pickle.UnpicklingError):
            raise RunError(self._cause_of_death(), crashed=True) from None
        except OSError as error:
            self.close()
            raise CheckError(f"cannot pass values to or from onnxruntime: {error}") from None
        except BaseException:  # the unread reply would be taken for the next call's
            self.close()
            raise
        if not ok:
            raise RunError(result)
        return cast(R, result)

    def _cause_of_death(self) -> str:
        assert self._process
        try:
            code = self._process.wait(_EXIT_SECONDS)
        except subprocess.TimeoutExpired:
            return "onnxruntime's process stopped answering"
        finally:
            self.close()
        if code in (-9, errno.ENOMEM):
            return "onnxruntime was killed, most likely out of memory"
        return (
            f"onnxruntime crashed ({signal.strsignal(-code) if code < 0 else f'exit code {code}'})"
        )

    def start(self) -> None:
        """Start the child, unless it runs. It imports onnxruntime while the caller goes on."""
        if self.running:
            return
        self.close()
        self.starts += 1
        home = os.path.dirname(os.path.dirname(os.path.dirname(os.path.abspath(__file__))))
        try:
            # Nothing is written to the lifeline. The child is killed when our end of it closes.
            lifeline, ours = os.pipe() if sys.platform == "linux" else (-1, -1)
            self._shared = shared = _shared_memory()
            for descriptor in {lifeline, ours, shared} - {-1}:
                self._descriptors.enter_context(open(descriptor, "rb", 0))  # noqa: SIM115
            self._process = subprocess.Popen(
                [self._python, "-c", _CHILD, home, str(shared), str(lifeline)],
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                stderr=subprocess.DEVNULL,
                pass_fds={shared, lifeline} - {-1},
            )
        except OSError as error:
            self.close()
            raise CheckError(
                f"cannot start a process for onnxruntime with {self._python}: {error.strerror}"
            ) from None
        self._owner = os.getpid()

    def _connect(self) -> Channel:
        """Wait for the child's greeting."""
        from graphcut.ort.channel import Channel  # it imports numpy, which `start` need not await

        process = self._process
        assert process and process.stdin and process.stdout
        try:
            lines = itertools.islice(process.stdout, _LINES_BEFORE_GREETING)
            greeting = next((line for line in lines if line.startswith(_GREETING)), None)
            if greeting is None:
                cause = "it does not start as Python" * (self._python != sys.executable)
                raise RunError(cause or self._cause_of_death(), crashed=True)
            if fault := greeting.removeprefix(_GREETING).strip():
                raise RunError(fault.decode(errors="replace"), crashed=True)
        except BaseException:
            self.close()
            raise
        self._channel = Channel(process.stdout, process.stdin, self._shared)
        return self._channel

    def close(self) -> None:
        process, self._process, self._channel = self._process, None, None
        if process:
            if self._owner == os.getpid():
                process.kill()
            with suppress(OSError), process:  # closes the pipes, and waits
                pass
        self._descriptors.close()
