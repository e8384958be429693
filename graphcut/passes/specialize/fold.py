"""Constant folding, within limits on what is read and on what the file grows by."""

from __future__ import annotations

from collections import ChainMap
from collections.abc import Iterable, Mapping, Sequence
from contextlib import suppress

import numpy as np

from graphcut.analysis import shape_math
from graphcut.analysis.reachable import Reached
from graphcut.ir import walk
from graphcut.ir.arrays import tensor_of
from graphcut.ir.draft import constant_node
from graphcut.ir.model import Model
from graphcut.ir.ops import is_random, op_of
from graphcut.ir.proto import pb
from graphcut.ir.rewriter import Rewriter
from graphcut.ir.stored import loaded, make_inline, tensor_bytes
from graphcut.ir.values import ValueFacts
from graphcut.ort.adapt import NARROW
from graphcut.ort.worker import RunError
from graphcut.passes.pipeline import PassContext

#: A larger weight is never read. Tables of positions are smaller.
MOST_READ = 256 << 10
#: No larger value is computed on the way to a constant, and none larger than this is stored.
MOST_COMPUTED, MOST_STORED = 4 << 20, 64 << 10
#: New constants may take these bytes in all, and this share of the weights' besides.
GROWTH, GROWTH_SHARE = 16 << 10, 0.01
#: A constant of up to this many bytes, such as a shape, is no larger than the node that it replaces.
_FREE = 64
#: Ops whose result has no size until it is computed, and is not much larger than their input.
_BOUNDED = ("Compress", "NonZero", "Unique")

#: The small constants that a graph can see. None hides an outer one of that name.
Constants = ChainMap[str, pb.TensorProto | None]


class ConstantFolder:
    """Folds a model, and then those that come of it, within one allowance."""

    def __init__(self, model: Model, context: PassContext, limit: int | None = None) -> None:
        """`limit` is the bytes that new constants may take, in place of the default."""
        self._context = context
        self._room = GROWTH + int(GROWTH_SHARE * model.weight_bytes()) if limit is None else limit
        self._most_read, self._most_computed, self._most_stored = (
            max(most, limit or 0) for most in (MOST_READ, MOST_COMPUTED, MOST_STORED)
        )
        #: Whether the last model had values that only a session could compute.
        self.evaluated = False

    def fold(self, model: Model, graphs: Sequence[Reached]) -> Model:
        """Replace the nodes whose results are constant, and remove those that then go unread."""
        edit, self.evaluated = Rewriter(model), False
        visible: dict[int, Constants] = {}
        for graph in graphs:
            outer = visible[id(graph.outer)] if graph.outer else ChainMap()
            own = _own_constants(model, graph, self._most_read)
            visible[id(graph)] = constants = outer.new_child(own)
            self._fold_graph(edit, graph, constants)
        return edit.finish()

    def _fold_graph(self, edit: Rewriter, graph: Reached, constants: Constants) -> None:
        index = graph.index
        replaced, tensors = self._constants(edit.source, graph, constants)
        if not replaced:
            return
        live, returned = _live(graph, replaced), {index.names[v] for v in index.dag.outputs}
        edit.arrange([node for node in index.order if node in live or node in replaced], index)
        for node in sorted(replaced):
            in_its_place = edit.replace(index.nodes[node])
            for name in replaced[node]:
                if name in returned:  # an output stays the result of a node
                    in_its_place.nodes.append(constant_node(tensors[name]))
                else:
                    edit.add_weight(tensors[name], index)

    def _constants(
        self, model: Model, graph: Reached, constants: Constants
    ) -> tuple[dict[int, list[str]], dict[str, pb.TensorProto]]:
        """Return the nodes to replace, with the results that are still read, and their values."""
        index, room = graph.index, self._room
        computable = _computable(model, graph, constants, self._most_computed)
        while True:
            self._room = room
            chosen = self._choose(graph, computable)
            wanted = [name for results in chosen.values() for name in results]
            rest = [name for name in wanted if not graph[name].exact]
            tensors = self._evaluate(model, graph, constants, rest) if rest else {}
            if tensors is None:
                computable.clear()
            elif over := [
                name
                for name, tensor in tensors.items()
                if graph[name].size is None and not self._affords([tensor_bytes(tensor)])
            ]:
                computable.difference_update(index.dag.producer[index.ids[n]] for n in over)
            else:
                break
        self.evaluated |= bool(tensors)
        for name in wanted:
            if name not in tensors:
                tensors[name] = tensor_of(shape_math.array(graph[name]), name)
        return chosen, tensors

    def _choose(self, graph: Reached, computable: set[int]) -> dict[int, list[str]]:
        """Return the nodes to replace, each with those of its results that are still read."""
        index = graph.index
        dag, chosen = index.dag, {}
        read, ordered = set(dag.outputs), dag.ordered
        for node in reversed(index.order):
            results = [index.names[value] for value in dag.writes[node] if value in read]
            if not results and node not in ordered:
                continue
            facts = [graph[name] for name in results]
            if (
                node not in ordered
                and not op_of(index.nodes[node]).constant
                and (node in computable or all(fact.exact for fact in facts))
                and all(fact.element and fact.element not in NARROW for fact in facts)
                and self._affords(fact.size or 0 for fact in facts)
            ):
                chosen[node] = results
            else:
                read.update(dag.reads[node])
        return chosen

    def _affords(self, sizes: Iterable[int]) -> bool:
        """Take room for new constants, if there is enough."""
        costs = [size for size in sizes if size > _FREE]
        if sum(costs) > self._room or max(costs, default=0) > self._most_stored:
            return False
        self._room -= sum(costs)
        return True

    def _evaluate(
        self, model: Model, graph: Reached, constants: Constants, wanted: Sequence[str]
    ) -> dict[str, pb.TensorProto] | None:
        """Compute values in onnxruntime, so that they are the very ones that a run would give."""
        index = graph.index
        proto = pb.ModelProto(
            ir_version=max(model.proto.ir_version, 4), opset_import=model.proto.opset_import
        )
        proto.graph.name = "constants"
        proto.graph.output.extend(pb.ValueInfoProto(name=name) for name in wanted)
        queue, seen, nodes = list(wanted), set(wanted), set[int]()
        for name in queue:
            if (tensor := constants.get(name)) is not None:
                proto.graph.initializer.append(loaded(tensor))
            elif graph[name].exact:
                proto.graph.initializer.append(tensor_of(shape_math.array(graph[name])))
            else:
                nodes.add(node := index.dag.producer[index.ids[name]])
                reads = dict.fromkeys(index.names[value] for value in index.dag.reads[node])
                queue += [read for read in reads if read not in seen]
                seen.update(reads)
                continue
            proto.graph.initializer[-1].name = name
            make_inline(proto.graph.initializer[-1])
        proto.graph.node.extend(index.nodes[node] for node in index.order if node in nodes)
        written = {name for node in proto.graph.node for name in node.output}
        walk.drop(proto.graph.initializer, lambda tensor: tensor.name in written)
        runtime = self._context.probe.runtime
        with suppress(RunError), runtime.open(Model(proto), provider=runtime.host) as session:
            return {
                name: tensor_of(np.asarray(value), name)
                for name, value in session.run({}, wanted).items()
            }
        return None


def _own_constants(model: Model, graph: Reached, most: int) -> dict[str, pb.TensorProto | None]:
    index = graph.index
    found: dict[str, pb.TensorProto | None] = dict.fromkeys(index.ids.keys() - index.captured)
    if isinstance(owner := index.owner, pb.GraphProto):
        inputs = {value.name for value in (owner.input if graph.outer else model.feedable)}
        tensors = {tensor.name: tensor for tensor in owner.initializer if tensor.name not in inputs}
        for node in index.nodes:
            if tensor := walk.constant_tensor(node):
                tensors[walk.first_output(node)] = tensor
        found |= {name: t for name, t in tensors.items() if tensor_bytes(t) <= most}
    return found


def _computable(model: Model, graph: Reached, constants: Constants, most: int) -> set[int]:
    """Return the nodes that a session could compute from small constants alone."""
    top = graph
    while top.outer:
        top = top.outer
    if top.index is not model.index:  # the attributes in a function may come from its calls
        return set()
    index, found = graph.index, set[int]()
    dag, names = index.dag, index.names
    for number in index.order:
        node = index.nodes[number]
        if (
            node.domain in walk.ONNX_DOMAINS
            and dag.reads[number]
            and all(
                dag.producer[value] in found
                or constants.get(names[value]) is not None
                or graph[names[value]].exact
                for value in dag.reads[number]
            )
            and not (number in index.bodies or walk.callee(node) in model.callees)
            and not (is_random(node) or op_of(node).quantisation)
            and all(_is_small(node, graph[names[value]], most) for value in dag.writes[number])
        ):
            found.add(number)
    return found


def _is_small(node: pb.NodeProto, fact: ValueFacts, most: int) -> bool:
    if fact.size is None:
        return node.op_type in _BOUNDED or bool(fact.other)
    return fact.size <= most


def _live(graph: Reached, replaced: Mapping[int, object]) -> set[int]:
    dag = graph.index.dag
    live = set(dag.ordered)
    live.update(dag.producer[value] for value in dag.outputs)
    for node in reversed(graph.index.order):
        if node in live and node not in replaced:
            live.update(dag.producer[value] for value in dag.reads[node])
    return live
