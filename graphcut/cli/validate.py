"""`graphcut validate`."""

from __future__ import annotations

import os
from pathlib import Path
from typing import Any

import click

from graphcut.cli import common
from graphcut.errors import GraphcutError


@common.command(
    "validate",
    epilog=common.example("validate model.onnx model_split/ --provider cpu --junit report.xml"),
)
@click.argument("reference", type=common.PATH)
@click.argument("candidate", type=common.PATH, required=False)
@click.option("--junit", type=common.PATH, metavar="FILE", help="Also write a JUnit report.")
@click.option(
    "--save-sample",
    type=common.PATH,
    metavar="FILE",
    help="On a mismatch, write the inputs that show it, as an .npz for --feeds.",
)
@common.map_option
@click.option(
    "--ignore-edits",
    is_flag=True,
    help="Compare the models as they are, and not through the edits that the candidate records.",
)
@common.check_options
@common.html_option
@common.json_option
def command(reference: str, candidate: str | None, junit: str | None, **options: Any) -> int:
    """Check that two models compute the same.

    CANDIDATE is a model or a split folder. Without it, REFERENCE on the provider, or in the
    runtime of --python, is compared with itself on the CPU.
    """
    from graphcut.api.validate import validate
    from graphcut.check.results import Validation
    from graphcut.report.ci import write_reports
    from graphcut.report.validation import show
    from graphcut.storage.guard import check_output

    if junit:
        check_output(Path(junit), "JUnit report", "--junit")
    provider = options["provider"]
    alone = options["python"] or ("cuda" if provider == "auto" else provider)
    title = f"{candidate or alone} against {reference}"
    summary = os.environ.get("GITHUB_STEP_SUMMARY")
    files = Path(junit) if junit else None, Path(summary) if summary else None

    def validate_and_report(**options: Any) -> Validation:
        try:
            result = validate(reference, candidate, **options)
        except GraphcutError as error:  # or CI would show the report of an earlier run
            write_reports(Validation("unchecked", problems=[str(error)]), title, *files)
            raise
        write_reports(result, title, *files)
        return result

    return common.finish(validate_and_report, show, **options)
