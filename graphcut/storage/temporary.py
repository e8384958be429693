"""Temporary folders that are removed even if this process is killed."""

from __future__ import annotations

import os
import shutil
import subprocess
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from graphcut.errors import InputError

#: `read` returns when the pipe's other end is closed. The second attempt is for a file that the
#: dying child process created during the first.
_WATCH = 'read _; command -p rm -rf -- "$1" || { command -p sleep 1; command -p rm -rf -- "$1"; }'


class Watchdog:
    """A process that removes a folder if this one ends before it calls `stop`.

    It is a shell, which starts far quicker than Python. It has its own session, so that it
    survives a signal to the whole process group.
    """

    def __init__(self, folder: Path) -> None:
        self._process = None
        with suppress(OSError):  # without a shell, only a killed run leaves its folder behind
            self._process = subprocess.Popen(
                ["/bin/sh", "-c", _WATCH, "graphcut-watchdog", folder.absolute()],
                stdin=subprocess.PIPE,
                stdout=subprocess.DEVNULL,
                stderr=subprocess.DEVNULL,
                start_new_session=True,
            )

    def stop(self) -> None:
        if self._process:
            self._process.kill()
            self._process.communicate()
            self._process = None


@contextmanager
def temporary_folder() -> Iterator[Path]:
    """Give a new folder in the system's temporary folder."""
    try:
        folder = Path(tempfile.mkdtemp(prefix="graphcut-")).absolute()
    except OSError as error:
        raise InputError(
            f"cannot make a temporary folder: {error.strerror}\nset TMPDIR to a writable folder"
        ) from None
    owner, watchdog = os.getpid(), Watchdog(folder)
    try:
        yield folder
    finally:
        if os.getpid() == owner:  # a fork must not remove its parent's folder
            shutil.rmtree(folder, ignore_errors=True)
        watchdog.stop()
