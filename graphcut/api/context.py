"""What the commands share: the model, its inputs, the runtime and the warnings.

The runtime is imported at first use, as sorting and pruning do not need it.
"""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Any

from graphcut.api.options import PathLike
from graphcut.errors import InputError
from graphcut.ir.model import Model
from graphcut.storage.read import read_model

if TYPE_CHECKING:
    from graphcut.check.compare import Tolerance
    from graphcut.execute.folder import Folder
    from graphcut.inputs.samples import Samples
    from graphcut.measure.probe import RuntimeProbe
    from graphcut.ort.sessions import Runtime


class CommandContext:
    def __init__(
        self,
        path: PathLike,
        options: Mapping[str, Any],
        allowed: type,
        folder: Folder | None = None,
    ) -> None:
        if unknown := options.keys() - allowed.__annotations__.keys():
            raise TypeError(f"unexpected keyword argument '{min(unknown)}'")
        for name in ("rtol", "atol"):
            if options.get(name) is not None and not options[name] >= 0:
                raise InputError(f"--{name} is 0 or more")
        if options.get("min_cosine") is not None and not -1 <= options["min_cosine"] <= 1:
            raise InputError("--min-cosine lies between -1 and 1")
        self.path, self.options = Path(path), options
        #: The split that `path` holds, where a command takes that as its model.
        self.folder = folder
        self.warnings: list[str] = []

    def warn(self, message: str) -> None:
        if message not in self.warnings:
            self.warnings.append(message)

    @cached_property
    def reference(self) -> Model:
        """The model as it is on disk. No pass edits it."""
        if self.folder:
            from graphcut.analysis.join import joined

            return joined(self.folder.manifest, self.folder.models)
        return read_model(self.path)

    @cached_property
    def runtime(self) -> Runtime:
        from graphcut.ort.sessions import Runtime, check_provider_name

        provider = check_provider_name(self.options.get("provider", "auto"))
        return Runtime(provider, self.options.get("seed", 0))

    @cached_property
    def samples(self) -> Samples:
        from graphcut.inputs.samples import Samples

        get = self.options.get
        feeds = get("feeds")
        if feeds and self.folder:  # they may hold inputs that no part reads
            read = {value.name for value in self.reference.feedable}
            feeds = [
                {n: v for n, v in values.items() if n in read}
                for values in self.folder.feeds(feeds)
            ]
        return Samples(self.reference, feeds, get("dims") or {}, get("seed", 0))

    @cached_property
    def probe(self) -> RuntimeProbe:
        from graphcut.measure.probe import RuntimeProbe

        return RuntimeProbe(
            self.runtime, self.samples, self.options.get("validate", True), self.warn
        )

    @property
    def tolerance(self) -> Tolerance:
        from graphcut.check.compare import Tolerance

        return Tolerance(*map(self.options.get, ("rtol", "atol", "min_cosine")))

    def used(self, name: str) -> bool:
        return name in vars(self)


@contextmanager
def open_context(
    path: PathLike, options: Mapping[str, Any], allowed: type, folder: Folder | None = None
) -> Iterator[CommandContext]:
    context = CommandContext(path, options, allowed, folder)
    try:
        # A mistake in these should show before any work is done.
        if options.get("feeds") or options.get("dims"):
            _ = context.samples
        if options.get("provider", "auto") not in ("auto", "cpu"):
            _ = context.runtime
        yield context
    finally:
        if context.used("runtime"):
            context.runtime.close()


def names(listed: str | Sequence[str] | None) -> list[str] | None:
    """Return names that were given as a list, or as one string with commas."""
    if isinstance(listed, str):
        return [name.strip() for name in listed.split(",") if name.strip()]
    return None if listed is None else list(listed)
