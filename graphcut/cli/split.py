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


@common.command(
    "split",
    epilog=common.example(
        "split model.onnx --tags",
        "split model.onnx --unsupported Erf,NonZero --explain",
        "split model.onnx --for webgpu --lower",
        "split model.onnx --max-memory 512MiB",
        "split model.onnx --tag 'low=layer.{0..2}' --tag 'high=layer.{3..5}'",
    ),
)
@click.argument("model", type=common.PATH, required=False, metavar="MODEL")
@common.output_option("MODEL_split", "DIR")
@click.option(
    "--tags",
    is_flag=False,
    flag_value=_BARE,
    multiple=True,
    metavar="[FILE|A,B]",
    help="Cut by the model's own tags or modules, by a tags file, or by the names given. Repeatable.",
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
@common.list_option("--unsupported", "OPS", "Ops that the accelerator lacks: a list, or a file.")
@common.list_option("--supported", "OPS", "All the ops that it has: a list, or a file.")
@click.option(
    "--for",
    "for_provider",
    metavar="PROVIDER",
    help="Ask this provider which nodes it takes, and give the rest to the host.",
)
@click.option(
    "--lower", is_flag=True, help="First spell unsupported ops with others, as convert does."
)
@click.option(
    "--min-nodes",
    type=click.IntRange(1),
    default=1,
    metavar="N",
    help="Give smaller accelerator parts to the host.",
)
@click.option("--explain", is_flag=True, help="Say why each node went to its device.")
@click.option("--parts", type=int, metavar="N", help="Cut into N parts of even size.")
@click.option("--max-memory", metavar="SIZE", help="Cut into the fewest parts that each fit SIZE.")
@click.option(
    "--balance",
    type=click.Choice(["memory", "time"], case_sensitive=False),
    default="memory",
    help="What to even out; time takes a profile. [default: memory]",
)
@common.type_option
@common.off_flag("--no-parent", "parent", "Write no parent.onnx.")
@click.option("--shared-data", is_flag=True, help="Put all weights in one data file, each once.")
@click.option("--dry-run", is_flag=True, help="Print the parts, and write nothing.")
@common.memory_options
@common.write_options
@common.html_option
@common.json_option
def command(
    model: str | None, tags: tuple[str, ...], patterns: dict[str, list[str]], **options: Any
) -> int:
    """Cut a model into parts, with a parent and a manifest."""
    named = [item for item in tags if item != _BARE]
    if model is None and named:  # --tags has taken the model's name
        model = named.pop()
    if "" in named:
        raise click.UsageError("--tags names no tag")
    if model is None:
        raise click.UsageError("Missing argument 'MODEL'.")
    if patterns and named:
        raise click.UsageError("--tags with a value and --tag exclude each other")
    others = [
        options[name]
        for name in ("for_provider", "unsupported", "supported", "parts", "max_memory")
    ]
    if not tags and not patterns and others == [None] * len(others):
        raise click.UsageError(
            "say where to cut: --tags, --tag, --for, --unsupported, --supported, --parts or --max-memory"
        )
    from graphcut.api.split import split
    from graphcut.report.split import show

    listed = named[0] if len(named) == 1 else named
    return common.finish(
        split, show, model, tags=patterns or listed or bool(tags) or None, **options
    )
