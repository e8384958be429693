"""`graphcut bisect`."""

from __future__ import annotations

from typing import Any

import click

from graphcut.cli import common


@common.command(
    "bisect",
    epilog=common.example(
        "bisect model.onnx rewritten.onnx --reproducer repro/",
        "bisect model.onnx int8.onnx --min-cosine 0.995 --repair mixed.onnx",
    ),
)
@click.argument("reference", type=common.PATH)
@click.argument("candidate", type=common.PATH, required=False)
@common.list_option("--providers", "A,B", "Run the two sides on these, such as cpu,cuda.")
@click.option(
    "--accumulate", is_flag=True, help="Let each side use its own values, so errors build up."
)
@common.list_option("--scope", "PATTERN", "Compare only these nodes.")
@click.option(
    "--reproducer",
    type=common.PATH,
    metavar="DIR",
    help="Write the smallest failing model and its inputs.",
)
@click.option(
    "--repair",
    type=common.PATH,
    metavar="OUT",
    help="Write the candidate with as little of the reference as it takes to pass.",
)
@common.map_option
@click.option(
    "--ignore-edits",
    is_flag=True,
    help="Compare the models as they are, without the edits that the candidate records.",
)
@common.check_options
@common.html_option
@common.json_option
def command(**options: Any) -> int:
    """Find the nodes at which two models differ.

    Tensors are paired by structure, weights and values, whatever their names.
    The layers of a quantised or float16 candidate are ranked by the
    error that each causes at the outputs.

    With one model and no --providers, it is compared with what
    onnxruntime's optimisations make of it; with --python, that runtime is compared with the CPU.
    """
    from graphcut.api.bisect import bisect
    from graphcut.check.conversion.repaired import RepairInterrupted
    from graphcut.report.bisect import show

    def keeping_the_ranking(**given: Any) -> Any:
        try:
            return bisect(**given)
        except RepairInterrupted as interruption:
            return interruption.result

    if isinstance(options["providers"], list):
        options["providers"] = ",".join(options["providers"])
    return common.finish(keeping_the_ranking, show, **options)
