"""The values of one graph that follow from its weights, computed when a rule asks for them."""

from __future__ import annotations

import warnings
from collections.abc import Callable, Sequence

import numpy as np

from graphcut.analysis import shape_math
from graphcut.ir import walk
from graphcut.ir.arrays import Array, to_array
from graphcut.ir.index import Index
from graphcut.ir.ops import is_random, op_of
from graphcut.ir.proto import pb
from graphcut.ir.stored import loaded
from graphcut.ir.values import ValueFacts

#: A larger constant is read only to replace an op that has no other spelling.
SMALL = 256 << 10
#: No larger one is ever read or computed.
LARGEST = 256 << 20
#: onnx's evaluator is slow on these, or differs from onnxruntime.
_NOT_EVALUATED = "AveragePool Dropout LpPool MaxPool Pad Resize Upsample".split()


def is_foldable(node: pb.NodeProto) -> bool:
    op = op_of(node)
    plain = op.cheap and not (op.constant or op.quantisation or is_random(node))
    bound = not any(attribute.ref_attr_name for attribute in node.attribute)
    return (
        plain and bound and node.domain in walk.ONNX_DOMAINS and node.op_type not in _NOT_EVALUATED
    )


def evaluated(node: pb.NodeProto, opset: int, inputs: Sequence[Array | None]) -> list[Array] | None:
    from onnx.reference import ReferenceEvaluator  # slow to import, and often not needed

    if node.op_type == "Div" and all(x is not None and x.dtype.kind == "i" for x in inputs):
        above, below = (np.asarray(x) for x in inputs)  # some releases round down
        return [np.asarray((above - np.fmod(above, below)) // below)] if below.all() else None
    lone = pb.NodeProto(op_type=node.op_type, attribute=node.attribute)
    lone.input.extend("" if x is None else f"in{at}" for at, x in enumerate(inputs))
    lone.output.extend(f"out{at}" for at in range(len(node.output)))
    graph = pb.GraphProto(node=[lone], output=[pb.ValueInfoProto(name=n) for n in lone.output])
    feeds = {name: x for name, x in zip(lone.input, inputs, strict=True) if name}
    try:
        with warnings.catch_warnings(action="ignore"):
            outputs = ReferenceEvaluator(graph, opsets={"": opset}).run(None, feeds)
        return [np.asarray(output) for output in outputs]
    except Exception:  # the evaluator raises anything on what it does not cover
        return None


class Constants:
    def __init__(
        self,
        graph: Index,
        opset: int,
        facts: Callable[[str], ValueFacts],
        fed: set[str],
        outer: Constants | None,
    ) -> None:
        """`fed` are the inputs, whose weights are only defaults."""
        self._opset, self._facts = opset, facts
        #: What gives each constant: a tensor, a node on other constants, or an outer graph.
        self._sources: dict[str, pb.TensorProto | pb.NodeProto | Constants] = {}
        self._small: dict[str, Array | None] = {}
        if outer:
            self._sources |= {name: outer for name in graph.captured if name in outer}
        if isinstance(graph.owner, pb.GraphProto):
            self._sources |= {t.name: t for t in graph.owner.initializer if t.name not in fed}
        for node in map(graph.nodes.__getitem__, graph.order):
            if tensor := walk.constant_tensor(node):
                self._sources[node.output[0]] = tensor
            elif all(name in self for name in node.input if name) and is_foldable(node):
                self._sources |= dict.fromkeys(filter(None, node.output), node)

    def __contains__(self, name: str) -> bool:
        return name in self._sources or self._facts(name).exact

    def array(self, wanted: str, limit: int = SMALL) -> Array | None:
        """Return a value, unless it or one on the way to it is no constant or above the limit."""
        found = self._small if limit == SMALL else {}
        stack = [wanted]
        while stack:
            name = stack[-1]
            fact, source = self._facts(name), self._sources.get(name)
            if name in found:
                pass
            elif fact.exact and fact.shape is not None:
                found[name] = shape_math.array(fact)
            elif source is None or fact.size is None or fact.size > limit:
                found[name] = None
            elif isinstance(source, Constants):
                found[name] = source.array(name, limit)
            elif isinstance(source, pb.TensorProto):
                found[name] = to_array(loaded(source))
            elif missing := [read for read in source.input if read and read not in found]:
                stack += missing
                continue
            else:
                ready = all(found[read] is not None for read in source.input if read)
                inputs = [found.get(read) for read in source.input]
                outputs = evaluated(source, self._opset, inputs) if ready else None
                found[name] = outputs[list(source.output).index(name)] if outputs else None
            stack.pop()
        return found[wanted]
