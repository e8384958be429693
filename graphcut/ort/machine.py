"""What this machine has."""

from __future__ import annotations

import math
import os
from contextlib import suppress
from pathlib import Path

#: Weights above this size are never copied.
_LARGE = 1 << 30
#: A session may hold its weights two or three times over, and a check opens two sessions.
_COPIES = 6


def machine_memory() -> float:
    """Return the bytes that this machine, or this container, has."""
    limits = [math.inf]
    with suppress(AttributeError, ValueError):
        limits.append(os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES"))
    with suppress(OSError, ValueError):
        limits.append(int(Path("/sys/fs/cgroup/memory.max").read_text()))
    return min(limits)


def is_large(weight_bytes: int) -> bool:
    """Say whether a model's weights are too large for graphcut to let a session copy them."""
    return weight_bytes > min(_LARGE, machine_memory() / _COPIES)
