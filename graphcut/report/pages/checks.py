"""The pages of `validate` and `bisect`."""

from __future__ import annotations

import math

from graphcut.check.bisect_result import BisectResult, LayerSearch
from graphcut.check.results import Validation
from graphcut.errors import some
from graphcut.report import bisect, charts, ranking, validation
from graphcut.report.charts import Bar
from graphcut.report.page import Content, Note, Page, Section, ShellCommand, Verdict
from graphcut.report.pages import shared
from graphcut.report.terminal import recorded, show_cpu_nodes
from graphcut.shown import sentence
from graphcut.units import count

_CULPRIT = "culprit", "no culprit"


def _bars(
    bars: list[Bar], note: str, axis: str, kinds: tuple[str, str], shares: bool = False
) -> list[Content]:
    exact, bars = sum(not bar.value for bar in bars), [bar for bar in bars if bar.value]
    if not bars:
        return []
    note += f" The worst {charts.BARS} of {len(bars):,} are drawn." * (len(bars) > charts.BARS)
    note += (
        f" The other {exact:,} have no error." if exact > 1 else " One other has no error." * exact
    )
    return [Note(note), charts.errors(bars, axis, kinds, shares)]


def _validate_finding(result: Validation) -> str:
    if result.status == "unchecked":
        return "The models could not be checked."
    if result.ok:
        how = "exactly" if result.exact else "within the tolerance"
        return f"The candidate matches the reference {how}, on {count(result.samples, 'sample')}."
    failed = list(dict.fromkeys(output.name for output in result.outputs if not output.ok))
    if not failed:
        return "The candidate does not match the reference."
    return f"The candidate differs from the reference in {some(map(repr, failed), 2)}."


def validate_page(result: Validation) -> Page:
    bars = [
        Bar(
            o.name + f" of {o.subject}" * (o.subject != "model") + ", optimised" * o.optimised,
            math.inf if o.problem or math.isnan(o.max_abs_error) else o.max_abs_error,
            not o.ok,
        )
        for o in result.outputs
        if not o.optimised or not o.ok
    ]
    bars.sort(key=lambda bar: (not bar.bad, -bar.value))
    note = "The candidate against the reference, over all samples."
    contents = _bars(bars, note, "largest absolute difference", ("differs", "within tolerance"))
    contents += [validation.differences(result)] if result.outputs else []
    sizes = validation.size_ranges(result.dims)
    given = result.coverage.given_samples
    kinds = ["given"] * bool(given) + ["generated"] * (given < result.samples)
    inputs = f"{' and '.join(kinds)} inputs"
    return Page(
        _validate_finding(result),
        f"Checked on {inputs}{sizes and f', at {sizes}'}." if result.samples else "",
        shared.verdict_of(result),
        [
            Section("Differences", contents),
            Section("What to do", validation.next_steps(result)),
            Section("What was tried", [*validation.mapping(result), *validation.details(result)]),
        ],
    )


def _by_node(result: BisectResult) -> tuple[str, Verdict, list[Section]]:
    bars = [
        Bar(module.scope or "(no scope)", module.error, bool(module.culprits))
        for module in sorted(result.modules, key=lambda module: -module.error)
    ]
    chart = _bars(
        bars, "The largest relative error of any node in each module.", "relative error", _CULPRIT
    )
    finding = f"None of {count(result.nodes, 'node')} differs by more than the tolerance."
    if culprits := bisect.worst_first(result):
        first, which = culprits[0], "first" if result.accumulate else "worst"
        found = f"{len(culprits):,} of {count(result.nodes, 'node')} {'is' if len(culprits) == 1 else 'are'} at fault"
        finding = (
            f"{found}{f'. The {which} is' if culprits[1:] else ':'} {first.node} ({first.op})."
        )
    return (
        finding,
        Verdict(sentence(bisect.summary(result)), "bad" if culprits else "good"),
        [
            Section("Error by module", chart),
            Section("Culprits", recorded(bisect.show_culprits, result)),
            Section("All modules", recorded(bisect.show_modules, result)),
        ],
    )


def _by_layer(result: BisectResult, search: LayerSearch) -> tuple[str, Verdict, list[Section]]:
    bars = [
        Bar(
            layer.node,
            layer.share if math.isfinite(layer.output_error) else math.inf,
            place < len(result.culprits),
        )
        for place, layer in enumerate(result.ranking)
    ]
    layers = count(search.changed, "converted layer")
    finding = f"None of {layers} stands out as a culprit."
    if result.culprits and bars:
        harm = (
            f"{bars[0].value:.0%} of the error"
            if math.isfinite(bars[0].value)
            else "NaN or no result"
        )
        finding = (
            f"Of {layers}, the worst is {bars[0].name}: alone, it causes {harm} at the outputs."
        )
    verdict = Verdict(
        sentence(ranking.outputs_verdict(search)), "good" if search.within_tolerance else "bad"
    )
    repaired: list[Content] = []
    if repair := result.repair:
        repaired += recorded(ranking.show_repair, repair, search)
        if repair.output is None:
            finding += " No repair was found."
        else:
            finding += f" The repair takes {count(len(repair.layers), 'layer')} from the reference."
            after = shared.verdict_of(repair.validation)
            verdict = Verdict(f"As given: {verdict.text}\nAs repaired: {after.text}", after.tone)
    note = "Each layer was converted alone, and the outputs compared with the reference's."
    worst = [
        *_bars(bars, note, "share of the squared error", _CULPRIT, shares=True),
        *recorded(ranking.show_layers, result, None),
    ]
    found = recorded(ranking.show_search, result, search, bisect.sides(result))
    return (
        finding,
        verdict,
        [
            Section("The worst layers", worst),
            Section("The repair", repaired),
            Section("The search", found),
        ],
    )


def bisect_page(result: BisectResult) -> Page:
    finding, verdict, sections = (
        _by_layer(result, result.search) if result.search else _by_node(result)
    )
    if result.cpu_nodes:
        sections.append(Section("Where nodes ran", [show_cpu_nodes(result.cpu_nodes)]))
    if command := result.reproduce_with:
        sections.append(Section("To reproduce it", [ShellCommand(command)]))
    sizes = validation.size_ranges(result.dims, result.assumed_dims)
    samples = f"Compared on {count(result.samples, 'sample')}{sizes and f', at {sizes}'}."
    return Page(finding, samples, verdict, sections)
