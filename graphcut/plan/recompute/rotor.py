"""Rotor: the least time in which a chain runs forward and back within a memory budget.

A stretch of blocks either keeps all of its first block's state, or keeps only its input, runs on
to a later block and recomputes from that input afterwards, nested as deep as pays.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Literal

import numpy as np
import numpy.typing as npt

#: Memory is divided into this many steps. The solver's time and memory grow with it.
SLOTS = 500

#: `keep` runs a block and keeps its state, `pass` runs it for its output, `back` is its backward.
Step = tuple[Literal["keep", "pass", "back"], int]
Times = npt.NDArray[np.float64]


@dataclass(frozen=True)
class Block:
    """Sizes are in bytes. None of them counts the block's input."""

    time: float
    output: int
    #: What the backward step needs, the output included.
    state: int
    #: The most in use while the block runs for its output alone, and while it keeps its state.
    pass_peak: int
    keep_peak: int
    #: What later blocks' backward steps have left in memory when this one's starts.
    incoming: int
    #: The most in use during the backward step, state and incoming included.
    back_peak: int


class Rotor:
    """Solves a chain for every budget up to `most` bytes at once, in `slots` steps."""

    def __init__(self, blocks: Sequence[Block], most: int, slots: int = SLOTS) -> None:
        self._blocks, self._slots = blocks, slots
        self.slot = max(-(-most // slots), 1)
        count = len(blocks)
        self._elapsed = np.cumsum([0.0, *(block.time for block in blocks)])
        #: [first, last, free slots]: forward time, with the input of `first` held besides.
        self._best = np.full((count, count, slots + 1), np.inf)
        #: The same, with that input taken out of the free slots.
        self._with_input = np.full_like(self._best, np.inf)
        for first in reversed(range(count)):
            for last in range(first, count):
                self._best[first, last] = best = self._choices(first, last).min(axis=0)
                if first:
                    self._with_input[first, last] = self._less(best, blocks[first - 1].output)

    @property
    def times(self) -> Times:
        """The least forward time of the whole chain, by free slots; infinite where impossible."""
        times: Times = self._best[0, -1]
        return times

    def _count(self, size: int) -> int:
        return min(-(-size // self.slot), self._slots + 1)

    def _less(self, times: Times, size: int) -> Times:
        """Return `times` shifted, as if `size` bytes less were free."""
        taken = self._count(size)
        return np.concatenate([np.full(taken, np.inf), times[: len(times) - taken]])

    def _choices(self, first: int, last: int) -> Times:
        """Return the times if `first` keeps its state (row 0), or passes on for n blocks (row n)."""
        blocks, block = self._blocks, self._blocks[first]
        waiting = blocks[last].incoming
        choices = np.empty((last - first + 1, self._slots + 1))
        rest = self._less(self._best[first + 1, last], block.state) if first < last else 0
        choices[0] = block.time + rest
        choices[0, : self._count(max(waiting + block.keep_peak, block.back_peak))] = np.inf
        later = slice(first + 1, last + 1)
        choices[1:] = self._with_input[later, last] + self._best[first, first:last]
        choices[1:] += (self._elapsed[later] - self._elapsed[first])[:, None]
        needed = 0
        for number in range(first, last):
            held = blocks[number - 1].output if number > first else 0
            needed = max(needed, waiting + held + blocks[number].pass_peak)
            choices[number - first + 1, : self._count(needed)] = np.inf
        return choices

    def sequence(self, free: int) -> Iterator[Step]:
        """Yield the steps of the best way within `free` slots, which must be possible."""
        todo: list[Step | tuple[int, int, int]] = [(0, len(self._blocks) - 1, free)]
        while todo:
            item = todo.pop()
            if len(item) == 2:
                yield item
                continue
            first, last, free = item
            if passed := int(self._choices(first, last)[:, free].argmin()):
                yield from (("pass", number) for number in range(first, first + passed))
                held = self._count(self._blocks[first + passed - 1].output)
                todo += [(first, first + passed - 1, free), (first + passed, last, free - held)]
            else:
                yield "keep", first
                todo.append(("back", first))
                if first < last:
                    todo.append((first + 1, last, free - self._count(self._blocks[first].state)))
