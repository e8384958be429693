"""The command line: each command parses, calls the API, renders and gives an exit code."""

from __future__ import annotations

import gc
import os
import signal
import sys
from collections.abc import Sequence
from typing import NoReturn

import click

from graphcut.cli import bisect, extract, inspect, prune, recompute, run, split, topo, validate
from graphcut.errors import GraphcutError
from graphcut.report.text import fail

INTERRUPTED = 130


@click.group(
    commands=[
        m.command for m in (split, extract, topo, prune, recompute, validate, bisect, run, inspect)
    ],
    context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 100},
    epilog="\b\nExample:\n  graphcut split model.onnx --tags",
)
@click.version_option(package_name="graphcut")
def cli() -> None:
    """Split, reorder and prune ONNX models, and check that they compute the same.

    \b
    Exit codes:
      0  done, and checked unless --no-validate
      1  results differ, or the candidate does not load
      2  bad input or usage; nothing changed
      3  could not check: the provider is missing, or the reference does not run
    """


def invoke(arguments: Sequence[str]) -> int:
    """Run a command and return its exit code."""
    as_json = "--json" in arguments
    try:
        return int(cli.main(list(arguments), "graphcut", standalone_mode=False) or 0)
    except click.exceptions.NoArgsIsHelpError as error:
        error.show()
        return 2
    except click.UsageError as error:
        hint = f"\nsee '{error.ctx.command_path} --help'" if error.ctx else ""
        return fail(error.format_message() + hint, 2, as_json)
    except GraphcutError as error:
        return fail(str(error), error.exit_code, as_json)
    except click.Abort:
        return fail("interrupted", INTERRUPTED, as_json)
    except MemoryError:
        return fail("graphcut ran out of memory", 2, as_json)
    except Exception as error:
        if os.environ.get("GRAPHCUT_DEBUG"):
            raise
        hint = "this is a fault in graphcut; set GRAPHCUT_DEBUG=1 to see where"
        return fail(f"{type(error).__name__}: {error}\n{hint}", 2, as_json)


def main() -> NoReturn:
    signal.signal(signal.SIGTERM, signal.default_int_handler)  # so that staged files are removed
    gc.set_threshold(200_000, 50, 100)  # a graph is many small lists, and no garbage
    sys.exit(invoke(sys.argv[1:]))
