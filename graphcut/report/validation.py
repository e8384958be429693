"""What `validate` prints, and the one line that other commands print of their check."""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence

from graphcut.check.results import Conversion, FailingSample, OutputCheck, Validation
from graphcut.errors import some
from graphcut.report.advice import again, typed, unused_name
from graphcut.report.terminal import figure, line, show_cpu_nodes, show_device, table, verbose
from graphcut.shown import Table, show_dims
from graphcut.units import count

_HEADER = ["value", "of", ">largest difference", "at", ">out of tolerance", ">cosine", ">top-1", ""]
#: The most samples named in one line; --json has them all.
_NAMES = 10
#: The most values that differ to list without --verbose.
_FAILURES = 6


def differences(result: Validation, failed_only: bool = False) -> Table:
    """Return each value's figures: failures first, and optimised runs only where they differ."""
    shown = [
        output
        for output in result.outputs
        if not output.ok or not (failed_only or (output.optimised and not output.max_abs_error))
    ]
    shown.sort(key=lambda output: (output.ok, -output.max_abs_error))
    return Table(_HEADER, list(map(_row, shown)))


def _row(output: OutputCheck) -> list[str]:
    subject = output.subject + ", optimised" * output.optimised
    if output.problem:
        return [output.name, subject, "-", "-", "-", "-", "-", f"DIFFERS: {output.problem}"]
    by_element = not output.judged_by or "elements" in output.judged_by
    return [
        output.name,
        subject,
        figure(output.max_abs_error),
        str(output.where or "-"),
        _percent(output.share_out_of_tolerance) if by_element else "-",
        "-" if output.cosine is None or output.where == [] else _cosine(output),
        "-" if output.top1 is None else _percent(output.top1),
        "ok" if output.ok else "DIFFERS",
    ]


def _percent(share: float) -> str:
    """Only none rounds to 0%, and only all to 100%."""
    if 0 < share < 0.0001:
        return "<0.01%"
    return f"{share if share >= 1 else min(share, 0.9999):.2%}"


def _cosine(output: OutputCheck) -> str:
    """Return six decimals, or as many as tell the cosine from a limit that it misses."""
    cosine, least = output.cosine or 0, output.tolerance.get("min_cosine", -1)
    decimals = next((n for n in range(6, 16) if cosine >= least or round(cosine, n) < least), 16)
    return f"{cosine:.{decimals}f}"


def _by_elements(output: OutputCheck) -> str:
    rtol, atol = output.tolerance.get("rtol", 0), output.tolerance.get("atol", 0)
    terms = [f"{atol:.2g}"] * bool(atol) + [f"{rtol * 100:.3g}% of the value"] * bool(rtol)
    allowed = " + ".join(terms) or "0"
    if output.max_abs_error and not math.isfinite(output.max_abs_error):
        return "NaN or infinity in one model alone"
    if output.max_abs_error or not output.share_out_of_tolerance:
        return f"largest difference {output.max_abs_error:.2g}; tolerance {allowed}"
    return f"{_percent(output.share_out_of_tolerance)} of its strings differ"


def reason(outputs: Sequence[OutputCheck]) -> str:
    """Return the worst figure by each measure that judged `outputs`, with its tolerance."""
    found = []
    if judged := [output for output in outputs if "min_cosine" in output.tolerance]:
        worst = min(judged, key=lambda o: (o.cosine or 0) - o.tolerance["min_cosine"])
        found.append(f"cosine {_cosine(worst)}; needs {worst.tolerance['min_cosine']}")
    if judged := [output for output in outputs if "min_top1" in output.tolerance]:
        worst = min(judged, key=lambda o: (o.top1 or 0) - o.tolerance["min_top1"])
        needed = f"{worst.tolerance['min_top1'] * 100:g}%"
        found.append(f"top-1 agreement {_percent(worst.top1 or 0)}; needs {needed}")
    judged = [output for output in outputs if "elements" in output.judged_by]
    if judged or not found:
        found.append(_by_elements(max(judged or outputs, key=lambda o: o.max_abs_error)))
    return " ".join(f"({text})" for text in found)


def _where(result: Validation) -> str:
    where = show_device(result.provider, result.device, result.python, result.onnxruntime)
    if result.across_runtimes:
        where += " against graphcut's own cpu"
    elif result.reference_provider != result.provider:
        where += f" against {result.reference_provider}"
    if result.host_parts:
        where += f", with {count(len(result.host_parts), 'host part')} on cpu"
    return where


def _mismatch(result: Validation) -> str:
    failed = [output for output in result.outputs if not output.ok]
    if not failed:
        return result.problems[0].splitlines()[0] if result.problems else "nothing was compared"
    plain = [output for output in failed if not output.optimised]
    worst = max(plain or failed, key=lambda output: (bool(output.problem), output.max_abs_error))
    found = f"'{worst.name}' differs" + " once onnxruntime optimises it" * (not plain)
    found += f": {worst.problem}" if worst.problem else f" {reason([worst])}"
    others = len({output.name for output in failed}) - 1
    return found + f", as {'does' if others == 1 else 'do'} {others:,} more" * bool(others)


def verdict(result: Validation) -> str:
    """Return one line: whether the models agree, why, and by what tolerance."""
    if result.status == "skipped":
        return "not validated"
    if result.status == "unchecked":
        return "NOT CHECKED" + ": nothing was compared" * (not result.elements)
    if not result.ok:
        where = f" on {_where(result)}" if result.samples else ""
        return f"MISMATCH{where}: {_mismatch(result)}"
    samples = count(result.samples, "sample")
    differing = [output for output in result.outputs if output.where is not None]
    if not differing:
        found = f"identical in {samples}, with no tolerance needed"
    elif result.exact:
        found = f"identical in {samples}, and within tolerance once optimised {reason(differing)}"
    else:
        found = f"within tolerance in {samples} {reason(differing)}"
    if result.provider != "cpu":
        found += f"; {count(len(result.cpu_nodes), 'node')} stayed on the CPU"
    return f"validated on {_where(result)}: {found}"


def details(result: Validation) -> list[str]:
    """Return what was tried, for --verbose, pages and CI reports."""
    lines = []
    if result.elements:
        amount = f"{count(result.elements, 'element')} in {count(result.samples, 'sample')}"
        lines.append(f"compared {amount} with onnxruntime's optimisations off")
    if optimised := [output for output in result.outputs if output.optimised]:
        how = "within tolerance" if all(output.ok for output in optimised) else "DIFFERENT"
        how = how if any(o.where is not None or not o.ok for o in optimised) else "identical"
        number = result.coverage.optimised_samples
        which = f"{number:,} of them were" if number > 1 else "one of them was"
        which = "it was" if result.samples == 1 else which
        lines.append(f"{which} also run with default optimisations: {how}")
        if moved := result.optimisation_error:
            lines.append(f"optimising alone changes the reference's outputs by up to {moved:.2g}")
    lines += _coverage(result)
    if result.cpu_nodes:
        lines.append(show_cpu_nodes(result.cpu_nodes))
    return lines


def mapping(result: Validation) -> list[str]:
    """Say how the reference was adapted, if the candidate records edits."""
    edits = some(result.edits)
    return [f"compared through the edits that the candidate records: {edits}"] if edits else []


def next_steps(result: Validation) -> list[str]:
    """Return what helps to act on a mismatch."""
    lines = []
    noise = result.reference_self_error
    if noise is not None and (noise or result.provider != "cpu"):
        lines.append(f"the reference differs from itself by up to {noise:.3g} between two sessions")
    if failing := result.failing_sample:
        sizes = f" ({show_dims(failing.dims)})" if failing.dims else ""
        lines.append(f"first seen in the sample '{failing.name}'{sizes}")
        lines += _commands(result, failing)
    return lines + (advice(result.conversion) if result.conversion else [])


def _commands(result: Validation, failing: FailingSample) -> Iterator[str]:
    feeds, replaced = list[str](), list[str]()
    if failing.file:
        feeds, replaced = ["--feeds", str(failing.file)], ["--feeds", "--dim"]
        yield f"to run it again: {again(*feeds, without=replaced)}"
    elif not failing.given and not failing.name.startswith("ordinary"):
        yield f"to keep that sample: {again('--save-sample', unused_name('sample', '.npz'))}"
        return  # bisect would not try it
    values_differ = any(not output.ok for output in result.outputs)
    if (
        values_differ
        and typed()[:1] == ["validate"]
        and result.provider == result.reference_provider
    ):
        yield f"to find where: {again(*feeds, command='bisect', without=replaced)}"


def advice(found: Conversion) -> list[str]:
    figures = f"cosine {found.cosine:.6f}"
    figures += "" if found.top1 is None else f", top-1 agreement {found.top1:.2%}"
    least = "0.99" if found.kind == "quantised" else "0.999"
    return [
        f"the candidate is {found.kind}, and the default tolerance is for exact rewrites",
        f"on ordinary inputs it has {figures}; to judge by that: {again('--min-cosine', least)}",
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
        lines.append(f"sizes tried: {sizes}" + f"; a table has {limit} positions" * bool(limit))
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


headline = verdict


def show(result: Validation) -> None:
    if not verbose.get() and (sizes := size_ranges(result.dims)):
        line(f"sizes tried: {sizes}")
    for text in mapping(result):
        line(text)
    show_check(result)


def show_check(result: Validation) -> None:
    """Print a check. Without --verbose, one that passed is a single line."""
    if verbose.get():
        if result.outputs:
            table(*differences(result))
        for text in details(result):
            line(text)
    elif len((failed := differences(result, failed_only=True)).rows) > 1:
        table(*failed, _FAILURES)
    last = verdict(result)
    for problem in result.problems if result.status == "mismatch" else ():
        if not last.endswith(problem):
            for text in problem.split("\n"):
                line(text)
    for text in next_steps(result):
        line(text)
    line(last)
