"""`graphcut providers`."""

from __future__ import annotations

from typing import Any

from graphcut.cli import common


@common.command(
    "providers", epilog=common.example("providers", "providers --python openvino/bin/python")
)
@common.runtime_options
@common.json_option
def command(**options: Any) -> int:
    """List the providers that work here, and why others do not."""
    from graphcut.api.providers import providers
    from graphcut.report.providers import show

    return common.finish(providers, show, **options)
