"""What the user asks of outputs, in place of the defaults."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from fnmatch import fnmatchcase

from graphcut.errors import InputError, nearest, some

#: A search leaves a cosine this share of its allowed distance from 1.
_MARGIN = 0.9


@dataclass(frozen=True)
class Tolerance:
    rtol: float | None = None
    atol: float | None = None
    min_cosine: float | None = None
    min_top1: float | None = None
    #: Outputs that have a tolerance of their own, which replaces this one.
    outputs: Mapping[str, Tolerance] = field(default_factory=dict)

    def of(self, name: str) -> Tolerance:
        return self.outputs.get(name, self)

    @property
    def statistical(self) -> bool:
        """Whether any output is judged as a whole, by its cosine or its top-1 agreement."""
        own = self.min_cosine is not None or self.min_top1 is not None
        return own or any(other.statistical for other in self.outputs.values())

    @property
    def has_top1(self) -> bool:
        return any(each.min_top1 is not None for each in (self, *self.outputs.values()))

    def tightened(self, samples: int) -> Tolerance:
        """Return what a search on so many samples aims at, so that new ones pass too."""
        cosine, top1 = self.min_cosine, self.min_top1
        return replace(
            self,
            min_cosine=None if cosine is None else 1 - (1 - cosine) * _MARGIN,
            # One standard error more.
            min_top1=None
            if top1 is None
            else min(top1 + math.sqrt(top1 * (1 - top1) / samples), 1),
            outputs={name: other.tightened(samples) for name, other in self.outputs.items()},
        )

    def with_outputs(
        self, patterns: Sequence[tuple[str, Tolerance]], names: Sequence[str]
    ) -> Tolerance:
        """Give each of `names` the tolerance of the last name or glob that matches it."""
        outputs: dict[str, Tolerance] = {}
        for pattern, tolerance in patterns:
            glob = pattern.replace("[", "[[]")
            found = [pattern] if pattern in names else [n for n in names if fnmatchcase(n, glob)]
            if not found:
                hint = nearest(pattern, names) or f"\nthe outputs are {some(names)}"
                raise InputError(f"--tolerance matches no output: '{pattern}'{hint}")
            outputs |= dict.fromkeys(found, tolerance)
        return replace(self, outputs=outputs)
