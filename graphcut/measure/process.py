"""What a user's process pays for a model: its growth, and the time of a run."""

from __future__ import annotations

from contextlib import ExitStack, closing, suppress
from typing import NamedTuple

from graphcut import progress
from graphcut.ir.model import Model
from graphcut.measure.probe import Probe
from graphcut.ort.worker import RunError, Worker

#: Two models run in turn at least and at most this often. In between, they go on for this many
#: seconds, or for longer while the second seems too slow, as noise only ever adds time.
_FEWEST_ROUNDS, _MOST_ROUNDS = 2, 200
_SECONDS, _SECONDS_IF_SLOW = 0.5, 8.0
#: After this many rounds, a ratio this far above the limit is no noise.
_SURE_ROUNDS, _NOISE = 6, 1.15


class ProcessCost(NamedTuple):
    #: None where the system does not tell, or the tensors are on a device.
    growth: int | None
    seconds: float


def process_cost(probe: Probe, model: Model) -> ProcessCost | None:
    """Run a model in a process of its own, in a session with no option changed."""
    if not (provider := probe.provider):
        return None
    progress.step("measuring a process with default options")
    with (
        suppress(RunError),
        closing(Worker(provider.environment.python)) as worker,
        probe.runtime.open(
            model, "default", provider=provider, use="stock", worker=worker
        ) as session,
    ):
        growth, seconds = session.growth_and_time(probe.feeds)
        return ProcessCost(growth if provider.is_host else None, seconds)
    return None


def slowdown(probe: Probe, before: Model, after: Model, limit: float) -> float | None:
    """Return the ratio of the quickest runs. On the CPU they are timed in CPU time on one thread,
    which other work on the machine disturbs least."""
    if not (provider := probe.provider):
        return None
    progress.step("measuring time")
    with suppress(RunError), ExitStack() as stack:
        sessions = [
            stack.enter_context(probe.runtime.open(m, "default", provider=provider, use="time"))
            for m in (before, after)
        ]
        times: list[list[float]] = [[], []]
        for done in range(1, _MOST_ROUNDS + 1):
            for session, taken in zip(sessions, times, strict=True):
                taken.append(session.time(probe.feeds, provider.is_host))
            ratio = min(times[1]) / min(times[0]) if min(times[0]) else 1.0
            in_doubt = ratio > limit and (done < _SURE_ROUNDS or ratio < limit * _NOISE)
            spent = sum(map(sum, times))
            if done >= _FEWEST_ROUNDS and spent > (_SECONDS_IF_SLOW if in_doubt else _SECONDS):
                break
        return ratio
    return None


def process_costs(
    probe: Probe, before: Model, after: Model
) -> tuple[ProcessCost, ProcessCost] | tuple[None, None]:
    """Return the costs of a model and of its rewrite, if both run."""
    old = process_cost(probe, before)
    new = old and (old if after is before else process_cost(probe, after))
    return (old, new) if old and new else (None, None)
