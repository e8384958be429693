"""Measuring a session from inside the child process. It needs only numpy and onnxruntime."""

from __future__ import annotations

import copy
import ctypes
import json
import os
import re
import time
from collections.abc import Callable, Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

import numpy as np

from graphcut.ort.native import ort

#: The memory pattern takes its block in the second run, and the third shows the steady time.
_RUNS = 3
#: An arena splits a chunk rather than waste this many bytes of it, which is its smallest size.
_ARENA_GRAIN = 256
#: The model `y = ConstantOfShape(n)`, as this process cannot import onnx.
_BALLAST = bytes.fromhex(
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
    session = open_profiled(_BALLAST)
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
