"""Whether the parts of a split, some of them edited, still fit together."""

from __future__ import annotations

from collections.abc import Collection, Iterable

from graphcut.errors import InputError, some
from graphcut.ir import walk
from graphcut.ir.model import Model
from graphcut.ir.proto import pb
from graphcut.ir.values import facts_of, show_type
from graphcut.storage.manifest import PartEntry
from graphcut.storage.split_folder import SplitFolder


def check_interfaces(split: SplitFolder) -> None:
    """Refuse unless each part takes what comes to it."""
    original = split.signature.graph
    given = {value.name: ("the model's input is", value) for value in original.input}
    dims = (dim for value in original.input for dim in facts_of(value.type).dims or ())
    dynamic = {dim for dim in dims if isinstance(dim, str)}
    for entry, part in zip(split.manifest.parts, split.parts, strict=True):
        _check_names(entry, part)
        for value in part.inputs:
            source, offered = given.setdefault(value.name, (f"part '{entry.name}' takes", value))
            is_input = value.name in split.manifest.inputs
            edited = entry.name in split.edited
            if clash(offered, value) or (edited and _narrower(offered, value, dynamic, is_input)):
                raise InputError(
                    f"part '{entry.name}' takes '{value.name}' as {show_type(value.type)}, "
                    f"and {source} {show_type(offered.type)}\n"
                    "keep a part's inputs and outputs as they are; to fix sizes, specialize after merging"
                )
        ours = (value for value in part.graph.output if value.name in entry.outputs)
        given |= {value.name: (f"part '{entry.name}' returns", value) for value in ours}
    for value in original.output:
        source, offered = given.get(value.name, ("", value))
        if clash(offered, value):
            raise InputError(
                f"the model returns '{value.name}' as {show_type(value.type)}, "
                f"and {source} {show_type(offered.type)}"
            )


def _check_names(entry: PartEntry, part: Model) -> None:
    inputs = [value.name for value in part.inputs]
    required = [name for name in entry.inputs if name not in entry.optional_inputs]
    problems = [
        f"{what} {some(map(repr, names))}"
        for what, names in (
            ("lacks the input", [name for name in required if name not in inputs]),
            ("has the new input", [name for name in inputs if name not in required]),
            ("lacks the output", [name for name in entry.outputs if name not in part.output_names]),
        )
        if names
    ]
    if problems:
        raise InputError(
            f"part '{entry.name}' ({entry.file}) {', and '.join(problems)}\n"
            "keep the names of a part's inputs and outputs as the manifest lists them"
        )


def clash(one: pb.ValueInfoProto, other: pb.ValueInfoProto) -> bool:
    plain = show_type(one.type, shapes=False), show_type(other.type, shapes=False)
    if plain[0] != plain[1]:
        return "unknown" not in plain
    first, second = facts_of(one.type).dims, facts_of(other.type).dims
    if first is None or second is None:
        return False
    return len(first) != len(second) or any(
        isinstance(a, int) and isinstance(b, int) and a != b
        for a, b in zip(first, second, strict=True)
    )


def _narrower(
    offered: pb.ValueInfoProto, taken: pb.ValueInfoProto, dynamic: Collection[str], is_input: bool
) -> bool:
    """Say whether a part has fixed a size that the model's user may choose."""
    pairs = zip(facts_of(offered.type).dims or (), facts_of(taken.type).dims or (), strict=False)
    return any(
        isinstance(size, int) and not isinstance(dim, int) and (is_input or dim in dynamic)
        for dim, size in pairs
    )


def used_opsets(models: Iterable[Model]) -> dict[str, int]:
    """Return the highest version of each domain that some model uses. Tools import many more."""
    found: dict[str, int] = {}
    for model in models:
        used = {walk.domain(node.domain) for node in walk.all_nodes(model.proto)}
        for opset in model.proto.opset_import:
            if (domain := walk.domain(opset.domain)) in used:
                found[domain] = max(opset.version, found.get(domain, 0))
    return found


def check_opsets(split: SplitFolder) -> None:
    found: dict[str, tuple[int, str]] = {}
    for entry, part in zip(split.manifest.parts, split.parts, strict=True):
        for domain, own in used_opsets([part]).items():
            version, other = found.setdefault(domain, (own, entry.name))
            if version != own:
                raise InputError(
                    f"part '{entry.name}' has opset {own} of {domain or 'ai.onnx'}, "
                    f"and part '{other}' has {version}\nconvert the parts to one opset first"
                )
