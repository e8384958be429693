"""`--type`: types that the user states for tensors, where inference cannot find them."""

from __future__ import annotations

import re
from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import ClassVar

from graphcut.errors import InputError, nearest
from graphcut.ir.facts import FactStore
from graphcut.ir.model import Model
from graphcut.ir.proto import pb
from graphcut.ir.rewriter import Rewriter
from graphcut.ir.selection import select_tensors
from graphcut.ir.values import ELEMENT_TYPES, Dim, ValueFacts, show_type
from graphcut.passes.pipeline import Outcome, PassContext

_TYPE = re.compile(r"(\w+)\s*(?:\[([^\[\]]*)\])?")


@dataclass(frozen=True)
class Declare:
    name: ClassVar[str] = "declare"
    #: Types such as `float32[batch,8]`, by a tensor's name or a pattern.
    types: Mapping[str, str]

    def apply(self, model: Model, context: PassContext) -> Outcome[None]:
        from graphcut.analysis.infer import assume, symbolic_facts

        if not isinstance(self.types, Mapping) or not all(
            isinstance(text, str) for pair in self.types.items() for text in pair
        ):
            raise InputError("types map names to text, as in {'hidden': 'float32[batch,8]'}")
        facts, graph = symbolic_facts(model), model.graph
        own = {v.name: v.type for v in (*graph.input, *graph.output) if v.type.ByteSize()}
        stated = {}
        for listed, text in self.types.items():
            fact = _parse(text)
            for name in select_tensors(model.index, listed, ()):
                if name in own and show_type(own[name]) != show_type(fact.type_proto()):
                    raise InputError(
                        f"--type cannot change '{name}': the model declares it "
                        f"as {show_type(own[name])}"
                    )
                stated[name] = _merged(name, fact, facts[name])
        edit = Rewriter(model)
        edit.undeclare(stated)
        inner = (name for name in stated if name not in own)
        edit.declare(pb.ValueInfoProto(name=n, type=stated[n].type_proto()) for n in inner)
        declared = replace(edit.finish(), facts=FactStore())  # sizes for planning may follow too
        inputs = {value.name for value in graph.input}
        assume(declared, {name: fact for name, fact in stated.items() if name not in inputs})
        return Outcome(declared, None)


def _parse(text: str) -> ValueFacts:
    if not (match := _TYPE.fullmatch(text.strip())):
        raise InputError(f"cannot read the type '{text}'\nwrite it as float32[batch,8]")
    element, shape = match[1].lower(), match[2]
    if element not in ELEMENT_TYPES:
        raise InputError(f"unknown element type '{match[1]}'{nearest(element, ELEMENT_TYPES)}")
    if shape is None:
        return ValueFacts(ELEMENT_TYPES[element])
    words = [word.strip() for word in shape.split(",")] if shape.strip() else []
    return ValueFacts(ELEMENT_TYPES[element], tuple(_dim(word, text) for word in words))


def _dim(word: str, text: str) -> Dim:
    if word in ("?", "-1"):
        return None
    if re.fullmatch(r"[0-9]{1,18}", word):
        return int(word)
    if re.fullmatch(r"[-+.\d]*", word):
        raise InputError(f"in '{text}', a dimension is a size, a name or ?, not '{word}'")
    return word


def _merged(name: str, stated: ValueFacts, proved: ValueFacts) -> ValueFacts:
    """Return the stated type, with what it leaves open filled in. It may not contradict a proof."""
    clash = bool(proved.other) or proved.element not in (0, stated.element)
    dims = proved.dims if stated.dims is None else stated.dims
    if stated.dims is not None and proved.dims is not None:
        pairs = list(zip(stated.dims, proved.dims, strict=False))
        clash |= len(stated.dims) != len(proved.dims)
        clash |= any(isinstance(a, int) and isinstance(b, int) and a != b for a, b in pairs)
        dims = tuple(b if a is None else a for a, b in pairs)
    if clash:
        raise InputError(
            f"--type gives '{name}' as {show_type(stated.type_proto())}, "
            f"but it is {show_type(proved.type_proto())}"
        )
    return ValueFacts(stated.element, dims)
