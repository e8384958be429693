"""What `validate` prints, and the one line that other commands print of their check."""

from __future__ import annotations

import shlex
from collections.abc import Sequence

from graphcut.check.results import Conversion, OutputCheck, Validation
from graphcut.errors import some
from graphcut.report.terminal import figure, line, show_cpu_nodes, show_device, table
from graphcut.shown import show_dims
from graphcut.units import count

HEADER = ["value", "of", ">max abs", ">max rel", "at", ">out of tol.", ">cosine", ">top-1", ""]
#: The most samples named in one line; --json has them all.
_NAMES = 10


def rows(result: Validation) -> list[list[str]]:
    """Return the table: failures first, and optimised runs only where they fail."""
    shown = [output for output in result.outputs if not output.optimised or not output.ok]
    return [_row(output) for output in sorted(shown, key=lambda o: (o.ok, -o.max_abs_error))]


def _row(output: OutputCheck) -> list[str]:
    subject = output.subject + ", optimised" * output.optimised
    if output.problem:
        return [output.name, subject, "-", "-", "-", "-", "-", "-", f"DIFFERS: {output.problem}"]
    by_element = not output.judged_by or "elements" in output.judged_by
    return [
        output.name,
        subject,
        figure(output.max_abs_error),
        figure(output.max_rel_error),
        "-" if output.where is None else str(output.where),
        f"{output.share_out_of_tolerance:.2%}" if by_element else "-",
        "-" if output.cosine is None else f"{output.cosine:.6f}",
        "-" if output.top1 is None else f"{output.top1:.2%}",
        "ok" if output.ok else "DIFFERS",
    ]


def verdict(result: Validation) -> str:
    if result.status == "skipped":
        return "not validated"
    if result.status == "unchecked":
        return "NOT CHECKED" + ": nothing was compared" * (not result.elements)
    if not result.samples:
        return "MISMATCH: nothing was compared"
    where = show_device(result.provider, result.device, result.python, result.onnxruntime)
    if result.across_runtimes:
        where += " against graphcut's own cpu"
    elif result.reference_provider != result.provider:
        where += f" against {result.reference_provider}"
    if result.host_parts:
        where += f", with {count(len(result.host_parts), 'host part')} on cpu"
    amount = f"{count(result.elements, 'element')} in {count(result.samples, 'sample')}"
    if not result.ok:
        agree = bool(result.outputs) and all(output.ok for output in result.outputs)
        also = ", which are within tolerance" * agree
        return f"MISMATCH on {where}: compared {amount}{also}"
    optimised = [output.max_abs_error for output in result.outputs if output.optimised]
    also = f"; with default optimisations, within {max(optimised):.2g}" if optimised else ""
    if optimised and not max(optimised):
        also = "; identical with default optimisations" + " too" * result.exact
    elif optimised and any({"cosine", "top1"} & {*o.judged_by} for o in result.outputs):
        also = "; with default optimisations too"
    elif optimised and result.optimisation_error:
        also += f" (they move the reference by {result.optimisation_error:.2g})"
    if optimised and (checked := result.coverage.optimised_samples) < result.samples:
        also += f", in {checked:,} of them"
    how = "identical" if result.exact else "within tolerance"
    if result.provider != "cpu":
        also += f"; {count(len(result.cpu_nodes), 'node')} stayed on the CPU"
    return f"validated on {where}: {amount} {how}{also}"


def details(result: Validation) -> list[str]:
    lines = _coverage(result)
    if result.cpu_nodes:
        lines.append(show_cpu_nodes(result.cpu_nodes))
    noise = result.reference_self_error
    if noise is not None and (noise or result.provider != "cpu"):
        lines.append(f"the reference differs from itself by up to {noise:.3g} between two sessions")
    if failing := result.failing_sample:
        sizes = f" ({show_dims(failing.dims)})" if failing.dims else ""
        lines.append(f"first seen in the sample '{failing.name}'{sizes}")
        if failing.file:
            lines.append(f"to run it again: --feeds {shlex.quote(str(failing.file))}")
        elif not failing.name.startswith("feeds "):
            lines.append("--save-sample FILE.npz saves it for --feeds, here or in bisect")
    return lines + (advice(result.conversion) if result.conversion else [])


def advice(found: Conversion) -> list[str]:
    figures, flags = f"cosine {found.cosine:.6f}", "--min-cosine X"
    if found.top1 is not None:
        figures += f", top-1 agreement {found.top1:.2%}"
        flags += " or --min-top1 SHARE"
    return [
        f"the candidate is {found.kind}, and the default tolerance is for exact rewrites",
        f"on ordinary inputs it has {figures}; to judge by that, pass {flags}",
    ]


def size_ranges(samples: list[dict[str, int]], assumed: Sequence[str] = ()) -> str:
    sizes: dict[str, list[int]] = {}
    for dims in samples:
        for name, size in dims.items():
            sizes.setdefault(name, []).append(size)
    spans = (
        f"{name}={min(seen)}"
        + f"..{max(seen)}" * (min(seen) < max(seen))
        + " (assumed)" * (name in assumed)
        for name, seen in sizes.items()
    )
    return some(spans, 8)


def _coverage(result: Validation) -> list[str]:
    coverage, lines = result.coverage, []
    if sizes := size_ranges(result.dims):
        limit = coverage.length_limit
        lines.append(f"sizes: {sizes}" + f"; a table has {limit} positions" * bool(limit))
    if coverage.branches:
        ran = coverage.branches - len(coverage.branches_not_run)
        lines.append(f"branches run: {ran:,} of {coverage.branches:,}")
    for label, names in (
        ("samples", coverage.samples),
        ("rejected by the reference", coverage.rejected),
        ("overflow in the reference", coverage.overflowed),
        ("too costly to try", coverage.unaffordable),
    ):
        lines += [f"{label}: {some(names, _NAMES)}"] if names else []
    return lines


def show(result: Validation) -> None:
    if result.outputs:
        table(HEADER, rows(result))
    for text in details(result):
        line(text)
    for problem in result.problems if result.status == "mismatch" else ():
        for text in problem.split("\n"):
            line(text)
    line(verdict(result))
