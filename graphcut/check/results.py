"""What a comparison found. These classes are public, and their fields are the JSON keys."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import Literal

Status = Literal["match", "mismatch", "unchecked", "skipped"]
EXIT_CODES: dict[Status, int] = {"match": 0, "skipped": 0, "mismatch": 1, "unchecked": 3}


@dataclass(frozen=True)
class OutputCheck:
    """One value of one model, over all samples."""

    name: str
    #: `model`, `parent` or `part NAME`.
    subject: str
    #: Whether the sessions had onnxruntime's default optimisations.
    optimised: bool
    ok: bool
    elements: int
    share_out_of_tolerance: float
    max_abs_error: float
    max_rel_error: float
    #: The index of the largest absolute error.
    where: list[int | str] | None
    cosine: float | None
    #: Why the values could not be compared element by element.
    problem: str | None

    def failure(self) -> str:
        how = self.problem or (
            f"{self.share_out_of_tolerance:.2%} out of tolerance, "
            f"largest error {self.max_abs_error:.3g} at {self.where}"
        )
        level = " with default optimisations" * self.optimised
        return f"'{self.name}' of {self.subject} differs{level}: {how}"


@dataclass
class Validation:
    status: Status
    #: The provider that ran the candidate, and its device; None if nothing ran.
    provider: str | None = None
    device: str | None = None
    samples: int = 0
    #: The dynamic dimensions of each sample.
    dims: list[dict[str, int]] = field(default_factory=list)
    #: The elements compared with optimisations off.
    elements: int = 0
    #: Whether those were all equal.
    exact: bool = False
    outputs: list[OutputCheck] = field(default_factory=list)
    #: What is wrong besides values, or why nothing could be checked.
    problems: list[str] = field(default_factory=list)
    #: On CUDA, the nodes that onnxruntime kept on the CPU.
    cpu_nodes: list[str] = field(default_factory=list)
    #: The largest error that default optimisations alone make in the reference.
    optimisation_error: float | None = None
    #: After a mismatch, the largest error between two sessions of the reference itself.
    reference_self_error: float | None = None
    warnings: list[str] = field(default_factory=list)

    @property
    def ok(self) -> bool:
        """Whether the check was made and passed."""
        return self.status == "match"

    @property
    def exit_code(self) -> int:
        return EXIT_CODES[self.status]

    def failures(self) -> list[str]:
        """Return one line for each thing that differs."""
        return [*self.problems, *(output.failure() for output in self.outputs if not output.ok)]
