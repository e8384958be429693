"""Samples at other sizes than the user's, as a rewrite must be right at all of them.

Each is derived from one sample, by cropping or repeating its values. Only one dimension grows at a
time, while the others are small, so none costs much more than that sample.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping

import numpy as np

from graphcut.inputs.draw import counts_positions
from graphcut.inputs.generate import Generator
from graphcut.inputs.sizes import PLANNING, Dims, Style
from graphcut.ort.sessions import Values

#: What lengths must often be a multiple of, tried in turn: networks halve an image several times.
_STRIDES = (1, 8, 32, 64)
#: The lengths of a small input: a sentence, a thumbnail, an image and a second of audio.
_SHORT = (16, 64, 224, 16000)
#: The shorter sample has about this share of each length.
_SHORTER = 1 / 5
#: The most dimensions, and the most numbers of slices, that each get samples of their own.
_MOST_DIMS, _MOST_COUNTS = 4, 2

#: Runs the reference on a named sample, and says whether it was accepted.
Accepts = Callable[[str, Values], bool]


class Variations:
    def __init__(self, generator: Generator, feeds: Values, sizes: Dims, accepts: Accepts) -> None:
        """`feeds` are the sample to start from, and `sizes` its dimensions."""
        self._generator, self._feeds, self._accepts = generator, feeds, accepts
        table = generator.sizes
        self._sizes = table.of(Style(), PLANNING) | sizes
        self._free = sorted(table.free, key=lambda name: -self._sizes[name])
        self._lengths = [name for name in self._free if not table.is_batch(name, Style())]
        self._tried = [self._sizes]
        #: Small sizes that the reference accepts.
        self._small = self._sizes
        #: The names of the samples that it rejected at every size.
        self.rejected: list[str] = []

    def other_sizes(self, slice_counts: Collection[int]) -> None:
        """Try shorter, odd and longer sizes, and those at the edge of a slice."""
        base = self._sizes
        batches = {name: min(base[name], 1) for name in self._free if name not in self._lengths}

        def shorter(stride: int) -> Dims:
            return {n: min(_above(int(base[n] * _SHORTER), stride), base[n]) for n in self._lengths}

        options = [batches | shorter(stride) for stride in _STRIDES]
        self._small = self._first("shorter", [*options, batches, shorter(1)]) or base
        self._first("all sizes 1", [dict.fromkeys(self._free, 1)])
        for name in self._free[:_MOST_DIMS]:
            self._stretch(f"a longer {name}", name, base[name])
        for name in self._lengths[:2]:
            for count in sorted(slice_counts)[-_MOST_COUNTS:]:
                edge = math.ceil(base[name] / count)
                self._stretch(f"{name} at a slice's edge", name, edge - 1, odd=False)
                self._stretch(f"{name} past a slice's edge", name, edge, odd=False)

    def small_and_odd(self) -> dict[str, Iterator[Values]]:
        """Return inputs to measure, the most telling first, in case the model rejects some."""
        base, table = self._sizes, self._generator.sizes
        lengths = {name: base[name] for name in self._lengths if base[name]}
        batches = {name: min(base[name], 1) for name in self._free if name not in self._lengths}
        short = [{n: min(size, length) for n, length in lengths.items()} for size in _SHORT]
        longest = max(lengths or batches, key=base.__getitem__)
        twins = [name for name in lengths or batches if base[name] == base[longest]]
        changes = {
            "small": [batches | sizes for sizes in (*short, {})],
            "odd": [dict.fromkeys(twins, _above(base[longest], stride)) for stride in _STRIDES],
        }
        sized = {kind: [table.changed(base, c) for c in listed] for kind, listed in changes.items()}
        return {
            kind: map(self._resized, [sizes for sizes in listed if sizes != base])
            for kind, listed in sized.items()
        }

    def empty(self) -> None:
        for name in self._free[:_MOST_DIMS]:
            self._first(f"{name}=0", [{name: 0}])

    def _stretch(self, label: str, name: str, beyond: int, odd: bool = True) -> None:
        """Try one dimension just beyond a size: alone, or else with those that equal it."""
        twins = [other for other in self._free if self._sizes[other] == self._sizes[name]]
        sizes = [_above(beyond, stride) if odd or stride > 1 else beyond + 1 for stride in _STRIDES]
        groups = [[name], twins] if len(twins) > 1 else [[name]]
        self._first(label, [dict.fromkeys(group, size) for group in groups for size in sizes])

    def _first(self, label: str, options: Iterable[Mapping[str, int]]) -> Dims | None:
        """Return the first of some changes to the small sizes that the reference accepts."""
        refused = False
        for changes in options:
            sizes = self._generator.sizes.changed(self._small, changes)
            if sizes in self._tried:
                continue
            self._tried.append(sizes)
            if self._accepts(label, self._resized(sizes)):
                return sizes
            refused = True
        self.rejected += [label] * refused
        return None

    def _resized(self, sizes: Dims) -> Values:
        generator = self._generator
        drawn = generator.values(sizes, PLANNING)
        for name, value in self._feeds.items():
            shape = np.shape(drawn[name]) if isinstance(drawn.get(name), np.ndarray) else None
            if shape is None or name not in generator.kinds:
                drawn[name] = value
            elif counts_positions(name, generator.kinds[name]):
                continue  # the values drawn follow the new sizes
            elif value.size and len(shape) == value.ndim:
                places = (np.arange(new) % old for new, old in zip(shape, value.shape, strict=True))
                drawn[name] = value[np.ix_(*places)] if shape else value
        return drawn


def _above(size: int, stride: int) -> int:
    """Return the next larger multiple of `stride` or, for a stride of 1, the next odd number."""
    return (size + 1) | 1 if stride == 1 else (size // stride + 1) * stride
