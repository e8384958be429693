"""What this machine has."""

from __future__ import annotations

import math
import os
from contextlib import suppress
from pathlib import Path


def machine_memory() -> float:
    """Return the bytes that this machine, or this container, has."""
    limits = [math.inf]
    with suppress(AttributeError, ValueError):
        limits.append(os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES"))
    with suppress(OSError, ValueError):
        limits.append(int(Path("/sys/fs/cgroup/memory.max").read_text()))
    return min(limits)
