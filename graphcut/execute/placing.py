"""Which provider each part of a split runs on."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field

from graphcut.errors import CheckError, InputError, nearest, some
from graphcut.execute.parts import Record
from graphcut.ort.providers import AUTO, CPU, Provider, parse_name
from graphcut.storage.manifest import Manifest


@dataclass
class Placing:
    #: The name of each part's provider, which may be `auto`.
    wanted: dict[str, str]
    #: The parts for which the user named a provider one by one.
    named: frozenset[str]
    #: Each part's provider, after `find`, and what the parts have done on them.
    providers: dict[str, Provider] = field(default_factory=dict)
    record: Record = field(default_factory=Record)

    @classmethod
    def of(cls, manifest: Manifest, on: Mapping[str, str], default: str) -> Placing:
        """`on` names parts, or all parts of a device. The host's parts default to the CPU."""
        parts = manifest.parts
        known = [*(part.name for part in parts), *(part.device for part in parts if part.device)]
        for name in on:
            if name not in known:
                hint = nearest(name, known) or f"\nits parts: {some(known)}"
                raise InputError(f"the split has no part '{name}'{hint}")
        default, on_host = parse_name(default), manifest.host_parts()
        wanted = {
            part.name: parse_name(
                on.get(part.name)
                or on.get(part.device or "")
                or (CPU if part.name in on_host else default)
            )
            for part in parts
        }
        return cls(wanted, frozenset(on))

    def find(self, finder: Callable[[str], Provider]) -> dict[str, Provider]:
        working = {name: finder(name) for name in dict.fromkeys(self.wanted.values())}
        self.providers = {part: working[name] for part, name in self.wanted.items()}
        return self.providers

    def review(self, record: Record) -> None:
        """Refuse a provider that takes no node: of a part that was named, or of all its parts."""
        self.record, found = record, record.assignments
        groups: dict[tuple[str, str], list[str]] = {}
        for part, name in self.wanted.items():
            if name not in (AUTO, CPU):
                groups.setdefault((name, part if part in self.named else ""), []).append(part)
        for parts in groups.values():
            if all(part in found and not found[part].taken for part in parts):
                what = f"part{'s' * (len(parts) > 1)} {some(map(repr, parts))}"
                raise CheckError(self.providers[parts[0]].took_nothing(what))
