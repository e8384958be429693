"""`manifest.json`: what a split folder holds, and in which order its parts run."""

from __future__ import annotations

import json
import re
from collections.abc import Iterable
from dataclasses import asdict, dataclass, field, replace
from pathlib import Path, PureWindowsPath
from typing import Any

from graphcut.errors import InputError
from graphcut.storage.textfile import read_json

FORMAT = 1
MANIFEST = "manifest.json"
PARENT = "parent.onnx"
#: The longest name of a part's file, which leaves room for suffixes within 255 bytes.
_LONGEST_STEM = 100
#: Names that Windows keeps for devices.
_RESERVED = re.compile(r"(con|prn|aux|nul|com\d|lpt\d)(\..*)?", re.IGNORECASE)


@dataclass(frozen=True)
class PartEntry:
    name: str
    file: str
    inputs: list[str]
    outputs: list[str]
    after: list[str]
    #: Those of `inputs` that have a default in the part, and need not be fed.
    optional_inputs: list[str] = field(default_factory=list)
    device: str | None = None
    #: Of its data file, if it has one, and of its file, as they were written.
    crc32: str | None = None


@dataclass(frozen=True)
class Manifest:
    inputs: list[str]
    outputs: list[str]
    parent: str | None
    parts: list[PartEntry]
    #: Every file that graphcut wrote into the folder, and may delete when it writes there again.
    files: list[str] = field(default_factory=list)
    #: The budget of `--max-memory`; `run` then loads one part at a time.
    max_memory: int | None = None
    #: Inputs with a default that no part reads. They may be fed all the same.
    unread_inputs: list[str] = field(default_factory=list)
    #: The original without its nodes and weights, as a ModelProto in base64.
    signature: str | None = None
    #: As `PartEntry.crc32`.
    parent_crc32: str | None = None

    def models(self) -> list[str]:
        return [part.file for part in self.parts] + ([self.parent] if self.parent else [])

    def host_parts(self) -> set[str]:
        """Return the parts that run on the CPU while the others run on a provider."""
        names = {part.name for part in self.parts if part.device == "host"}
        return names if len(names) < len(self.parts) else set()

    def dump(self, path: Path) -> None:
        content = {"format": FORMAT, **asdict(self)}
        for entry, optional in (
            (content, ["max_memory", "unread_inputs", "signature", "parent_crc32"]),
            *((part, ["optional_inputs", "device", "crc32"]) for part in content["parts"]),
        ):
            for key in optional:
                if not entry[key]:
                    del entry[key]
        path.write_text(json.dumps(content, indent=2) + "\n", encoding="utf-8", newline="\n")


def read_manifest(folder: Path) -> Manifest:
    path = folder / MANIFEST
    if not path.is_file():
        raise InputError(f"{folder} is no split folder: it has no {MANIFEST}")
    content = read_json(path)

    def get(entry: Any, key: str, kind: type, required: bool = True) -> Any:
        value = entry.get(key) if isinstance(entry, dict) else None
        if value is None and not required:
            return [] if kind is list else None
        if type(value) is not kind or (
            isinstance(value, list) and key != "parts" and not all(type(v) is str for v in value)
        ):
            raise InputError(f"{path}: '{key}' is missing or has the wrong type")
        return value

    if (version := get(content, "format", int)) > FORMAT:
        raise InputError(
            f"{path} has format {version}, which is newer than this graphcut reads ({FORMAT})\n"
            "upgrade graphcut"
        )
    parts = [
        PartEntry(
            name=get(part, "name", str),
            file=get(part, "file", str),
            inputs=get(part, "inputs", list),
            outputs=get(part, "outputs", list),
            after=get(part, "after", list, False),
            optional_inputs=get(part, "optional_inputs", list, False),
            device=get(part, "device", str, False),
            crc32=get(part, "crc32", str, False),
        )
        for part in get(content, "parts", list)
    ]
    manifest = Manifest(
        get(content, "inputs", list),
        get(content, "outputs", list),
        get(content, "parent", str, False),
        parts,
        get(content, "files", list, False),
        get(content, "max_memory", int, False),
        get(content, "unread_inputs", list, False),
        get(content, "signature", str, False),
        get(content, "parent_crc32", str, False),
    )
    manifest = replace(manifest, files=manifest.files or manifest.models())
    for file in (*manifest.models(), *manifest.files):
        spelt = PureWindowsPath(file)
        if spelt.anchor or ".." in spelt.parts or not spelt.parts or "\0" in file:
            raise InputError(f"{path}: the file '{file}' is not inside the folder")
    return manifest


def order_problems(manifest: Manifest) -> list[str]:
    """Say why the parts cannot run in the order listed, if they cannot."""
    problems, have, done = [], set(manifest.inputs), set[str]()
    for part in manifest.parts:
        problems += [
            f"part '{part.name}' reads '{name}', which no input or earlier part gives"
            for name in part.inputs
            if name not in have and name not in part.optional_inputs
        ]
        problems += [
            f"part '{part.name}' waits for '{name}', which is no earlier part"
            for name in part.after
            if name not in done
        ]
        have.update(part.outputs)
        done.add(part.name)
    return problems + [f"no part gives the output '{n}'" for n in manifest.outputs if n not in have]


def read_runnable_manifest(folder: Path) -> Manifest:
    """Read a manifest, and refuse one whose parts cannot run in the order listed."""
    manifest = read_manifest(folder)
    if problems := order_problems(manifest):
        raise InputError(f"{folder}: {problems[0]}")
    if not manifest.parts:
        raise InputError(f"{folder}: the manifest lists no part")
    return manifest


def file_stems(names: Iterable[str]) -> list[str]:
    """Return a file name for each part that is safe, and distinct, on any file system."""
    taken = {PARENT.removesuffix(".onnx")}
    stems = []
    for name in names:
        base = re.sub(r"[^A-Za-z0-9_.-]+", "_", name).strip("._-")[:_LONGEST_STEM] or "part"
        stem = base = f"_{base}" if _RESERVED.fullmatch(base) else base
        number = 1
        while stem.lower() in taken:
            number += 1
            stem = f"{base}_{number}"
        taken.add(stem.lower())
        stems.append(stem)
    return stems
