"""`graphcut fit`."""

from __future__ import annotations

from typing import Any

import click

from graphcut.cli import common


@common.command(
    "fit",
    epilog=common.example(
        "fit model.onnx --feeds sample.npz",
        "fit model.onnx --feeds sample.npz --max-memory 200MiB",
        "fit model.onnx --dim sequence_length=4096 --budget 200MiB",
    ),
)
@click.argument("model", type=common.PATH)
@common.output_option("MODEL.fit.onnx")
@click.option(
    "--max-memory",
    metavar="SIZE",
    help="The private memory of a whole process to fit, weights included, by the quickest plan.",
)
@click.option(
    "--budget",
    metavar="SIZE",
    help="The peak of activations to fit, by the quickest plan. [default: the lowest peak]",
)
@click.option(
    "--max-slowdown",
    type=float,
    metavar="X",
    help="A run may take X times as long. [default: 1.15, or no limit with a limit on memory]",
)
@common.list_option("--use", "METHODS", "Only some of order, chunk, recompute and weights.")
@common.list_option(
    "--unsupported", "OPS", "Ops not to add: a list, or a file. Loop unrolls the slices."
)
@click.option(
    "--for",
    "for_provider",
    metavar="PROVIDER",
    help="Write only what stays on this provider, which need not be here. [default: --provider]",
)
@common.effort_option
@common.write_options
@common.html_option
@common.json_option
def command(**options: Any) -> int:
    """Make a model run in less memory: by mapped weights, slices, order and recomputing."""
    from graphcut.api.fit import fit
    from graphcut.report.rewrite import show

    return common.finish(fit, show, **options)
