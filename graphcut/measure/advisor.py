"""The commands that `inspect` suggests, each with a comment that says how it would help."""

from __future__ import annotations

import math
import shlex
from collections.abc import Sequence
from dataclasses import dataclass

from graphcut.analysis.inside import specialize_command
from graphcut.analysis.selectors import selecting_flags
from graphcut.analysis.timeline import Timeline
from graphcut.ir.model import Model
from graphcut.ir.ops import op_of
from graphcut.ir.values import facts_of
from graphcut.measure.probe import Probe
from graphcut.measure.process import ProcessMemory
from graphcut.measure.process_estimate import output_bytes, run_bytes, session_bytes
from graphcut.measure.taken import Opened

#: Ordering is suggested if it reaches this share of the peak.
_WORTH = 0.95
#: A tensor waits long if it lives for this share of the run, and at least this many steps.
_LONG_SHARE, _LONG_STEPS = 0.2, 8
#: Slicing is suggested if this few tensors are most of a peak of at least this many bytes.
_FEW, _WORTH_SLICING = 6, 1 << 20
#: Mapping is suggested if it leaves this share of a process, after these allowances.
_WORTH_MAPPING, _PACKING, _ROOM = 0.75, 12 << 20, 1.2


@dataclass(frozen=True)
class Advisor:
    model: Model
    file: str
    #: The flags for the sizes that the user gave.
    size_flags: Sequence[str]
    probe: Probe

    @property
    def _with_sizes(self) -> str:
        return shlex.join([self.file, *self.size_flags])

    def to_specialize(self, branches: list[Opened], peak: int) -> list[str]:
        model, probe, found = self.model, self.probe, []
        for first in branches[:1]:
            label = first.model.index.label(first.node)
            for branch in dict.fromkeys([first.branch, "then", "else"]):
                if (flags := selecting_flags(model, first.node, branch, probe.feeds)) is not None:
                    command = specialize_command(self.file, flags)
                    found.append(f"{command}  # keeps only the {branch} branch of {label}")
        facts = probe.sized(model)
        for value in model.graph.output:
            shape, declared = facts[value.name].shape or (), facts_of(value.type).dims or ()
            computed = model.index.dag.producer[model.index.ids[value.name]] >= 0
            axes = [axis for axis, size in enumerate(shape[:-1]) if axis and size > 1]
            if computed and axes and 2 * (facts[value.name].size or 0) > peak >= _WORTH_SLICING:
                # A length is the likeliest axis: a dynamic one that is not the batch.
                dynamic = [n for n, dim in enumerate(declared) if n and not isinstance(dim, int)]
                axis = min(axes, key=lambda n: n not in dynamic)
                command = specialize_command(
                    self.file, ["--slice", f"{value.name}[{':,' * axis}-1:]"]
                )
                return [
                    *found,
                    f"{command}  # this output is most of the peak; keep the part you need",
                ]
        return found

    def to_fit(self, model: Model, timeline: Timeline) -> list[str]:
        if timeline.peak < _WORTH_SLICING:
            return []
        index, returned = model.index, set(model.output_names)
        sliceable = {
            name
            for node in index.nodes
            if op_of(node).tile
            for name in node.output
            if name not in returned
        }
        alive = timeline.alive(timeline.bytes.index(timeline.peak))[:_FEW]
        if 2 * sum(t.bytes or 0 for t in alive if t.name in sliceable) <= timeline.peak:
            return []
        why = "a few large tensors make the peak; compute them in slices"
        return [f"graphcut fit {self._with_sizes}  # {why}"]

    def to_map(self, process: ProcessMemory, peak: int) -> list[str]:
        """Suggest a limit that mapping alone should meet, with room for the estimate's error."""
        run = run_bytes(peak, output_bytes(self.model, self.probe.sized(self.model)))
        needed = session_bytes(self.model) + _PACKING + max(run, process.run_bytes) * _ROOM
        if needed > process.private_bytes * _WORTH_MAPPING:
            return []
        limit = math.ceil(needed / (10 << 20)) * 10
        why = "weights are much of the process; map them from a data file"
        return [f"graphcut fit {self._with_sizes} --max-memory {limit}MiB  # {why}"]

    def to_reorder(
        self, dead: list[str], timeline: Timeline, best: int, measured: int | None
    ) -> list[str]:
        name = self._with_sizes
        found = (
            [f"graphcut prune {shlex.quote(self.file)}  # removes the dead nodes"] if dead else []
        )
        if best < _WORTH * min(timeline.peak, measured or timeline.peak):
            ratio = timeline.peak / max(best, 1)
            found.append(
                f"graphcut topo --mem-efficient {name}  # a peak about {ratio:.1f}x lower, by the estimate"
            )
        if timeline.bytes and 2 * best > timeline.peak:
            steps, alive = len(timeline.bytes), timeline.alive(timeline.bytes.index(timeline.peak))
            waiting = (
                t.bytes or 0
                for t in alive
                if t.last - t.first > max(steps * _LONG_SHARE, _LONG_STEPS) and t.last < steps - 1
            )
            if 2 * sum(waiting) > timeline.peak:
                found.append(
                    f"graphcut recompute {name}  # most of the peak waits long for its readers"
                )
        return found
