"""`graphcut split`."""

from __future__ import annotations

from typing import Any

import click

from graphcut.cli import common

_BARE = "\0"


def _patterns(
    _context: click.Context, _option: click.Parameter, items: tuple[str, ...]
) -> dict[str, list[str]]:
    tags: dict[str, list[str]] = {}
    for name, pattern in common.pairs(items, "NAME=PATTERN"):
        tags.setdefault(name, []).append(pattern)
    return tags


@click.command(
    "split",
    epilog=common.example(
        "split model.onnx --tags",
        "split model.onnx --tag 'low=layer.{0..2}' --tag 'high=layer.{3..5}'",
    ),
)
@click.argument("model", type=common.PATH, required=False, metavar="MODEL")
@common.output_option("MODEL_split", "DIR")
@click.option(
    "--tags",
    is_flag=False,
    flag_value=_BARE,
    metavar="[FILE|A,B]",
    help="Cut by the model's own tags or modules, by a tags file, or by the names given.",
)
@click.option(
    "--tag",
    "patterns",
    multiple=True,
    metavar="NAME=PATTERN",
    callback=_patterns,
    help="Tag the nodes that match. Repeatable.",
)
@click.option("--depth", type=int, metavar="N", help="How many levels of modules --tags goes down.")
@click.option(
    "--on-cycle",
    type=click.Choice(["runs", "absorb", "error"], case_sensitive=False),
    default="runs",
    help="What to do with tags that depend on each other. [default: runs]",
)
@common.off_flag("--no-parent", "parent", "Write no parent.onnx.")
@click.option("--dry-run", is_flag=True, help="Print the parts, and write nothing.")
@common.memory_options
@common.write_options
@common.json_option
def command(
    model: str | None, tags: str | None, patterns: dict[str, list[str]], **options: Any
) -> int:
    """Cut a model into parts, with a parent and a manifest."""
    if model is None and tags not in (None, _BARE):  # --tags has taken the model's name
        model, tags = tags, _BARE
    if model is None:
        raise click.UsageError("Missing argument 'MODEL'.")
    if patterns and tags not in (None, _BARE):
        raise click.UsageError("--tags with a value and --tag exclude each other")
    if tags is None and not patterns:
        raise click.UsageError("say where to cut: --tags or --tag")
    from graphcut.api.split import split

    return common.finish(
        split, model, tags=patterns or (True if tags == _BARE else tags), **options
    )
