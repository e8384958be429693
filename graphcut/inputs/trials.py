"""The samples that a tester would add to the ordinary ones, the likeliest to find a fault first."""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, TypeVar

import numpy as np

from graphcut.errors import some
from graphcut.inputs.draw import (
    SETTING,
    Pattern,
    dtype_of,
    has_telling_name,
    integer_range,
    special_values,
)
from graphcut.inputs.generate import Generator
from graphcut.inputs.sizes import MOST_ELEMENTS, Dims, Style, is_cache

T = TypeVar("T")
Patterns = dict[str, Pattern]

#: Lengths for the long sample, of which the longest affordable is run. Each is a prime above a
#: power of two, so that it ends in a partial block of any likely size.
_LONG = (4_099, 2_053, 1_031, 521, 257, 131, 67)
#: A position table may keep its first rows for padding.
_RESERVED_ROWS = 2
#: A lookup table with fewer rows is not taken for a table of positions.
_LEAST_POSITIONS = 16
#: The most inputs, dimensions or constants of one input that each get trials of their own.
_EACH = 24
#: A batch of 1, a length of 1 and an empty cache come before all other trials.
_MAIN_ONES = 3
#: A value that overflows float16 and int16, and is exact in float32.
_LARGE_INTEGER = 100_003
#: Timestamps in seconds, milliseconds and nanoseconds. The first is inexact in float32, the
#: second overflows int32, and the third is inexact in float64.
_TIMES = (1_700_000_001, 1_700_000_000_003, 1_700_000_000_000_000_007)
#: The most constants, and dimensions, at which the two graphs are compared whatever it costs.
_DIFFERING = 3


@dataclass(frozen=True)
class Trial:
    #: What sets it apart from an ordinary sample.
    name: str
    #: The first of these that is affordable and that the reference accepts is used.
    sizes: Sequence[Dims]
    patterns: Mapping[str, Pattern] = field(default_factory=dict)
    #: Its floats are far from ordinary ones, where a model may overflow or amplify rounding.
    extreme: bool = False
    #: How many times larger than ordinary ones they are.
    gain: float = 1.0
    #: Whether it is run however long it takes.
    required: bool = False


class Trials:
    def __init__(self, generator: Generator, style: Style, sizes: Dims, most_gain: float) -> None:
        """`sizes` are small ones that the reference accepts. A `most_gain` of 1 is no extremes."""
        self._generator, self._style, self._sizes = generator, style, sizes
        self._most_gain, self._roles = most_gain, generator.roles
        free = generator.sizes.free
        self._batches = [name for name in free if generator.sizes.is_batch(name, style)]
        self._lengths = [name for name in free if not generator.sizes.is_batch(name, style)]
        self._dtypes = {name: dtype_of(value.type) for name, value in generator.inputs.items()}
        self._counts = {name: math.prod(generator.shape(name, sizes)) for name in self._dtypes}
        self._floats = [name for name in self._of("float") if not self._roles[name].sizing]

    def _of(self, *kinds: str) -> list[str]:
        generator = self._generator
        return [n for n, k in generator.kinds.items() if k in kinds and n not in generator.defaults]

    def planned(self) -> Iterator[Trial]:
        """Yield the first trial of every kind, then the second of every kind, and so on."""
        ones = list(self._ones())
        first = (self._magnitudes(), self._settings(), self._masks(), self._defaults())
        later = (self._constants(), self._integers(), self._containers(), self._tables())
        kinds = (*first, self._long(), ones[_MAIN_ONES:], *later, self._marked_lengths())
        trials = itertools.chain(ones[:_MAIN_ONES], _interleaved(kinds))
        return (trial for trial in trials if self._most_gain > 1 or not trial.extreme)

    def _at(self, changes: Mapping[str, int]) -> Dims:
        return self._generator.sizes.changed(self._sizes, changes)

    def _values(self, name: str, patterns: Patterns, gain: float = 1.0) -> Trial:
        kinds = self._generator.kinds
        extreme = any(kinds[each] == "float" for each in patterns)
        return Trial(name, [self._sizes], patterns, extreme, gain)

    def _ones(self) -> Iterator[Trial]:
        def ones(name: str, dims: Iterable[str], size: int = 1) -> Trial:
            return Trial(name, [self._at(dict.fromkeys(dims, size))])

        if self._batches:
            yield ones("a batch of 1", self._batches)
        if self._lengths:
            yield ones("a length of 1", self._lengths)
            if caches := [name for name in self._lengths if is_cache(name)]:
                yield ones("an empty cache", caches, 0)
        free = self._batches + self._lengths
        if len(free) > 1:
            yield ones("all sizes 1", free)
            yield from (ones(f"{name}=1", [name]) for name in free[:_EACH])
            yield ones("all sizes equal", free, min(max(self._sizes[n] for n in free), 8))

    def _groups(self) -> list[list[str]]:
        """Return the lengths that can grow together."""
        if self._style.distinct:
            return [[name] for name in self._lengths[:_EACH]]
        return [self._lengths] if self._lengths else []

    def _stretched(self, name: str, group: list[str], lengths: Iterable[int]) -> Trial:
        """Return a trial with a batch of 1, or else of the usual size, at one of `lengths`."""
        sizes = [
            self._at(batch | dict.fromkeys(group, length))
            for length in lengths
            for batch in (dict.fromkeys(self._batches, 1), {})
        ]
        return Trial(name, [s for s in sizes if self._generator.sizes.largest(s) <= MOST_ELEMENTS])

    def limits(self) -> list[int]:
        """Return the lengths that the reference may be limited to."""
        limits = self._generator.lengths.limits if self._lengths else ()
        return sorted(limit for limit in limits if limit >= _LEAST_POSITIONS)

    def _long(self) -> Iterator[Trial]:
        step = self._style.step
        ladder = [length if step == 1 else length // step * step + step for length in _LONG]
        limits = [limit - spare for limit in self.limits() for spare in (0, _RESERVED_ROWS)]
        for group in self._groups():
            lengths = [n for n in {*ladder, *limits} if n > 2 * self._sizes[group[0]]]
            # The reference rejects too long an input early, so trying one is cheap.
            yield self._stretched(f"a long {some(group, 2)}", group, sorted(lengths, reverse=True))
        if self._batches:
            sizes = [self._at(dict.fromkeys(self._batches, size)) for size in _LONG[-3:]]
            yield Trial("a large batch", sizes)

    def differing_lengths(self) -> Iterator[Trial]:
        """Yield lengths beyond the longest constants that only one of the two graphs has."""
        most = max(self.limits(), default=math.inf)
        marks = sorted((n for n in self._generator.differing if n < most), reverse=True)
        for mark, group in itertools.product(marks[:_DIFFERING], self._groups()[:_DIFFERING]):
            # Go well past a window's length, so that enough is masked to change the outputs.
            lengths = [min(mark + mark // 8 + self._style.step, int(min(most, 2 * mark))), mark + 1]
            name = f"{some(group, 2)} beyond {mark}"
            yield replace(self._stretched(name, group, lengths), required=True)

    def _marked_lengths(self) -> Iterator[Trial]:
        marks = sorted(self._generator.lengths.marks | set(self.limits()), reverse=True)[:_EACH]
        for offset, mark in itertools.product((1, 0, -1), marks):
            size = mark + offset
            for group in self._groups():
                yield self._stretched(f"{some(group, 2)}={size}", group, [size])
            if self._batches and (mark < _LONG[-3] or not self._lengths):
                yield Trial(f"a batch of {size}", [self._at(dict.fromkeys(self._batches, size))])

    def _magnitudes(self) -> Iterator[Trial]:
        def of(names: list[str], whose: str) -> Iterator[Trial]:
            narrow = any(self._dtypes[name].itemsize < 4 for name in names)
            few = any(self._counts[name] <= 4 * SETTING for name in names)
            for what, pattern in (
                ("large", Pattern("scaled", 10)),
                ("zero", Pattern("among", [0])),
                ("negative", Pattern("signed", -1)),
                ("very large", Pattern("scaled", 100)),
                ("large positive", Pattern("signed", 30)),
                ("large negative", Pattern("signed", -30)),
                ("tiny", Pattern("scaled", 1e-3)),
                ("huge", Pattern("signed", 1e4) if few else Pattern("scaled", 1e4)),
                *([("huge negative", Pattern("signed", -1e4))] * few),
            ):
                gain = 1 if pattern.kind == "among" else max(abs(pattern.value), 1)
                if gain <= min(self._most_gain, 100 if narrow else math.inf):
                    yield self._values(f"{what} {whose}", dict.fromkeys(names, pattern), gain)

        if self._floats:
            yield from of(self._floats, "floats")
        if len(self._floats) > 1:  # scale each alone too: another may reject large values
            yield from _interleaved(of([name], name) for name in self._floats[:_EACH])

    def _special(self, name: str) -> list[Any]:
        """Return the values of an input that the models tell apart."""
        kind, role = self._generator.kinds[name], self._roles[name]
        if kind == "mask":
            return [1, 0]
        if kind == "bound":
            return []
        found = special_values(role, self._dtypes[name], self._sizes)
        if kind == "text":
            return [*found, "", "Unknown word"] if found else [""]
        if kind == "length":
            found.append(1)
        elif kind == "integer":
            found += [0, 1]
        if role.sizing:  # only values that it is compared equal to: a bound may be huge
            found = [
                n for n in found if n in role.categories or (kind != "float" and n <= _LONG[0])
            ]
        return list(dict.fromkeys(found))

    def _choices(self) -> dict[str, list[Any]]:
        """Return the flags, and the other inputs of one element, with the values to try."""
        names = [name for name, count in self._counts.items() if count == 1]
        return {name: found[:_EACH] for name in names[:_EACH] if (found := self._special(name))}

    def _set(self, chosen: Mapping[str, Any]) -> Trial:
        name = some(f"{name}={value!r}" for name, value in chosen.items())
        patterns = {name: Pattern("among", [value]) for name, value in chosen.items()}
        return self._values(name, patterns, self._gain(chosen.values()))

    @staticmethod
    def _gain(values: Iterable[Any]) -> float:
        return max([1.0, *(abs(v) for v in values if isinstance(v, float) and math.isfinite(v))])

    def _settings(self) -> Iterator[Trial]:
        choices = self._choices()
        if len(choices) == 1 and set(choices) <= set(self._of("mask")):
            return  # the ordinary samples already try a single flag as true and false
        flags = [name for name, found in choices.items() if set(found) == {0, 1}]
        for name, on in itertools.product(flags if len(flags) > 1 else (), (1, 0)):
            yield self._set(dict.fromkeys(flags, 1 - on) | {name: on})
        yield from _interleaved(
            [self._set({name: value}) for value in found] for name, found in choices.items()
        )
        if len(choices) > 1 and math.prod(map(len, choices.values())) <= 4 * _EACH:
            for values in itertools.product(*choices.values()):
                yield self._set(dict(zip(choices, values, strict=True)))

    def _mask_names(self) -> list[str]:
        return [
            name
            for name in self._of("mask", "integer", "float")
            if self._counts[name] > 1
            and (
                self._generator.kinds[name] == "mask"
                or "mask" in name.lower()
                or "truth" in self._roles[name].uses
            )
        ]

    def _masks(self) -> Iterator[Trial]:
        masks = self._mask_names()
        full = dict.fromkeys(masks, Pattern("among", [1]))
        for side in ("left", "right", "anywhere"):
            for name in masks[:_EACH]:
                what = (
                    f"{name} with holes" if side == "anywhere" else f"{name} padded on the {side}"
                )
                yield self._values(what, full | {name: Pattern("padded", side)})
        if masks:
            yield self._values("no padding", full)

    def _defaults(self) -> Iterator[Trial]:
        names = [name for name in self._generator.defaults if name in self._roles]
        names = [name for name in names if not self._roles[name].sizing or self._counts[name] == 1]
        floats = [name for name in names if self._generator.kinds[name] == "float"]
        if len(floats) > 1:
            yield self._values("defaults overridden", dict.fromkeys(floats, Pattern("moved")))
        for name in names[:_EACH]:
            # Changing a default is ordinary use, so it is tried whatever the tolerance.
            yield Trial(f"{name} overridden", [self._sizes], {name: Pattern("moved")})

    def _constants(self) -> Iterator[Trial]:
        def of(name: str) -> Iterator[Trial]:
            found, count = self._special(name), self._counts[name]
            if count >= SETTING and set(found) == set(self._roles[name].bounds(self._sizes) or ()):
                return  # the ordinary samples already index the first and last row
            for start in range(0, len(found), count)[:_EACH]:
                items = found[start : start + count]
                what = f"{name} among {some(map(repr, items), 4)}"
                yield self._values(what, {name: Pattern("among", items)}, self._gain(items))
            yield from (self._set({name: value}) for value in found[:_EACH] if len(found) > 1)

        names = self._of("text", "index", "length", "integer", "float")
        return _interleaved(of(name) for name in names[: 4 * _EACH] if self._counts[name] > 1)

    def _integers(self) -> Iterator[Trial]:
        def of(name: str) -> Iterator[Trial]:
            if has_telling_name(name):
                yield Trial(f"{name} as plain numbers", [self._sizes], {name: Pattern("unnamed")})
            if self._generator.kinds[name] != "integer" or self._roles[name].sizing:
                return
            least, most = integer_range(self._dtypes[name])
            for what, pattern in (
                ("negative", Pattern("signed", -5)),
                *(
                    (f"{time:.1e} for", Pattern("among", [time + step for step in (0, 10, 61)]))
                    for time in _TIMES
                    if 2 * time < most or time == _TIMES[0] < most
                ),
                ("large", Pattern("signed", 300)),
                ("largest", Pattern("among", [min(most, _LARGE_INTEGER)])),
                ("smallest", Pattern("among", [max(least, -_LARGE_INTEGER)])),
            ):
                # A model may cast these to floats, so they count as extreme values.
                if self._most_gain > _LARGE_INTEGER or what == "negative" or most < 256:
                    gain = abs(np.ravel(pattern.value)[0].item())
                    yield Trial(f"{what} {name}", [self._sizes], {name: pattern}, True, gain)

        names = self._of("integer", "index") + [
            n for n in self._floats if self._counts[n] <= SETTING
        ]
        return _interleaved(map(of, names[:_EACH]))

    def _containers(self) -> Iterator[Trial]:
        for name, value in self._generator.inputs.items():
            if value.type.HasField("optional_type"):
                yield Trial(f"no {name}", [self._sizes], {name: Pattern("absent")})
            elif value.type.HasField("sequence_type"):
                for items in (1, 8):
                    patterns = {name: Pattern("items", items)}
                    yield Trial(f"{items} in the sequence {name}", [self._sizes], patterns)

    def _tables(self) -> Iterator[Trial]:
        for name in self._of("index")[:_EACH]:
            low, high = self._roles[name].bounds(self._sizes) or (0, 0)
            sizes = []
            # Grow the batch if there is one: the cost is linear in it.
            for dim in self._batches + self._lengths:
                if dim in self._generator.sizes.dims[name]:
                    times = math.ceil((high - low + 1) / max(self._counts[name], 1))
                    sizes.append(self._at({dim: self._sizes[dim] * times}))
            if sizes:
                yield Trial(f"every row that {name} picks", sizes, {name: Pattern("rows")})

    def random(self) -> Iterator[Trial]:
        """Yield trials that change several things at once, for branches that none has reached."""
        rng = np.random.default_rng(self._generator.seed % 2**64)
        special = {name: self._special(name) for name in list(self._counts)[: 4 * _EACH]}
        marks = sorted(self._generator.lengths.marks, reverse=True)[:_EACH]
        lengths = [1, 2, _LONG[-1], *(mark + step for mark in marks for step in (0, 1))]
        gains = [gain for gain in (1, 30, 1e4) if gain <= self._most_gain]

        def pick(items: Sequence[T]) -> T:
            return items[int(rng.integers(len(items)))]

        for number in itertools.count(1):
            patterns, gain = {}, pick(gains)
            for name, found in special.items():
                if name in self._floats and rng.random() < 0.4:
                    patterns[name] = Pattern("signed", pick([gain, -gain]))
                elif found and rng.random() < 0.8:
                    patterns[name] = Pattern("among", [pick(found)])
            free = (self._batches + self._lengths)[:_EACH]
            sizes = self._at({name: pick(lengths) for name in free if rng.random() < 0.3})
            trial = self._values(f"combination {number}", patterns, gain)
            yield Trial(trial.name, [sizes], patterns, trial.extreme, gain)


def _interleaved(groups: Iterable[Iterable[Trial]]) -> Iterator[Trial]:
    return filter(None, itertools.chain.from_iterable(itertools.zip_longest(*groups)))
