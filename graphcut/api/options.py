"""The options that mean the same in every command."""

from __future__ import annotations

import os
from collections.abc import Mapping, Sequence
from typing import Any, Literal, TypedDict

PathLike = str | os.PathLike[str]
#: An `.npz` file, a `test_data_set` folder, or values by input name.
Feed = PathLike | Mapping[str, Any]


class InputOptions(TypedDict, total=False):
    """On what, and where, a model runs."""

    feeds: Feed | Sequence[Feed] | None
    dims: Mapping[str, int] | None
    provider: str
    seed: int


class CheckOptions(InputOptions, total=False):
    """How results are compared."""

    rtol: float | None
    atol: float | None
    min_cosine: float | None


class WriteOptions(CheckOptions, total=False):
    """How a model is rewritten and written."""

    validate: bool
    pin: bool
    control_edges: Sequence[tuple[str, str]]
    storage: Literal["keep", "external", "inline"]
    dump_dir: PathLike | None
