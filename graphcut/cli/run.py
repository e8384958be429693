"""`graphcut run`."""

from __future__ import annotations

from typing import Any

import click

from graphcut.cli import common


@common.command(
    "run", epilog=common.example("run model_split/ --feeds in.npz -o out.npz --on decoder=cuda:1")
)
@click.argument("folder", type=common.PATH, required=False, metavar="MODEL")
@click.option(
    "--feeds",
    type=common.PATH,
    multiple=True,
    required=True,
    metavar="FILE",
    help="Inputs: an .npz, an .npy, a folder of them or a pattern. Repeatable.",
)
@common.output_option("MODEL.out.npz")
@click.option(
    "--on",
    multiple=True,
    metavar="PART=PROVIDER",
    help="Where one part, or all of a device, runs. Repeatable.",
)
@common.provider_options
@click.option("--seed", type=int, metavar="N", help="Seeds random ops. [default: unseeded]")
@click.option(
    "--ray",
    is_flag=False,
    flag_value="local",
    metavar="[ADDRESS]",
    help="Run each part in a Ray actor: on a cluster, or on a new local instance.",
)
@common.json_option
def command(folder: str | None, ray: str | None, on: tuple[str, ...], **options: Any) -> int:
    """Run a model, or the parts of a split folder one after another."""
    if folder is None and ray not in (None, "local"):  # --ray has taken the folder's name
        folder, ray = ray, "local"
    if folder is None:
        raise click.UsageError("Missing argument 'MODEL'.")
    from graphcut.api.run import run
    from graphcut.report.run import show

    return common.finish(
        run, show, folder, ray=ray or False, on=dict(common.pairs(on, "PART=PROVIDER")), **options
    )
