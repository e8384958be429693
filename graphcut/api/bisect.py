"""`graphcut bisect`."""

from __future__ import annotations

import math
from collections.abc import Collection, Sequence
from contextlib import nullcontext
from functools import partial
from pathlib import Path
from typing import Literal, Unpack

from graphcut.analysis.scopes import Scopes, outline
from graphcut.api.bisect_result import MODULE_ROWS, Culprit, ModuleError, culprit_of
from graphcut.api.bisect_result import BisectResult as BisectResult
from graphcut.api.context import CommandContext, as_list, names, open_context
from graphcut.api.opening import open_branches, whole_model
from graphcut.api.options import CheckOptions, PathLike
from graphcut.api.ranking import Ranking
from graphcut.api.repair import check_repair, write_repair
from graphcut.api.sources import FolderSource, ModelSource
from graphcut.check.bisect import Bisection, Finding
from graphcut.check.candidate import Candidate
from graphcut.check.precision import conversion
from graphcut.check.randomness import REASON
from graphcut.check.reproducer import check_folder, write_reproducer
from graphcut.check.validate import validate
from graphcut.errors import CheckError, InputError, MismatchError, some
from graphcut.inputs.sizes import dims_of
from graphcut.ir.model import Model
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
    **options: Unpack[CheckOptions],
) -> BisectResult:
    """Find the nodes at which two models, two providers or two levels of optimisation differ.

    The layers of a quantised or float16 candidate are ranked by their effect on the outputs.
    `repair` is where to write the candidate with the worst of them taken from the reference.
    """
    listed = [parse_name(name, auto=False) for name in names(providers) or ()]
    if providers is not None and len(listed) != 2:
        raise InputError("--providers names two, such as cpu,cuda")
    warnings: list[str] = []
    opened = partial(whole_model, inline=repair is None, warn=warnings.append)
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
            check_repair(context, other)
            check_output(Path(repair), "model", "--repair", inputs)
        pair = _providers(context, listed, alone=other is None)
        if other and repair is None:  # a repaired model must keep all its branches
            other, model = open_branches(context, other, pair[1].name), context.reference
        # Harm is measured at the outputs, so a model that shares none is compared node by node.
        ranks = other and not {*model.output_names}.isdisjoint(other.output_names)
        if other and ranks and ((kind := conversion(model, [other])) or repair is not None):
            patterns = None if scope is None else as_list(scope)
            ranking = Ranking(context, other, pair, kind, patterns, accumulate, repair is not None)
            return _of_ranking(context, ranking, reproducer, repair)
        across = bool(listed) or pair[0] != pair[1]
        compared: Literal["models", "providers", "optimisations"] = (
            "models" if other else "providers" if across else "optimisations"
        )
        if other is None:
            other = model if across else _optimised(context, scratch)
            other, model = open_branches(context, other, pair[1].name), context.reference
        feeds = context.samples.given or context.samples.run(runtime, model.output_names[:1])[0]
        bisection = Bisection(runtime, (model, other), pair, feeds, context.tolerance)
        findings = bisection.run(_in_scope(bisection, scope), accumulate)
        for provider, used in zip(pair, bisection.assignments, strict=True):
            if used.left and not used.taken and (listed or runtime.requested != AUTO):
                raise CheckError(provider.took_nothing("those compared"))
        unchecked = [bisection.candidate.index.label(n) for n in bisection.unchecked]
        if unchecked:
            context.warn(f"{some(unchecked)} not compared: {REASON}")
            if not findings:
                raise CheckError(f"there is nothing to compare: {REASON}")
        place = {name: at for at, name in enumerate(bisection.joints)}
        findings.sort(key=lambda finding: place[finding.name])
        faults = {finding.name for finding in findings if not finding.difference.ok}
        if not accumulate and scope is None:
            faults |= _small_faults(context, bisection, findings, faults, pair)

        by_node: dict[int, Finding] = {}  # a node with several outputs is judged by its worst
        for finding in findings:
            node = bisection.candidate.producer(finding.name)
            by_node[node] = max(
                by_node.get(node, finding),
                finding,
                key=lambda f: (f.name in faults, f.difference.norm_error),
            )
        guilty = [finding for finding in by_node.values() if finding.name in faults]
        culprits = [_culprit(bisection, finding) for finding in guilty]
        written = None
        if reproducer is not None and guilty:
            smallest = min(
                zip(culprits, guilty, strict=True), key=lambda both: len(both[0].includes)
            )[1]
            try:
                write_reproducer(
                    written := Path(reproducer),
                    bisection,
                    guilty[0] if accumulate else smallest,
                    runtime,
                    feeds,
                )
            except RunError as error:
                raise CheckError(f"the reference does not run: {error}") from None
        modules = _modules(bisection, by_node.values(), faults)
        dims = [dims_of(model, values) for values in feeds]
        return BisectResult(
            compared,
            pair[1].name,
            pair[0].name,
            accumulate,
            len(feeds),
            len(by_node),
            culprits,
            modules,
            written,
            context.warnings,
            pair[1].device,
            pair[1].software,
            *pair[1].origin,
            bisection.assignments[1].labels,
            unchecked,
            dims=dims,
            assumed_dims=context.assumed(dims[0] if dims else ()),
        )


def _of_ranking(
    context: CommandContext, ranking: Ranking, reproducer: PathLike | None, repair: PathLike | None
) -> BisectResult:
    ours, theirs = ranking.providers
    ranked, samples = ranking.ranked(), len(ranking.trials.feeds)
    dims = [dims_of(context.reference, values) for values in ranking.trials.feeds]
    return BisectResult(
        "models",
        theirs.name,
        ours.name,
        ranking.accumulate,
        samples,
        len(ranking.compared.findings),
        ranking.culprits(ranked),
        ranking.modules(),
        None if reproducer is None else ranking.write_reproducer(Path(reproducer)),
        context.warnings,
        theirs.device,
        theirs.software,
        *theirs.origin,
        ranking.verdict.cpu_nodes,
        ranking=ranked,
        search=ranking.summary(),
        repair=None if repair is None else write_repair(context, ranking, Path(repair)),
        dims=dims,
        assumed_dims=context.assumed(dims[0] if dims else ()),
    )


def _providers(
    context: CommandContext, listed: list[str], alone: bool
) -> tuple[Provider, Provider]:
    """Return where the reference runs, and where the candidate does."""
    runtime = context.runtime
    first, second = map(runtime.find, listed or [runtime.requested] * 2)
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


def _in_scope(bisection: Bisection, scope: str | Sequence[str] | None) -> Collection[str]:
    if scope is None:
        return bisection.joints
    wanted: set[str] = set()
    sides = [
        (side.index.nodes, Scopes(side.index.nodes))
        for side in (bisection.reference, bisection.candidate)
    ]
    for pattern in as_list(scope):
        found = {
            name
            for nodes, scopes in sides
            for n in scopes.select(pattern)
            for name in nodes[n].output
        }
        if found.isdisjoint(bisection.joints):
            raise InputError(
                f"the scope matches no node that both sides have: {pattern}{sides[0][1].hint(pattern)}"
            )
        wanted |= found
    return wanted


def _small_faults(
    context: CommandContext,
    bisection: Bisection,
    findings: list[Finding],
    faults: set[str],
    pair: tuple[Provider, Provider],
) -> set[str]:
    """Return differences within tolerance that are to blame all the same, as the outputs differ.

    The same op on the same provider gives the same bits unless it was changed, so each such
    difference counts. Failing those, errors have added up, and the largest ones are named.
    """
    small = [f for f in findings if f.name not in faults and f.difference.where is not None]
    sides = bisection.reference, bisection.candidate

    def ops(name: str) -> set[tuple[str, ...]]:
        return {
            tuple(side.index.nodes[node].op_type for node in side.nodes([name])) for side in sides
        }

    same_kernels = pair[0] == pair[1] and pair[0].writes_graph  # a compiler's depend on the graph
    changed = {
        f.name
        for f in small
        if same_kernels and len(both := ops(f.name)) == 1 and len(min(both)) == 1
    }
    if not changed and (faults or not small):
        return set()
    whole = Candidate([[("model", sides[1].model)]], provider=pair[1].name)
    result = validate(context.runtime, context.samples, whole, context.tolerance)
    if all(output.ok for output in result.outputs if not output.optimised):
        return set()
    if changed:
        context.warn(
            "the outputs differ, so changed nodes are named even where their own error is small"
        )
        return changed
    context.warn(
        "the outputs differ though no single node does: small errors add up; see --accumulate"
    )
    largest = max(finding.difference.norm_error for finding in small)
    return {finding.name for finding in small if finding.difference.norm_error * 2 >= largest}


def _culprit(bisection: Bisection, finding: Finding) -> Culprit:
    index, node = bisection.candidate.index, bisection.candidate.producer(finding.name)
    others = [index.label(n) for n in bisection.candidate.nodes([finding.name]) if n != node]
    return culprit_of(finding, index.label(node), index.nodes[node].op_type, others)


def _modules(
    bisection: Bisection, findings: Collection[Finding], faults: set[str]
) -> list[ModuleError]:
    reference = bisection.reference
    scopes = Scopes(reference.index.nodes).of
    paths = [scopes[reference.producer(finding.name)] for finding in findings]
    row = outline(paths, MODULE_ROWS)
    rows: dict[tuple[str, ...], list[Finding]] = {}
    for path, finding in zip(paths, findings, strict=True):
        rows.setdefault(row[path], []).append(finding)
    return [
        ModuleError(
            ".".join(key),
            len(members),
            sum(finding.name in faults for finding in members),
            max(
                math.inf if f.crash or f.difference.problem else f.difference.norm_error
                for f in members
            ),
            max(finding.difference.max_abs for finding in members),
        )
        for key, members in rows.items()
    ]
