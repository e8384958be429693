"""Seeded inputs that a model accepts and that leave it something to compute."""

from __future__ import annotations

import math
import zlib
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from graphcut.analysis.shape_math import SMALL
from graphcut.errors import CheckError
from graphcut.inputs.draw import Draw, Kind, Pattern, kind_of
from graphcut.inputs.roles import Lengths, find_lengths, find_roles
from graphcut.inputs.sizes import Dims, Sizes, Style, is_cache
from graphcut.inputs.uses import Uses, small_array
from graphcut.ir.model import Model
from graphcut.ir.values import show_type
from graphcut.ort.sessions import Values

#: Defaults are varied up to this many elements in all: an export may list every weight as one.
_MOST_DEFAULTS = 1 << 20


@dataclass(frozen=True)
class Fixed:
    """What every generated sample has: dimensions by name, and shapes and values by input."""

    dims: Mapping[str, int] = field(default_factory=dict)
    shapes: Mapping[str, Sequence[int]] = field(default_factory=dict)
    values: Mapping[str, Any] = field(default_factory=dict)


class Generator:
    def __init__(
        self, model: Model, fixed: Fixed, seed: int, candidates: Sequence[Model] = ()
    ) -> None:
        """`candidates` are a model, or parts in order, whose constants are worth trying too."""
        self.seed, self._fixed = seed, fixed.values
        self._required = {value.name for value in model.inputs}
        # The chains are not kept, as each takes about twice its graph's memory.
        chains = [Uses([model]), *([Uses(candidates)] if candidates else [])]
        #: The defaults that samples may override.
        self.defaults = _defaults(model)
        #: The inputs whose values are chosen here.
        self.inputs = {
            value.name: value
            for value in model.feedable
            if value.name not in fixed.values
            and (value.name in self._required or value.name in self.defaults)
        }
        self.roles = find_roles(chains[0], self.inputs.values())
        for uses in chains[1:]:
            theirs = find_roles(uses, self.inputs.values(), infer=False)
            self.roles = {n: role.with_candidate(theirs[n]) for n, role in self.roles.items()}
        self.kinds: dict[str, Kind] = {
            name: kind_of(value, self.roles[name]) for name, value in self.inputs.items()
        }
        shapes = {n: v.shape for n, v in fixed.values.items() if isinstance(v, np.ndarray)}
        axes = {n: self.roles[n].axes if n in self.roles else {} for n in self._required}
        self.sizes = Sizes(model.inputs, fixed.dims, {**fixed.shapes, **shapes}, axes)
        ours, *others = map(find_lengths, chains)
        #: The reference's limits, and the other lengths that either model marks.
        self.lengths = Lengths(ours.limits, ours.marks.union(*(o.limits | o.marks for o in others)))
        #: The lengths that only one of the two models marks.
        self.differing = {n for other in others for n in ours.marks ^ other.marks}

    def candidates(self, sample: int) -> Iterator[tuple[Style, Dims]]:
        return self.sizes.candidates(sample)

    def shape(self, name: str, sizes: Mapping[str, int]) -> tuple[int, ...]:
        return self.defaults[name].shape if name in self.defaults else self.sizes.shape(name, sizes)

    @property
    def plain_floats(self) -> list[str]:
        """The inputs that are floats, and on whose elements no size depends."""
        return [n for n, kind in self.kinds.items() if kind == "float" and not self.roles[n].sizing]

    def values(
        self,
        sizes: Mapping[str, int],
        sample: int,
        hollow: bool = False,
        patterns: Mapping[str, Pattern] | None = None,
    ) -> Values:
        """Return the inputs of sample number `sample`: ordinary ones, but for `patterns`.

        With `hollow`, large tensors have their shape and take no memory.
        """
        patterns = patterns or {}
        shapes = {name: self.shape(name, sizes) for name in self.inputs}
        lengths = self.sizes.lengths(sizes)
        # What a `lengths` input counts: the dynamic axis that is no batch, or else a second axis.
        seconds = [shapes[n][1] for n in shapes if n in self._required and len(shapes[n]) > 1]
        length = min([size for n, size in lengths.items() if not is_cache(n)] or seconds or [3])
        past = next((size for name, size in lengths.items() if is_cache(name)), 0)
        values = dict(self._fixed)
        for name, value in self.inputs.items():
            pattern, shape = patterns.get(name), shapes[name]
            if pattern.kind == "absent" if pattern else name in self.defaults:
                continue
            rng = np.random.default_rng([self.seed % 2**64, sample, zlib.crc32(name.encode())])
            role, kind, default = self.roles[name], self.kinds[name], self.defaults.get(name)
            draw = Draw(rng, sample, name.lower(), role, kind, sizes, length, past, default)
            try:
                empty = hollow and math.prod(shape) > SMALL
                values[name] = (
                    np.broadcast_to(False, shape)
                    if empty
                    else draw.value(value.type, shape, pattern)
                )
            except (MemoryError, ValueError, KeyError) as error:
                raise CheckError(
                    f"cannot generate the input '{name}' ({show_type(value.type)}): {error}\n"
                    "pass real inputs with --feeds"
                ) from None
        return values


def _defaults(model: Model) -> Values:
    feedable = {value.name for value in model.feedable}
    tensors = [tensor for tensor in model.graph.initializer if tensor.name in feedable]
    defaults, room = {}, _MOST_DEFAULTS
    for tensor in sorted(tensors, key=lambda tensor: math.prod(tensor.dims)):
        if (array := small_array(tensor, room)) is not None and array.size:
            defaults[tensor.name] = array.reshape(tensor.dims)
            room -= array.size
    return defaults
