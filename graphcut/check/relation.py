"""The values that a contract promises, computed in numpy from runs of the original."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass

import numpy as np

from graphcut.ort.sessions import Values
from graphcut.ort.worker import RunError


@dataclass(frozen=True)
class Subscripted:
    """Only a part of some outputs is kept."""

    subscripts: Mapping[str, tuple[slice | int, ...]]

    def sources(self, names: Sequence[str]) -> list[str]:
        return list(names)

    def results(self, run: Callable[[Values], Values], feeds: Values) -> Values:
        values = run(feeds)
        try:
            return values | {
                name: np.array(values[name][index])
                for name, index in self.subscripts.items()
                if name in values
            }
        except IndexError as error:
            raise RunError(str(error)) from None
