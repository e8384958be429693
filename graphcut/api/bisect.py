"""`graphcut bisect`."""

from __future__ import annotations

from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple, Unpack

from graphcut.api.context import CommandContext, as_list, names, open_context
from graphcut.api.diff import whole_model
from graphcut.api.edited import deferred, with_edited_reference
from graphcut.api.options import CheckOptions, PathLike
from graphcut.api.reproduce import reproducing_command
from graphcut.api.sources import FolderSource, ModelSource
from graphcut.check.bisect_result import (
    BisectResult,
    Sides,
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
from graphcut.ir.edits import edits_between, renamed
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
    ignore_edits: bool = False,
    **options: Unpack[CheckOptions],
) -> BisectResult:
    """Find the nodes at which two models, two providers or two levels of optimisation differ.

    The layers of a quantised or float16 candidate are ranked by their effect on the outputs.
    `repair` is where to write the candidate with the worst of them taken from the reference.
    `map` pairs tensors of the reference with those that the candidate calls otherwise. The
    edits that the candidate records are made on the reference too, unless `ignore_edits`.
    """
    listed = [parse_name(name, auto=False) for name in names(providers) or ()]
    if providers is not None and len(listed) != 2:
        raise InputError("--providers names two, such as cpu,cuda")
    if map and (candidate is None or not isinstance(map, Mapping)):
        raise InputError("--map pairs the names of two models, as REFERENCE_NAME=CANDIDATE_NAME")
    request = _Request(
        listed,
        accumulate,
        None if scope is None else as_list(scope),
        None if reproducer is None else Path(reproducer),
        None if repair is None else Path(repair),
    )
    warnings: list[str] = []
    opened = partial(_comparable_model, inline=repair is None, warn=warnings.append)
    others, given = deferred(options, CheckOptions)
    with ExitStack() as stack:
        path, model = stack.enter_context(opened(reference, "model"))
        other_path, other = None, None
        if candidate is not None:
            other_path, other = stack.enter_context(opened(candidate, "candidate"))
        context = stack.enter_context(
            open_context(path, others, CheckOptions, reference=model, providers=listed)
        )
        context.warnings += warnings
        context = with_edited_reference(context, None if ignore_edits else other, given)
        _check_outputs(context, request, other, [*filter(None, (path, other_path))])
        pairs = dict(map or {})
        if other and map and context.reference.proto is not model.proto:
            edited = renamed(edits_between(model, other))
            pairs = {edited.get(name, name): twin for name, twin in map.items()}
        scratch = stack.enter_context(temporary_folder())
        result = _compare(context, request, other, pairs, scratch)
    if result.repair and result.repair.interrupted:
        raise RepairInterrupted(result)
    return result


class _Request(NamedTuple):
    providers: list[str]
    accumulate: bool
    scope: list[str] | None
    reproducer: Path | None
    repair: Path | None


def _check_outputs(
    context: CommandContext, request: _Request, other: Model | None, models: list[Path]
) -> None:
    inputs = [*models, *context.feed_files]
    if request.reproducer:
        check_folder(request.reproducer, inputs)
    if request.repair:
        check_repair(context.reference, other)
        check_output(request.repair, "model", "--repair", inputs)


def _compare(
    context: CommandContext,
    request: _Request,
    other: Model | None,
    pairs: Mapping[str, str],
    scratch: Path,
) -> BisectResult:
    pair = _providers(context, request.providers, alone=other is None)
    types = context.probe.types
    both = Comparison(
        context.runtime,
        context.samples,
        context.tolerance,
        lambda model: types.typed(model, model.index.names),
        context.warn,
    )
    repairable = _is_repairable(context.reference, other)
    compared: Sides
    if other:
        compared, other = "models", with_names_of(context.reference, other, pairs, context.warn)
    elif request.providers or pair[0] != pair[1]:
        compared, other = "providers", context.reference
    else:
        compared, other = "optimisations", _optimised(context, scratch)
    found = _search(both, other, pair, request, pairs if compared == "models" else None)
    python, release = pair[1].origin
    folder = found["reproducer"]
    return BisectResult(
        compared=compared,
        provider=pair[1].name,
        reference_provider=pair[0].name,
        accumulate=request.accumulate,
        reproduce_with=folder and reproducing_command(folder, compared, pair, context.settings),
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


def _search(
    both: Comparison,
    other: Model,
    pair: tuple[Provider, Provider],
    request: _Request,
    stated: Collection[str] | None,
) -> dict[str, Any]:
    """Rank a conversion's layers, or else blame nodes. `stated` is None for a model and itself."""
    listed, accumulate, scope, folder, repair = request
    if not repair:  # a repaired model must keep all its branches
        both = both.with_failure_first(other, pair[1].name)
        both, other = open_branches(both, other, pair[1].name)
    # Harm is measured at the outputs, so a model that shares none is compared node by node.
    can_rank = stated is not None and {*both.reference.output_names} & {*other.output_names}
    if not can_rank or not ((kind := conversion(both.reference, [other])) or repair):
        insists = bool(listed) or both.runtime.requested != AUTO
        return blame(both, other, pair, scope, accumulate, folder, insists, stated)
    both = with_repair_tolerance(both, other) if repair else both
    ranking = Ranking(both, other, pair, kind, scope, accumulate, bool(repair))
    return ranking.found(folder) | {"repair": repair and write_repair(both, ranking, repair)}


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
def _comparable_model(
    source: ModelSource | FolderSource, name: str, inline: bool, warn: Callable[[str], None]
) -> Iterator[tuple[Path, Model]]:
    """Give the path of `source`, and its model: merged, and with `inline` without functions."""
    with whole_model(source, name, warn) as (path, model):
        model = with_unique_node_names(model, ())[0]
        yield path, flattened(model) if inline else model
