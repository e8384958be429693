"""A split folder, or a single model as its one part, opened to be run."""

from __future__ import annotations

import os
import threading
from collections.abc import Callable, Iterable, Iterator, Mapping
from pathlib import Path

from graphcut import progress
from graphcut.errors import CheckError
from graphcut.execute import parts as running
from graphcut.execute.gate import Gate
from graphcut.inputs.datasets import Feeds
from graphcut.inputs.feeds import DataSet, load_feeds
from graphcut.ir.proto import pb
from graphcut.ort import child
from graphcut.ort.adapt import NARROW, Seeds, adapted, wide_name
from graphcut.ort.providers import Provider, Use
from graphcut.ort.sessions import Values
from graphcut.ort.worker import RunError, Worker
from graphcut.storage.guard import writing
from graphcut.storage.manifest import Manifest, read_runnable_manifest
from graphcut.storage.read import read_model
from graphcut.storage.split_folder import entry_of
from graphcut.storage.write import write_view


class Folder:
    def __init__(self, path: Path) -> None:
        self.path = path
        if path.is_dir():
            self._home, self.manifest = path, read_runnable_manifest(path)
            self.models = [read_model(path / part.file) for part in self.manifest.parts]
        else:
            self._home, self.models = path.parent, [model := read_model(path)]
            inputs, part = (
                [value.name for value in model.inputs],
                entry_of(path.stem, path.name, model),
            )
            self.manifest = Manifest(inputs, model.output_names, None, [part])
        declared = {value.name: value for model in self.models for value in model.feedable}
        optional = [name for part in self.manifest.parts for name in part.optional_inputs]
        self._required = [
            declared.get(n) or pb.ValueInfoProto(name=n) for n in self.manifest.inputs
        ]
        names = [*optional, *self.manifest.unread_inputs]
        self._feedable = self._required + [
            declared.get(n) or pb.ValueInfoProto(name=n) for n in names
        ]

    def __fspath__(self) -> str:
        return str(self.path)

    def feeds(self, feeds: Feeds) -> DataSet:
        return load_feeds(feeds, self._required, self._feedable)

    def loadable(
        self, providers: Mapping[str, Provider], seed: int | None, scratch: Path
    ) -> list[running.LoadablePart]:
        loadable = []
        for number, (part, model) in enumerate(zip(self.manifest.parts, self.models, strict=True)):
            ends = [
                value.type.tensor_type.elem_type for value in (*model.feedable, *model.graph.output)
            ]
            narrow = [v.name for v in model.graph.output if v.type.tensor_type.elem_type in NARROW]
            path, data = self._home / part.file, ""
            if proto := adapted(model, None if seed is None else Seeds(seed), widen=narrow):
                with writing(path := scratch / f"{number}.onnx"):
                    data = write_view(proto, path)
            use: Use = "once" if self.manifest.max_memory else "serve"
            spec = child.Spec(os.path.abspath(path), providers[part.name], "default", data, use=use)
            outputs = {name: wide_name(name) if name in narrow else name for name in part.outputs}
            numeric = all(element not in (0, pb.TensorProto.STRING) for element in ends)
            loadable.append(
                running.LoadablePart(
                    part.name, spec, part.inputs, outputs, part.after, numeric, part.optional_inputs
                )
            )
        return loadable


class LocalParts:
    """The parts in one child process, in the manifest's order, which obeys control edges."""

    def __init__(
        self,
        folder: Folder,
        loadable: list[running.LoadablePart],
        gate: Gate,
        review: Callable[[running.Record], None],
    ) -> None:
        """`review` is told what the parts did, and raises if no result may be returned."""
        self._worker, self._gate = Worker(loadable[0].spec.provider.environment.python), gate
        self._review, self._reviewed = review, False
        self._turn = threading.Lock()
        self._plan = loadable, folder.manifest.outputs, not folder.manifest.max_memory

    def run(self, samples: Iterable[Values]) -> Iterator[Values]:
        for values in samples:
            yield self._run_one(values)

    def _run_one(self, values: Values) -> Values:
        with self._gate.call(), self._turn:
            try:
                if not self._worker.running:
                    progress.step("loading the parts")
                    self._load()
                results = self._worker.call(running.run, values)
                if not self._reviewed:
                    self._review(self._worker.call(running.record))
                    self._reviewed = True
                return results
            except RunError as error:
                raise CheckError(str(error)) from None

    def _load(self) -> None:
        try:
            self._worker.call(running.load, *self._plan)
            self._review(self._worker.call(running.record))
        except (RunError, CheckError):
            self.close()
            raise

    def close(self) -> None:
        self._worker.close()
