"""Standard streams whose failure, such as a closed pipe or a full disk, stops no command."""

from __future__ import annotations

import io
import os
import select
import sys
from typing import Any


class TolerantFile(io.FileIO):
    """Records the first write error, and discards everything from then on."""

    error: OSError | None = None

    def write(self, data: Any, /) -> int:
        while not self.error:
            try:
                written: int | None = super().write(data)
                if written is not None:
                    return written
                select.select([], [self], [])  # a non-blocking pipe is full
            except OSError as error:
                self.error = error
        return len(data)


def protect() -> TolerantFile:
    """Replace `sys.stdout` and `sys.stderr`; return the file under the first."""
    # A closed standard descriptor would go to the next file opened.
    while (spare := os.open(os.devnull, os.O_RDWR)) <= 2:
        os.set_inheritable(spare, True)
    os.close(spare)
    files = [TolerantFile(number, "w", closefd=False) for number in (1, 2)]
    for name, file in zip(("stdout", "stderr"), files, strict=True):
        stream = getattr(sys, name)
        if not file.isatty() or stream is None:  # Windows has its own class for a console
            stream = io.TextIOWrapper(io.BufferedWriter(file), stream and stream.encoding)
        stream.reconfigure(errors="backslashreplace", line_buffering=name == "stderr")
        setattr(sys, name, stream)
    return files[0]
