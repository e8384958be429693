"""What samples that a search never saw prove of new inputs."""

from __future__ import annotations

import math
from dataclasses import dataclass
from typing import Literal

from graphcut.check.results import Validation
from graphcut.units import count

_LEVEL = 0.95
#: The share of new inputs that should pass, where each sample is judged by itself.
_USUAL_CLAIM = 0.95
_BISECTIONS = 50


@dataclass(frozen=True)
class Confidence:
    """A bound for inputs that are drawn as the feeds were. This class is public."""

    unseen_samples: int
    #: `passing` is the share of inputs within tolerance, and `top1` the top-1 agreement.
    measure: Literal["passing", "top1"]
    #: The measure on the unseen samples, and what it is at least, with the confidence `level`.
    observed: float
    lower_bound: float
    level: float
    #: What is to be shown, and the unseen samples that takes at the observed rate, if any number does.
    claim: float
    samples_needed: int | None

    @classmethod
    def of(cls, passed: Validation, unseen: int, attempts: int) -> Confidence:
        """`passed` is the verdict on the unseen samples, for the last of `attempts` models.

        Each attempt could pass by luck, so each gets half of the risk that is left. The bound is
        Hoeffding's, which counts a sample as one trial however many rows it has.
        """
        risk = (1 - _LEVEL) / 2**attempts
        ranked = [
            (o.top1 or 0.0, o.tolerance["min_top1"])
            for o in passed.outputs
            if "min_top1" in o.tolerance
        ]
        observed, claim = min(
            ranked, key=lambda pair: pair[0] - pair[1], default=(1.0, _USUAL_CLAIM)
        )
        gap = _divergence(observed, claim) if observed > claim else 0
        needed = max(math.ceil(-math.log(risk) / gap), 1) if gap else None
        bound = _lower_bound(observed, unseen, risk)
        return cls(unseen, "top1" if ranked else "passing", observed, bound, _LEVEL, claim, needed)

    def lines(self) -> list[str]:
        if not self.unseen_samples:
            lines = ["the search saw every sample, so nothing is known of new inputs"]
        else:
            unseen = f"{count(self.unseen_samples, 'sample')} that the search never saw"
            bound = f"{math.floor(self.lower_bound * 1000) / 1000:.1%}"
            sure = f"with {self.level:.0%} confidence"
            lines = [
                f"top-1 agreement is {self.observed:.1%} on {unseen}: {sure}, at least {bound} on new inputs"
                if self.measure == "top1"
                else f"it passes on {unseen}: {sure}, at least {bound} of new inputs pass"
            ]
        if self.lower_bound < self.claim and self.samples_needed:
            lines.append(
                f"to show {self.claim * 100:g}% takes {self.samples_needed:,} unseen samples, "
                f"so about {2 * self.samples_needed:,} feeds"
            )
        elif self.lower_bound < self.claim:
            lines.append(f"no number of samples shows {self.claim * 100:g}% at this rate")
        return lines


def _divergence(observed: float, true: float) -> float:
    """Return the Kullback-Leibler divergence between two coins."""
    pairs = (observed, true), (1 - observed, 1 - true)
    return sum(p * math.log(p / q) if q else math.inf for p, q in pairs if p)


def _lower_bound(observed: float, trials: int, risk: float) -> float:
    """Return the least true share that gives `observed` with a probability of `risk`."""
    low, high = 0.0, observed
    for _ in range(_BISECTIONS if trials else 0):
        middle = (low + high) / 2
        if trials * _divergence(observed, middle) > -math.log(risk):
            low = middle
        else:
            high = middle
    return low
