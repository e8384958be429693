"""What `bisect` prints of a conversion: its worst layers, and a repair."""

from __future__ import annotations

import json
import math

from graphcut.check.bisect_result import BisectResult, LayerSearch, RankedLayer
from graphcut.check.conversion.report import Repair
from graphcut.errors import some
from graphcut.report.advice import again, unused_name
from graphcut.report.terminal import figure, line, show_cpu_nodes, table
from graphcut.report.validation import advice, verdict
from graphcut.units import count, show_size

#: The layers on the screen; --json has more.
_SHOWN = 6
#: If the culprits have less than this share together, the error is called spread.
_CONCENTRATED = 0.5


def _share(share: float) -> str:
    return "<0.1%" if 0 < share < 0.001 else f"{share:.1%}"


def _row(layer: RankedLayer, is_culprit: bool) -> list[str]:
    share = _share(layer.share) if math.isfinite(layer.output_error) else "NaN"
    snr = "-" if layer.snr_db is None else f"{layer.snr_db:.1f}"
    return ["culprit" * is_culprit, layer.node, layer.op, share, snr, layer.detail or ""]


def outputs_verdict(search: LayerSearch) -> str:
    if not search.within_tolerance and all(output.ok for output in search.outputs):
        return "the candidate FAILS to load or run"
    cosines = [output.cosine for output in search.outputs if output.cosine is not None]
    top1 = [o.top1 for o in search.outputs if o.top1 is not None and "top1" in o.judged_by]
    figures = [f"relative error {figure(search.output_error)}"]
    if problems := [f"'{o.name}' has {o.problem}" for o in search.outputs if o.problem]:
        figures = problems[:1]
    elif not math.isfinite(search.output_error):
        figures = ["not finite"]
    elif cosines and not search.advice:
        figures.append(f"least cosine {min(cosines):.6f}")
    figures += [f"top-1 agreement {min(top1):.2%}"] if top1 else []
    judged = "within" if search.within_tolerance else "OUT OF"
    return f"the outputs are {judged} tolerance: {', '.join(figures)}"


def show_layers(result: BisectResult, most: int | None) -> None:
    culprits = len(result.culprits)
    if result.ranking:
        snr = ">accumulated SNR dB" if result.accumulate else ">SNR dB"
        rows = [_row(layer, at < culprits) for at, layer in enumerate(result.ranking[:most])]
        header, first = ["", "layer", "op", ">share of error", snr, "cause"], 0 if culprits else 1
        table(header[first:], (row[first:] for row in rows))
        line()


def show(result: BisectResult, search: LayerSearch, where: str) -> None:
    show_layers(result, _SHOWN)
    if result.cpu_nodes:
        line(show_cpu_nodes(result.cpu_nodes))
    line(outputs_verdict(search))
    show_search(result, search, where)
    if result.repair:
        show_repair(result.repair, search)


def show_search(result: BisectResult, search: LayerSearch, where: str) -> None:
    culprits = len(result.culprits)
    for text in advice(search.advice) if search.advice else ():
        line(text)
    found = count(culprits, "culprit") if culprits else "no culprit"
    line(
        f"{found} among {count(search.changed, 'converted layer')}, "
        f"ranked in {count(search.runs, 'run')} on {count(result.samples, 'sample')} ({where})"
    )
    if culprits and (share := sum(c.share or 0 for c in result.culprits)) < _CONCENTRATED:
        line(f"the error is spread over many layers: the culprits have {share:.0%} of it")
    if culprits and result.repairable and not result.repair:
        command = again("--repair", unused_name("repaired", ".onnx"), without=["--scope"])
        line(f"to restore the layers that it takes to pass: {command}")


def show_repair(repair: Repair, search: LayerSearch) -> None:
    line()
    if repair.interrupted:
        line("INTERRUPTED before a repair was found; no file written")
        return
    if repair.output is None or repair.added_bytes is None:
        line(
            "NOT REPAIRED: nothing short of the whole reference was found to pass; no file written"
        )
        return
    if repair.layers:
        line(f"from the reference: {some(repair.layers, 8)}")
        if repair.nodes:
            line(f"for nodes_to_exclude or node_block_list: {json.dumps(repair.nodes)}")
        added = f"{'+' if repair.added_bytes >= 0 else '-'}{show_size(abs(repair.added_bytes))}"
        line(
            f"wrote {repair.output}: {len(repair.layers):,} of {count(search.changed, 'layer')} "
            f"restored, {show_size(repair.weight_bytes)} of weights ({added})"
        )
    else:
        line(f"wrote {repair.output}: the candidate as it is, since it passes")
    line(verdict(repair.validation))
    if repair.confidence:
        for text in repair.confidence.lines():
            line(text)
    elif repair.layers and repair.unseen_samples:
        line(f"the search did not use {repair.unseen_samples:,} of those samples")
    elif repair.layers:
        line("the search used all of those samples; give more --feeds to check it on others")
