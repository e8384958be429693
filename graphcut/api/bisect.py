"""`graphcut bisect`."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager, nullcontext
from functools import partial
from pathlib import Path
from typing import Unpack

from graphcut.api.context import CommandContext, as_list, names, open_context
from graphcut.api.diff import whole_model
from graphcut.api.options import CheckOptions, PathLike
from graphcut.api.reproduce import reproducing_command
from graphcut.api.sources import FolderSource, ModelSource
from graphcut.check.bisect_result import (
    BisectResult,
    Compared,
)
from graphcut.check.blame import blame
from graphcut.check.comparison import Comparison
from graphcut.check.conversion.ranking import Ranking
from graphcut.check.conversion.repaired import (
    RepairInterrupted,
    check_repair,
    with_repair_tolerance,
    write_repair,
)
from graphcut.check.joints import with_names_of
from graphcut.check.opening import open_branches
from graphcut.check.precision import conversion
from graphcut.check.reproducer import check_folder
from graphcut.errors import CheckError, InputError, MismatchError
from graphcut.ir.inline import flattened
from graphcut.ir.model import Model
from graphcut.ir.node_names import with_unique_node_names
from graphcut.ir.pins import take_pins
from graphcut.ort.providers import AUTO, CPU, Provider, parse_name
from graphcut.ort.worker import RunError
from graphcut.storage.guard import check_output
from graphcut.storage.read import read_optimised
from graphcut.storage.temporary import temporary_folder


def bisect(
    reference: ModelSource | FolderSource,
    candidate: ModelSource | FolderSource | None = None,
    *,
    providers: str | Sequence[str] | None = None,
    accumulate: bool = False,
    scope: str | Sequence[str] | None = None,
    reproducer: PathLike | None = None,
    repair: PathLike | None = None,
    map: Mapping[str, str] | None = None,
    **options: Unpack[CheckOptions],
) -> BisectResult:
    """Find the nodes at which two models, two providers or two levels of optimisation differ.

    The layers of a quantised or float16 candidate are ranked by their effect on the outputs.
    `repair` is where to write the candidate with the worst of them taken from the reference.
    `map` pairs tensors of the reference with those that the candidate calls otherwise.
    """
    listed = [parse_name(name, auto=False) for name in names(providers) or ()]
    if providers is not None and len(listed) != 2:
        raise InputError("--providers names two, such as cpu,cuda")
    warnings: list[str] = []
    opened = partial(_whole_model, inline=repair is None, warn=warnings.append)
    with (
        opened(reference, "model") as (path, model),
        nullcontext((None, None)) if candidate is None else opened(candidate, "candidate") as (
            other_path,
            other,
        ),
        open_context(path, options, CheckOptions, reference=model, providers=listed) as context,
        temporary_folder() as scratch,
    ):
        context.warnings += warnings
        inputs = [*filter(None, (path, other_path)), *context.feed_files]
        if reproducer is not None:
            check_folder(Path(reproducer), inputs)
        runtime = context.runtime
        if repair is not None:
            check_repair(model, other)
            check_output(Path(repair), "model", "--repair", inputs)
        pair = _providers(context, listed, alone=other is None)
        types = context.probe.types
        both = Comparison(
            runtime,
            context.samples,
            context.tolerance,
            lambda m: types.typed(m, m.index.names),
            context.warn,
        )
        repairable = _is_repairable(model, other)
        if other:
            other = with_names_of(model, other, map or {}, context.warn)
        elif map:
            raise InputError("--map pairs the tensors of two models, and there is only one")
        stated = list(map or ()) if other else None
        if other and repair is None:  # a repaired model must keep all its branches
            both, other = open_branches(both, other, pair[1].name)
        across = bool(listed) or pair[0] != pair[1]
        compared: Compared = "models" if other else "providers" if across else "optimisations"
        patterns = None if scope is None else as_list(scope)
        folder = None if reproducer is None else Path(reproducer)
        # Harm is measured at the outputs, so a model that shares none is compared node by node.
        ranks = other and not {*model.output_names}.isdisjoint(other.output_names)
        if (
            other
            and ranks
            and ((kind := conversion(both.reference, [other])) or repair is not None)
        ):
            both = both if repair is None else with_repair_tolerance(both, other)
            ranking = Ranking(both, other, pair, kind, patterns, accumulate, repair is not None)
            found = ranking.found(folder)
            found |= {
                "repair": None if repair is None else write_repair(both, ranking, Path(repair))
            }
        else:
            if other is None:
                other = model if across else _optimised(context, scratch)
                both, other = open_branches(both, other, pair[1].name)
            insists = bool(listed) or runtime.requested != AUTO
            found = blame(both, other, pair, patterns, accumulate, folder, insists, stated)
        python, release = pair[1].origin
        result = BisectResult(
            compared=compared,
            provider=pair[1].name,
            reference_provider=pair[0].name,
            accumulate=accumulate,
            reproduce_with=found["reproducer"]
            and reproducing_command(found["reproducer"], compared, pair, context.settings),
            repairable=repairable,
            samples=len(found["dims"]),
            warnings=context.warnings,
            device=pair[1].device,
            software=pair[1].software,
            python=python,
            onnxruntime=release,
            assumed_dims=context.assumed(next(iter(found["dims"]), ())),
            **found,
        )
    if result.repair and result.repair.interrupted:
        raise RepairInterrupted(result)
    return result


def _is_repairable(reference: Model, candidate: Model | None) -> bool:
    try:
        check_repair(reference, candidate)
    except InputError:
        return False
    return True


def _providers(
    context: CommandContext, listed: list[str], alone: bool
) -> tuple[Provider, Provider]:
    """Return where the reference runs, and where the candidate does."""
    runtime = context.runtime
    first, second = (runtime.find(name) for name in listed or [runtime.requested] * 2)
    if alone and second.environment.python and (not listed or first.name == CPU):
        first = runtime.finder.own_cpu
    elif alone and not listed and not second.writes_graph:
        context.warn(f"{second.name} does not show its optimised graph, so it is compared with cpu")
        first = runtime.host
    runtime.use(first)
    return first, second


def _optimised(context: CommandContext, scratch: Path) -> Model:
    """Return the model as a default session rewrites it."""
    try:
        with context.runtime.open(context.reference):
            pass
    except RunError as error:
        raise CheckError(f"the reference does not load: {error}") from None
    try:
        with context.runtime.open(context.reference, "default", save=True) as session:
            for file in session.folder.glob("optimised.*"):
                file.rename(scratch / file.name)
    except RunError as error:
        raise MismatchError(
            f"the model does not load with default optimisations: {error}"
        ) from None
    proto = read_optimised(scratch / "optimised.onnx", to_run=True)
    return Model(proto, take_pins(proto))


@contextmanager
def _whole_model(
    source: ModelSource | FolderSource, name: str, inline: bool, warn: Callable[[str], None]
) -> Iterator[tuple[Path, Model]]:
    """Give the path of `source`, and its model: merged, and with `inline` without functions."""
    with whole_model(source, name, warn) as (path, model):
        model = with_unique_node_names(model, ())[0]
        yield path, flattened(model) if inline else model
