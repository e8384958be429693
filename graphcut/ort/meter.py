"""Measuring a session from inside the child process. It needs only numpy and onnxruntime."""

from __future__ import annotations

import copy
import ctypes
import re
import time
from collections.abc import Callable, Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

from graphcut.ort.native import ort

#: The memory pattern takes its block in the second run, and the third shows the steady time.
_RUNS = 3
#: An arena splits a chunk rather than waste this many bytes of it, which is its smallest size.
_ARENA_GRAIN = 256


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


def timed(run: Callable[[], object], cpu_time: bool) -> float:
    clock = time.process_time if cpu_time else time.perf_counter
    start = clock()
    run()
    return clock() - start


def growth_and_time(session: Any, feeds: Mapping[str, Any]) -> tuple[int | None, float]:
    """Return the resident bytes that a few runs add, if Linux tells, and the quickest run's time."""
    feeds, loaded = copy.deepcopy(dict(feeds)), None  # shared pages would count when first read
    with suppress(OSError, AttributeError, TypeError):
        ctypes.CDLL(None).malloc_trim(0)  # or a run could hide in freed memory
        Path("/proc/self/clear_refs").write_text("5")  # restarts the high-water mark
        loaded = _resident("VmRSS")
    seconds = min(timed(lambda: session.run(None, feeds), False) for _ in range(_RUNS))
    return None if loaded is None else max(_resident("VmHWM") - loaded, 0), seconds


def _resident(key: str) -> int:
    (kibibytes,) = re.findall(rf"{key}:\s*(\d+) kB", Path("/proc/self/status").read_text())
    return int(kibibytes) * 1024
