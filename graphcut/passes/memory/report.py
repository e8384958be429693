"""What the memory search reports, for `fit`, `recompute` and `topo --mem-efficient` alike."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field

from graphcut.analysis.timeline import Timeline
from graphcut.measure.process import ProcessMemory
from graphcut.measure.timing import OtherSize
from graphcut.shown import Curve, Report, Section, Table, sentence, show_dims
from graphcut.units import count, show_size

#: A ratio closer to 1 than this would print as 1.00x.
_NOTABLE = 1.005


@dataclass(frozen=True)
class TradeOff:
    """One plan: its estimated peak, and the estimated share of run time that it adds."""

    peak_bytes: int
    added_time: float


@dataclass(frozen=True)
class SlicedRegion:
    """Nodes that are computed in slices."""

    #: The innermost module that holds them, and the node whose body they are in, if any.
    scope: str
    inside: str | None
    first_node: str
    last_node: str
    nodes: int
    #: The region's largest tensor, its size when whole, and the axis along which it is sliced.
    tensor: str
    tensor_bytes: int
    axis: int
    #: At the sizes planned for. A Loop makes more trips on a longer input.
    slices: int
    #: More than 1 if earlier passes gather statistics.
    passes: int
    unrolled: bool


@dataclass(frozen=True)
class MappedWeights:
    """How a session holds the weights that it would otherwise copy, by their bytes in the file."""

    #: Left to be copied, mapped as they are, and mapped in a packed form that the file has too.
    private_bytes: int
    unpacked_bytes: int
    packed_bytes: int
    #: What the file saves by holding equal weights once.
    shared_bytes: int
    #: How many weights were divided into pieces.
    divided: int


@dataclass(frozen=True, kw_only=True)
class MemoryReport(Report):
    """Sizes are in bytes. A peak is that of the activations: it leaves out inputs and weights."""

    _key: str = field(repr=False, compare=False)
    dims: dict[str, int]
    #: The part that this is about; None for a whole model.
    part: str | None = None
    #: The provider that `fit` wrote the result for, and the one that the figures are from.
    provider: str | None = None
    measured_on: str | None = None
    budget: int | None = None
    #: None with no budget, and where nothing was measured.
    within_budget: bool | None = None
    max_memory: int | None = None
    #: Likewise.
    within_max_memory: bool | None = None
    max_slowdown: float | None = None
    #: The methods that the result has; none if it is the original.
    used: list[str]
    reordered: bool
    pins: int
    regions: list[SlicedRegion]
    #: The nodes that are computed again, and the blocks of the forward sweep that they are from.
    copies: int
    blocks: int = 0
    costs: str = "count"
    #: Whether shapes were hidden from onnxruntime, to turn off its buffer pools.
    hidden_shapes: bool
    #: Estimates: the peaks, and the share of run time added.
    estimated_before: int
    estimated_after: int
    added_time: float
    #: Estimates for the graph as onnxruntime fuses it; None with `--no-pin`.
    fused_before: int | None
    fused_after: int | None
    #: How many tensors have a size that could only be guessed.
    unknown_sizes: int
    #: For ordering alone: the lowest estimate of any order found, a peak that none can beat, and
    #: whether the order written reaches that.
    best_found: int | None = None
    lower_bound: int | None = None
    optimal: bool = False
    #: The peaks in a session with default optimisations; None where nothing ran.
    measured_before: int | None
    measured_after: int | None
    #: A whole process with default options; None off the CPU.
    process_before: ProcessMemory | None = None
    process_after: ProcessMemory | None = None
    #: What its runs add to the loaded session, and the quickest of them.
    growth_before: int | None = None
    growth_after: int | None = None
    seconds_before: float | None = None
    seconds_after: float | None = None
    #: The ratio of those times, and whether other work on the machine disturbed them.
    slowdown: float | None = None
    machine_busy: bool = False
    #: The same at a small and at an odd size.
    other_sizes: list[OtherSize] = field(default_factory=list)
    weights: MappedWeights | None = None
    #: A command that would go lower.
    next_command: str | None = None
    weight_bytes_before: int
    weight_bytes_after: int
    #: The largest tensor that is still whole at the peak, and what keeps the peak from falling.
    largest_tensor: str | None = None
    largest_tensor_bytes: int | None = None
    obstacle: str | None = None
    #: Whether the search left plans out, for lack of time.
    cut_short: bool = False
    #: The plans that were found, by their estimates, the quickest first.
    curve: list[TradeOff]
    _timelines: Mapping[str, Timeline] = field(default_factory=dict, repr=False, compare=False)

    @property
    def key(self) -> str:  # type: ignore[override]
        return self._key

    @property
    def _peaks(self) -> tuple[str, int | None, int]:
        """The best kind of figure that there is, and the peaks before and after."""
        if self.measured_after is not None:
            return "measured", self.measured_before, self.measured_after
        if self.fused_after is not None:
            return "estimated", self.fused_before, self.fused_after
        return "estimated", self.estimated_before, self.estimated_after

    def finding(self) -> str:
        how, before, after = self._peaks
        subject = f"the {how} peak"
        if self._key == "fit" and (old := self.process_before) and (new := self.process_after):
            subject = "a process's private memory" + ", by the estimate," * (not new.measured)
            before, after = old.private_bytes, new.private_bytes
        found = f"{subject} stays at {show_size(after)}"
        if change := ratio(before or 0, after):
            found = f"{subject} goes from {show_size(before)} to {show_size(after)}, {change}"
            if self.slowdown and not self.machine_busy:
                found += f", in {self.slowdown:.2f}x the time"
        return " ".join(map(sentence, [found, *self._outcome()]))

    def sections(self) -> Iterator[Section]:
        of = f" of {self.part}" * bool(self.part) + f" at {show_dims(self.dims)}" * bool(self.dims)
        figures = Table(["", ">before", ">after", ">change"], list(self._figures()))
        yield Section(
            "Before and after", [f"memory{of}", figures, *self._outcome(), *self._caveats()]
        )
        if self.regions:
            header = ["region", ">nodes", "largest tensor", ">its size", ">axis", ">slices", "as"]
            regions = Table(header, list(map(self._row, self.regions)))
            yield Section("Regions that were sliced", [regions], detail=True)
        if self.lower_bound is not None:
            estimate = (
                f"as written, without onnxruntime's fusions, the estimate goes from "
                f"{show_size(self.estimated_before)} to {show_size(self.estimated_after)}"
            )
            bound = f"no order goes below {show_size(self.lower_bound)}"
            yield Section(
                "Estimates", [estimate, bound + ", so this one is optimal" * self.optimal], True
            )
        if len(self.curve) > 1:
            how, before, after = self._peaks
            points = {"original": (before or 0, 1.0), "result": (after, self.slowdown or 0)}
            measured = {name: p for name, p in points.items() if how == "measured" and all(p)}
            plans = [(plan.peak_bytes, plan.added_time) for plan in self.curve]
            yield Section("Memory against time", [Curve(plans, measured, self.budget)], detail=True)

    def _figures(self) -> Iterator[list[str]]:
        how, old_peak, new_peak = self._peaks
        peak = _sizes(f"peak of activations, {how}", old_peak, new_peak)
        old, new = self.process_before, self.process_after
        if self._key != "fit":
            yield peak
        if old and new and (new.measured or self._key == "fit"):
            yield from self._process_figures(old, new)
        if self._key == "fit":
            yield peak
        if self.seconds_after is not None:
            yield _times("time of a run", self.seconds_before, self.seconds_after)
        if self.slowdown is None and (self.added_time or self.used):
            yield ["time of a run, estimated", "", "", f"{1 + self.added_time:.2f}x"]
        if self.weights and old and new:
            if new.cold_seconds is not None:
                yield _times("  with a cold page cache", None, new.cold_seconds)
            if new.load_seconds is not None:
                yield _times("time to load", old.load_seconds, new.load_seconds)

    def _process_figures(self, old: ProcessMemory, new: ProcessMemory) -> Iterator[list[str]]:
        def row(
            name: str, before: int | None, after: int | None, change: bool = False
        ) -> list[str]:
            cells = _sizes(name, before, after)
            for at, side in ((1, old), (2, new)):
                cells[at] = "about " * (bool(cells[at]) and not side.measured) + cells[at]
            return cells if change else [*cells[:3], ""]

        estimated = ", estimated" * (not new.measured)
        yield row(f"whole process, private{estimated}", old.private_bytes, new.private_bytes, True)
        if self._key == "fit":
            yield row("  while loading", old.loading_bytes, new.loading_bytes)
            yield row("  weights and session", old.weights_bytes, new.weights_bytes)
            yield row("  added by runs", old.run_bytes, new.run_bytes)
        if self.weights:
            if new.mapped_bytes is not None:
                yield row("mapped from files", old.mapped_bytes, new.mapped_bytes)
            yield [*_sizes("size on disk", old.file_bytes, new.file_bytes)[:3], ""]

    def _outcome(self) -> Iterator[str]:
        done = [
            f"slices {count(len(self.regions), 'region')}" * bool(self.regions),
            f"recomputes {count(self.copies, 'node')}" * bool(self.copies),
            "reorders the nodes" * (set(self.used) - {"weights"} == {"order"}),
            "hides shapes from onnxruntime's buffer pools" * self.hidden_shapes,
            "needs the data file beside it, from which it maps its weights" * bool(self.weights),
        ]
        if any(done):
            whom = f", fitted for {self.provider}," * bool(self.provider)
            *first, last = filter(None, done)
            yield f"the result{whom} {', '.join(first)}{' and ' * bool(first)}{last}"
        elif self.budget is None and self.max_memory is None:
            where = f" on {self.provider}" * bool(self.provider)
            yield f"no plan was found that gains anything{where}, so the original is kept"
        whose = "its" if any(done) else "the original's"
        if self.budget is not None:
            how = "is within" if self.within_budget else "is estimated to fit"
            peak = f"{whose} peak of activations, {show_size(self._peaks[2])},"
            yield f"{peak} {how} the budget of {show_size(self.budget)}"
        if self.max_memory is not None:
            how = "is within" if self.within_max_memory else "is estimated to fit"
            yield f"{whose} whole process {how} the limit of {show_size(self.max_memory)}"

    def _caveats(self) -> Iterator[str]:
        yield from map(_other_size, self.other_sizes)
        if self.machine_busy:
            limit = f"; the estimate is {1 + self.added_time:.2f}x" * bool(self.used)
            yield f"the machine was too busy to tell the time of a run{limit}"
        old, new = self.process_before, self.process_after
        if old and new and new.measured and not old.measured:
            yield "the original is too large to load whole here, so its figures are estimates"
        if self.weights and self.weights.packed_bytes:
            yield (
                f"{show_size(self.weights.packed_bytes)} of the file are weights packed for this "
                "kind of CPU; on another it computes the same, but may hold them privately"
            )
        if self.provider and self.measured_on not in (None, self.provider):
            yield (
                f"nothing ran on {self.provider}: the figures are from {self.measured_on}, "
                "and the peak leaves out the scratch of its kernels"
            )
        if self.obstacle and self.budget is None and self.max_memory is None:
            yield f"what stops it: {self.obstacle}"
        if self.next_command:
            yield f"with its weights mapped from a data file, it would go lower: {self.next_command}"
        if self.cut_short and self.budget is None and self.max_memory is None:
            yield "the search was cut short, so this is the lowest found; --effort 4 looks further"
        if self.unknown_sizes:
            yield f"the size of {count(self.unknown_sizes, 'tensor')} is unknown, and was guessed"

    def _row(self, region: SlicedRegion) -> list[str]:
        how = "unrolled" if region.unrolled else "Loop"
        how += f", {region.passes} passes" * (region.passes > 1) + ", nested" * bool(region.inside)
        alike = sum((r.scope, r.inside) == (region.scope, region.inside) for r in self.regions)
        where = region.scope if region.scope and alike == 1 else f"from {region.first_node}"
        figures = show_size(region.tensor_bytes), str(region.axis), f"{region.slices:,}"
        return [where, f"{region.nodes:,}", region.tensor, *figures, how]


def _sizes(name: str, before: int | None, after: int | None) -> list[str]:
    cells = ("" if size is None else show_size(size) for size in (before, after))
    return [name, *cells, ratio(before or 0, after or 0)]


def _times(name: str, before: float | None, after: float) -> list[str]:
    cells = ("" if seconds is None else f"{seconds * 1e3:,.1f} ms" for seconds in (before, after))
    return [name, *cells, f"{after / before:.2f}x" if before else ""]


def _other_size(size: OtherSize) -> str:
    figures = []
    if size.private_after is not None:
        before = f" (from {show_size(size.private_before)})" * (size.private_before is not None)
        figures.append(
            f"{show_size(size.private_after)}{before}" + " in one run" * (size.runs == 1)
        )
    if size.seconds_before and not size.machine_busy:
        figures.append(f"{size.seconds_after / size.seconds_before:.2f}x the time")
    elif size.machine_busy:
        figures.append("too busy to time")
    else:
        figures.append(f"{size.seconds_after * 1e3:,.1f} ms")
    return f"at {'a small' if size.kind == 'small' else 'an odd'} size, {show_dims(size.dims)}: {', '.join(figures)}"


def ratio(before: float, after: float) -> str:
    if before > after * _NOTABLE > 0:
        return f"{before / after:.2f}x lower"
    return f"{after / before:.2f}x higher" if after > before * _NOTABLE > 0 else ""
