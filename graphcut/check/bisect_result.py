"""What `bisect` found. These classes are public, and their fields are the JSON keys."""

from __future__ import annotations

import signal
from dataclasses import dataclass, field
from pathlib import Path
from typing import Literal

from graphcut.check.bisect import Finding
from graphcut.check.conversion.report import Repair as Repair
from graphcut.check.results import Conversion, OutputCheck
from graphcut.errors import MismatchError
from graphcut.shown import Result

#: The table of modules opens them for as long as it stays within this many rows.
MODULE_ROWS = 14
Sides = Literal["models", "providers", "optimisations"]


@dataclass(frozen=True)
class Culprit:
    node: str
    op: str
    kind: Literal["mismatch", "crash"]
    tensor: str
    #: The length of the error over that of the reference's tensor; None if there is no telling.
    error: float | None
    max_abs_error: float | None
    cosine: float | None
    #: onnxruntime's message, or how shapes or types differ.
    problem: str | None
    #: Other nodes of the candidate whose values the reference lacks; any may be at fault.
    #: In a conversion, the layer's other nodes in the reference.
    includes: list[str]
    #: In a conversion, as in `RankedLayer`.
    share: float | None = None
    snr_db: float | None = None
    cause: str | None = None
    #: The twins of `node` and `tensor` in the reference.
    reference_node: str | None = None
    reference_tensor: str | None = None


def culprit_of(finding: Finding, node: str, op: str, includes: list[str]) -> Culprit:
    difference = finding.difference
    problem = finding.crash or difference.problem
    return Culprit(
        node=node,
        op=op,
        kind="crash" if finding.crash else "mismatch",
        tensor=finding.name,
        error=None if problem else difference.norm_error,
        max_abs_error=None if problem else difference.max_abs,
        cosine=difference.cosine,
        problem=problem,
        includes=includes,
        reference_node=node,
        reference_tensor=finding.name,
    )


@dataclass(frozen=True)
class RankedLayer:
    #: The reference's node that the layer is named after.
    node: str
    op: str
    scope: str
    tensor: str
    #: All of the layer's nodes in the reference.
    nodes: list[str]
    #: The squared error that it alone causes at the outputs, over that of the whole candidate.
    share: float
    #: The length of that error over that of the outputs.
    output_error: float
    #: The signal-to-noise ratio of its own result; None if that is not finite.
    snr_db: float | None
    #: `clipped`, `coarse`, `weights`, `overflow` or `underflow`, and the same in words.
    cause: str | None
    detail: str | None


@dataclass(frozen=True)
class LayerSearch:
    #: `quantised`, `float16` or `bfloat16`; None for another candidate that is to be repaired.
    conversion: str | None
    layers: int
    #: The layers whose result is not exactly the reference's.
    changed: int
    #: The models that were built and run to rank them.
    runs: int
    within_tolerance: bool
    #: The length of the whole candidate's error over that of the outputs.
    output_error: float
    #: As in `Validation`.
    outputs: list[OutputCheck]
    advice: Conversion | None


@dataclass(frozen=True)
class ModuleError:
    scope: str
    nodes: int
    culprits: int
    error: float
    max_abs_error: float


@dataclass(frozen=True)
class BisectResult(Result, shown_by="bisect"):
    compared: Sides
    #: Where the candidate ran, and where the reference did.
    provider: str
    reference_provider: str
    accumulate: bool
    samples: int
    #: The candidate's nodes whose values were compared.
    nodes: int
    culprits: list[Culprit]
    modules: list[ModuleError]
    reproducer: Path | None
    warnings: list[str]
    #: The candidate's device, and whether a software driver on the CPU stood in for it.
    device: str = "CPU"
    software: bool = False
    #: The interpreter that `--python` named, and its onnxruntime.
    python: str | None = None
    onnxruntime: str | None = None
    #: The candidate's nodes that its provider left on the CPU.
    cpu_nodes: list[str] = field(default_factory=list)
    #: Random nodes, which cannot be compared across providers.
    unchecked: list[str] = field(default_factory=list)
    #: For a conversion: its worst layers, worst first, and how they were found.
    ranking: list[RankedLayer] = field(default_factory=list)
    search: LayerSearch | None = None
    repair: Repair | None = None
    #: The dynamic dimensions of each sample, and those among them that the caller gave no size.
    dims: list[dict[str, int]] = field(default_factory=list)
    assumed_dims: list[str] = field(default_factory=list)
    #: A whole command that shows the fault in `reproducer`.
    reproduce_with: str | None = None
    #: Whether `repair` would be accepted for these two models.
    repairable: bool = False

    @property
    def exit_code(self) -> int:
        if self.repair and self.repair.interrupted:
            return 128 + signal.SIGINT
        if self.repair:
            return 0 if self.repair.output else MismatchError.exit_code
        differs = self.culprits or (self.search and not self.search.within_tolerance)
        return MismatchError.exit_code if differs else 0
