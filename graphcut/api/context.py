"""What the commands share: the model, its inputs, the runtime and the warnings.

The runtime is imported at first use, as sorting and pruning do not need it.
"""

from __future__ import annotations

import copy
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Any

from graphcut.api.options import PathLike, Settings
from graphcut.api.sources import FolderSource, ModelSource, is_path, on_disk
from graphcut.check.tolerance import Tolerance
from graphcut.errors import CheckError, some
from graphcut.ir.model import Model
from graphcut.ir.node_names import with_unique_node_names
from graphcut.ort.worker import Worker
from graphcut.passes.pipeline import PassContext
from graphcut.storage.read import read_model
from graphcut.storage.weight_file import WeightFile
from graphcut.units import count

if TYPE_CHECKING:
    from graphcut.execute.folder import Folder
    from graphcut.inputs.samples import Samples
    from graphcut.measure.probe import Probe
    from graphcut.ort.sessions import Runtime


class CommandContext:
    def __init__(
        self, path: PathLike, settings: Settings, folder: Folder | None = None, may_run: bool = True
    ) -> None:
        self.path, self.settings = Path(path), settings
        #: The split that `path` holds, where a command takes that as its model.
        self.folder = folder
        self._may_run = may_run
        self.warnings: list[str] = []
        #: Whether the caller's model is in memory or a result, so that nothing is written unasked.
        self.in_memory = False
        #: The model as it is on disk, if nodes of `reference` had to be renamed.
        self.before_renaming: Model | None = None
        #: The child process for graphcut's own onnxruntime.
        self.worker = Worker()
        self.weights = WeightFile()

    @property
    def name(self) -> str:
        """The model's path, as messages give it."""
        return "model.onnx" if self.in_memory else str(self.path)

    @property
    def feed_files(self) -> list[Path]:
        return [source for source in self.settings.feeds if isinstance(source, Path)]

    def warn(self, message: str) -> None:
        if message not in self.warnings:
            self.warnings.append(message)

    @cached_property
    def reference(self) -> Model:
        """The model as it is on disk, but with unique node names."""
        read = read_model(self.path)
        # A control edge that names several nodes must stay an error.
        named = {name for edge in self.settings.control_edges for name in edge}
        model, renamed = with_unique_node_names(read, named)
        if renamed:
            self.before_renaming = read.unindexed()
            self.warn(
                f"renamed {count(len(renamed), 'node')}, as onnxruntime refuses duplicate "
                f"names: {some(renamed)}"
            )
        return model

    def model_to_rewrite(self) -> Model:
        """Return the reference with an index of its own, which goes when a pass replaces it."""
        model = self.reference
        self.reference = model.unindexed()
        return model

    @cached_property
    def runtime(self) -> Runtime:
        from graphcut.api.setup import setup_of
        from graphcut.ort.providers import parse_name
        from graphcut.ort.sessions import Runtime

        settings = self.settings
        name = parse_name(settings.provider)
        return Runtime(name, settings.seed, setup_of(settings), self.worker)

    @cached_property
    def samples(self) -> Samples:
        from graphcut.inputs.samples import Samples

        model, feeds, dims = self.reference.unindexed(), self.settings.feeds, self.settings.dims
        if feeds and self.folder:  # they may hold inputs that no part reads
            read = {value.name for value in model.feedable}
            feeds = self.folder.feeds(feeds).map(lambda v: {n: v[n] for n in v if n in read})
        samples = Samples.of(model, feeds, dims, self.settings.seed)
        for warning in samples.warnings:
            self.warn(warning)
        return samples

    def with_samples(self, samples: Samples) -> CommandContext:
        """Return the context for other samples, and for their model. It shares the runtime."""
        _ = self.runtime
        other = copy.copy(self)
        vars(other).pop("probe", None)
        vars(other).update(samples=samples, reference=samples.model)
        return other

    @cached_property
    def probe(self) -> Probe:
        from graphcut.measure.describe import Describer
        from graphcut.measure.planning import PlanningInputs
        from graphcut.measure.probe import Probe

        inputs, types = (
            PlanningInputs(
                self.samples, self.runtime if self._may_run and self.settings.validate else None
            ),
            Describer(self.runtime, self.warn),
        )
        return Probe(self.runtime, inputs, types, self.warn, self._may_run, self.settings.validate)

    def assumed(self, dims: Iterable[str]) -> list[str]:
        """Return those of `dims` that the caller gave no size, by feeds or by name."""
        given = self.settings
        return [] if given.feeds else [name for name in dims if name not in given.dims]

    @property
    def for_passes(self) -> PassContext:
        return PassContext(lambda: self.probe, self.warn, self.weights)

    @property
    def tolerance(self) -> Tolerance:
        return self.tolerance_for(self.reference.output_names)

    def tolerance_for(self, outputs: Sequence[str]) -> Tolerance:
        given = self.settings
        patterns = [(name, Tolerance(**limits)) for name, limits in given.limits_by_output()]
        common = Tolerance(given.rtol, given.atol, given.min_cosine, given.min_top1)
        return common.with_outputs(patterns, outputs)

    def used(self, name: str) -> bool:
        return name in vars(self)


@contextmanager
def open_context(
    source: ModelSource | FolderSource,
    options: Mapping[str, Any],
    allowed: type,
    folder: Folder | None = None,
    may_run: bool = True,
    reference: Model | None = None,
    providers: Sequence[str] = (),
) -> Iterator[CommandContext]:
    """`reference` is the command's model, if that is not simply read from `source`.

    `providers` are those that the command uses besides that of the options.
    """
    settings = Settings.parse(options, allowed)
    with on_disk(source, whole=True) as path:
        context = CommandContext(path, settings, folder, may_run)
        context.in_memory = not is_path(source)
        if reference:
            context.reference = reference
        try:
            if may_run and settings.validate and settings.python is None:
                with suppress(CheckError):  # the first call reports it
                    context.worker.start()
            # A mistake in these should show before any work is done.
            if settings.feeds or settings.dims:
                _ = context.samples
            if settings.provider not in ("auto", "cpu") or settings.sets_up_runtime or providers:
                runtime = context.runtime
                runtime.finder.check([runtime.requested, *providers], may_run)
            yield context
        finally:
            context.worker.close()
            if context.used("runtime"):
                context.runtime.close()
            context.weights.close()


def as_list(given: str | Sequence[str] | None) -> list[str]:
    """Return an option that takes one text, or several."""
    return [given] if isinstance(given, str) else list(given or ())


def names(listed: str | Sequence[str] | None) -> list[str] | None:
    """Return names that were given as a list, or as one string with commas."""
    if isinstance(listed, str):
        return [name.strip() for name in listed.split(",") if name.strip()]
    return None if listed is None else list(listed)
