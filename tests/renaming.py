"""Copies of a model in which no inner name is left."""

import copy
import random


def graphs(graph):
    yield graph
    for node in graph.node:
        for attribute in node.attribute:
            for body in [attribute.g] if attribute.HasField("g") else attribute.graphs:
                yield from graphs(body)


def scrambled(model, seed=0, shuffle=False):
    """Deal the inner tensors' names out anew, so that most are on another tensor. Number the nodes."""
    model, rng = copy.deepcopy(model), random.Random(seed)
    kept = {value.name for value in (*model.graph.input, *model.graph.output)} | {""}
    everything = list(graphs(model.graph))
    named = [value for g in everything for value in (*g.input, *g.output, *g.value_info)]
    named += [tensor for g in everything for tensor in g.initializer]
    named += [sparse.values for g in everything for sparse in g.sparse_initializer]
    nodes = [node for graph in everything for node in graph.node]
    names = sorted({*(v.name for v in named), *(n for node in nodes for n in node.output)} - kept)
    new = dict(zip(names, rng.sample(names, len(names)), strict=True))
    for value in named:
        value.name = new.get(value.name, value.name)
    for number, node in enumerate(nodes):
        node.name = f"node{number}"
        node.input[:] = [new.get(name, name) for name in node.input]
        node.output[:] = [new.get(name, name) for name in node.output]
    for graph in everything if shuffle else ():
        graph.node.sort(key=lambda _: rng.random())
    return model
