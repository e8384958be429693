"""What the memory search reports, for `fit`, `recompute` and `topo --mem-efficient` alike."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field

from graphcut.analysis.timeline import Timeline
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
    #: A process with default options: what three runs make it grow by, and the quickest of them.
    growth_before: int | None = None
    growth_after: int | None = None
    seconds_before: float | None = None
    seconds_after: float | None = None
    #: The result's run time over the original's.
    slowdown: float | None = None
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

    @property
    def _time(self) -> float | None:
        before, after = self.seconds_before, self.seconds_after
        return after / before if before and after else None

    def finding(self) -> str:
        how, before, after = self._peaks
        found = f"the {how} peak stays at {show_size(after)}"
        if change := ratio(before or 0, after):
            found = f"the {how} peak goes from {show_size(before)} to {show_size(after)}, {change}"
            found += f", in {self._time:.2f}x the time" if self._time else ""
        return " ".join(map(sentence, [found, *self._outcome()]))

    def sections(self) -> Iterator[Section]:
        of = f" of {self.part}" * bool(self.part) + f" at {show_dims(self.dims)}" * bool(self.dims)
        heading = f"memory{of}; the peak leaves out inputs and weights"
        figures = Table(["", ">before", ">after", ">change"], list(self._figures()))
        yield Section("Before and after", [heading, figures, *self._outcome(), *self._caveats()])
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
            points = {"original": (before or 0, 1.0), "result": (after, self._time or 0)}
            measured = {name: p for name, p in points.items() if how == "measured" and all(p)}
            plans = [(plan.peak_bytes, plan.added_time) for plan in self.curve]
            yield Section("Memory against time", [Curve(plans, measured, self.budget)], detail=True)

    def _figures(self) -> Iterator[list[str]]:
        how, old_peak, new_peak = self._peaks
        for name, before, after in (
            (f"peak, {how}", old_peak, new_peak),
            ("growth of a default process", self.growth_before, self.growth_after),
        ):
            if after is not None:
                shown = "not run" if before is None else show_size(before)
                yield [name, shown, show_size(after), ratio(before or 0, after)]
        if self._time:
            times = (f"{(s or 0) * 1e3:,.1f} ms" for s in (self.seconds_before, self.seconds_after))
            yield ["time of a run", *times, f"{self._time:.2f}x"]
        elif self.added_time:
            yield ["time, estimated", "", "", f"{1 + self.added_time:.2f}x"]

    def _outcome(self) -> Iterator[str]:
        done = [
            f"slices {count(len(self.regions), 'region')}" * bool(self.regions),
            f"recomputes {count(self.copies, 'node')}" * bool(self.copies),
            "reorders the nodes" * (self.used == ["order"]),
            "hides shapes from onnxruntime's buffer pools" * self.hidden_shapes,
        ]
        if any(done):
            whom = f", fitted for {self.provider}," * bool(self.provider)
            yield f"the result{whom} {', and '.join(filter(None, done))}"
        elif self.budget is None:
            where = f" on {self.provider}" * bool(self.provider)
            yield f"no plan was found that gains anything{where}, so the original is kept"
        if self.budget is not None:
            how = "is within" if self.within_budget else "is estimated to fit"
            yield f"{'it' if any(done) else 'the original'} {how} the budget of {show_size(self.budget)}"

    def _caveats(self) -> Iterator[str]:
        if self.provider and self.measured_on not in (None, self.provider):
            yield (
                f"nothing ran on {self.provider}: the figures are from {self.measured_on}, "
                "and the peak leaves out the scratch of its kernels"
            )
        if self.obstacle and self.budget is None:
            yield f"what stops it: {self.obstacle}"
        if self.cut_short:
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


def ratio(before: float, after: float) -> str:
    if before > after * _NOTABLE > 0:
        return f"{before / after:.2f}x lower"
    return f"{after / before:.2f}x higher" if after > before * _NOTABLE > 0 else ""
