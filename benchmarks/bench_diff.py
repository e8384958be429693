"""`diff` and `bisect` on a copy of each model with no inner name left, and one weight scaled."""

from __future__ import annotations

import random
import sys

import onnx
from harness import HERE, Bench, header, row
from onnx import numpy_helper

sys.path.append(str(HERE.parent / "tests"))
from renaming import scrambled

MODELS = ("resnet18_fixed", "minilm", "dinov2", "hrnet")
#: The weights that are scaled in each model, one at a time, and by how much.
FAULTS, FACTOR = 5, 1.1


def diff(bench: Bench) -> None:
    columns = "Renamed: `diff`", "Scaled: `diff` exact", "`bisect` exact", "`diff`", "`bisect`"
    header("Without names", "Model", *columns)
    for name in MODELS:
        without_names(bench, name)
    header("`diff` of large models with themselves", "Model", "CPU time", "Peak memory")
    for name in ("10k", "100k", "3g"):
        used = bench.graphcut("diff", bench.model(name), bench.model(name))
        row(f"`{name}`", f"{used.cpu:.1f} s" if used.code == 0 else "failed", f"{used.rss:.0f} MiB")


def without_names(bench: Bench, name: str) -> None:
    source, target = bench.model(name), bench.scratch() / "renamed.onnx"
    model = scrambled(onnx.load(source))
    onnx.save(model, target)
    same = bench.graphcut("diff", source, target)
    readers: dict[str, list[str]] = {}
    for node in model.graph.node:
        for value in node.input:
            readers.setdefault(value, []).append(node.name)
    products = {
        node.name for node in model.graph.node if node.op_type in ("Conv", "MatMul", "Gemm")
    }
    weights = [
        weight
        for weight in model.graph.initializer
        if len(weight.dims) > 1 and len(own := readers[weight.name]) == 1 and own[0] in products
    ]
    listed = blamed = 0
    for weight in random.Random(0).sample(weights, FAULTS):
        array = numpy_helper.to_array(weight)
        weight.CopyFrom(numpy_helper.from_array(array * FACTOR, weight.name))
        onnx.save(model, target)
        weight.CopyFrom(numpy_helper.from_array(array, weight.name))
        differences = bench.graphcut("diff", source, target)
        found = [
            c["new_name"] for key in ("added", "removed", "changed") for c in differences.json[key]
        ]
        listed += found == [weight.name]
        bisected = bench.graphcut("bisect", source, target)
        blamed += [c["node"] for c in bisected.json["culprits"]] == readers[weight.name]
    counts = (f"{number} of {FAULTS}" for number in (listed, blamed))
    times = (f"{used.cpu:.1f} s" for used in (differences, bisected))
    row(f"`{name}`", "differs" if same.code else "same", *counts, *times)
