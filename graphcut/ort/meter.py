"""Measuring a session from inside the child process. It needs only numpy and onnxruntime."""

from __future__ import annotations

import ctypes
import json
import mmap
import os
import sys
import time
from collections.abc import Callable, Collection
from contextlib import suppress
from pathlib import Path
from typing import Any

import numpy as np

from graphcut.ort.native import ort

#: An arena splits a chunk rather than waste this many bytes of it, which is its smallest size.
_ARENA_GRAIN = 256
#: The model `y = ConstantOfShape(n)`, as this process cannot import onnx.
TINY_MODEL = bytes.fromhex(
    "08083a3e0a190a016e120179220f436f6e7374616e744f6653686170653a001201675a0f"
    "0a016e120a0a08080712040a020801620d0a017912080a06080112020a0042040a00100d"
)


def share_new_arena() -> None:
    """Give the next sessions that ask for it a new CPU arena, whose high-water mark is exact.

    A session keeps its arena, so calling this again after opening one lets both go together.
    """
    runtime = ort()
    kind, memory = runtime.OrtAllocatorType.ORT_ARENA_ALLOCATOR, runtime.OrtMemType.DEFAULT
    settings = {"max_dead_bytes_per_chunk": _ARENA_GRAIN, "arena_extend_strategy": 0}
    runtime.create_and_register_allocator(
        runtime.OrtMemoryInfo("Cpu", kind, 0, memory), runtime.OrtArenaCfg(settings)
    )


def fill_to_high_water(open_profiled: Callable[[bytes], Any]) -> object:
    """Take from the shared arena as much as loading has freed; return what holds it.

    The arena's high-water mark then rises with the first byte that a run takes.
    """
    session = open_profiled(TINY_MODEL)
    session.run(None, {"n": np.ones(1, np.int64)})
    used = next(e["args"] for e in profile_events(session) if e.get("cat") == "Node")
    size = np.array([int(used["mem_in_use_peak"]) - int(used["mem_bytes_in_use"])], np.int64)
    feeds = {"n": ort().OrtValue.ortvalue_from_numpy(size // 4 + 1)}
    return session, session.run_with_ort_values(["y"], feeds)


def profile_events(session: Any) -> list[dict[str, Any]]:
    try:
        file = session.end_profiling()
    except UnicodeDecodeError as error:  # the file is written, but its name is not UTF-8
        file = os.fsdecode(error.object)
    events: list[dict[str, Any]] = json.loads(
        Path(file).read_text("utf-8", errors="replace"), strict=False
    )
    return events


def timed(run: Callable[[], object]) -> tuple[float, float]:
    """Return the seconds that `run` takes, and those that its threads wait for a core."""
    waited, start = _waited(), time.perf_counter()
    run()
    return time.perf_counter() - start, _waited() - waited


def _waited() -> float:
    """Only Linux tells how long threads were ready to run while others had the cores."""
    total = 0
    for thread in Path("/proc/self/task").glob("*"):
        with suppress(OSError, IndexError):
            total += int((thread / "schedstat").read_text().split()[1])
    return total / 1e9


def cold_run(run: Callable[[], object], files: Collection[str]) -> float | None:
    """Return the seconds of a run that reads `files` from the disk; None if they stay in memory."""
    if sys.platform != "linux":
        return None
    import resource

    with suppress(OSError):
        for line in Path("/proc/self/maps").read_bytes().splitlines():
            addresses, *_, name = line.split(maxsplit=5)
            if os.fsdecode(name) in files:  # the cache keeps a page for as long as it is mapped
                start, end = (int(address, 16) for address in addresses.split(b"-"))
                place = ctypes.c_void_p(start), ctypes.c_size_t(end - start)
                ctypes.CDLL(None).madvise(*place, mmap.MADV_DONTNEED)
        for file in files:
            with open(file, "rb") as stream:
                os.fdatasync(stream)
                os.posix_fadvise(stream.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)
        blocks = resource.getrusage(resource.RUSAGE_SELF).ru_inblock
        seconds, _ = timed(run)
        return seconds if resource.getrusage(resource.RUSAGE_SELF).ru_inblock > blocks else None
    return None
