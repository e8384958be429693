"""Messages between graphcut and its child process."""

from __future__ import annotations

import io
import itertools
import mmap
import os
import pickle
from contextlib import suppress
from dataclasses import dataclass
from typing import IO, Any

import numpy as np

#: A message whose arrays are at least this large goes through shared memory, where there is any:
#: a pipe takes a tenth of a second for the logits of a small language model.
_MIN_SHARED = 1 << 20
#: Larger messages use the pipe, as shared memory is a third copy that stays allocated.
_MAX_SHARED = 1 << 28


class _Pickler(pickle.Pickler):
    """Sends arrays in plain terms, as numpy's own pickles do not load in all its releases."""

    def reducer_override(self, value: Any) -> Any:
        if isinstance(value, np.generic):
            return _scalar, (np.asarray(value),)
        if not isinstance(value, np.ndarray):
            return NotImplemented
        if value.dtype.hasobject:
            return _objects, (value.ravel().tolist(), value.shape)
        content = pickle.PickleBuffer(np.ascontiguousarray(value).reshape(-1).view(np.uint8).data)
        return _array, (content, value.dtype.str, value.shape)


def _array(content: Any, dtype: str, shape: tuple[int, ...]) -> Any:
    return np.ndarray(shape, dtype, content)


def _objects(items: list[Any], shape: tuple[int, ...]) -> Any:
    return np.fromiter(items, object, len(items)).reshape(shape)


def _scalar(array: Any) -> Any:
    return array[()]


@dataclass
class Channel:
    """One side. The sides take turns, so they can use the same shared memory."""

    incoming: IO[bytes]
    outgoing: IO[bytes]
    shared: int
    _mapped: mmap.mmap | None = None

    def _places(self, sizes: list[int]) -> list[memoryview]:
        """Return consecutive ranges of the shared memory with these sizes."""
        total = sum(sizes)
        if self._mapped is None or len(self._mapped) < total:
            if os.fstat(self.shared).st_size < total:
                os.ftruncate(self.shared, total)
            self._mapped = mmap.mmap(self.shared, total)
        ends = itertools.pairwise([0, *itertools.accumulate(sizes)])
        return [memoryview(self._mapped)[start:end] for start, end in ends]

    def send(self, message: object) -> None:
        buffers: list[pickle.PickleBuffer] = []
        _Pickler(head := io.BytesIO(), protocol=5, buffer_callback=buffers.append).dump(message)
        views = [buffer.raw() for buffer in buffers]
        sizes = [view.nbytes for view in views]
        places = []
        if self.shared >= 0 and _MIN_SHARED <= sum(sizes) <= _MAX_SHARED:
            with suppress(
                OSError
            ):  # shared memory counts as a file for `ulimit -f`; a pipe does not
                places = self._places(sizes)
        for place, view in zip(places, views, strict=False):
            place[:] = view
        pickle.dump((head.getvalue(), sizes, bool(places)), self.outgoing, protocol=5)
        self.outgoing.writelines(() if places else views)
        self.outgoing.flush()

    def receive(self) -> Any:
        head, sizes, is_shared = pickle.load(self.incoming)
        buffers = [np.array(place) for place in self._places(sizes)] if is_shared else []
        for size in () if is_shared else sizes:
            buffers.append(np.empty(size, np.uint8))
            if self.incoming.readinto(buffers[-1]) < size:  # type: ignore[attr-defined]
                raise EOFError
        return pickle.loads(head, buffers=buffers)
