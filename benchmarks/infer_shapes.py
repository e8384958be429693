"""Print the shapes of a model's tensors as JSON, by one inference or from a real run.

    python infer_shapes.py graphcut|peer MODEL.onnx
    python infer_shapes.py run MODEL.onnx FEEDS.npz

Declared shapes are removed first, and the inputs' dynamic dimensions are renamed d0, d1 and so on.
"""

from __future__ import annotations

import json
import sys
import time
from pathlib import Path

import numpy as np
import onnx


def undeclared(path: str) -> onnx.ModelProto:
    model = onnx.load(path, load_external_data=False)
    graphs, names = [model.graph], {}
    for graph in graphs:
        graphs += [a.g for node in graph.node for a in node.attribute if a.HasField("g")]
        del graph.value_info[:]
        for value in graph.output:
            if value.type.HasField("tensor_type"):
                value.type.tensor_type.ClearField("shape")
    for value in model.graph.input:
        for axis, dim in enumerate(value.type.tensor_type.shape.dim):
            if dim.dim_value <= 0:
                dim.dim_param = names.setdefault(
                    dim.dim_param or (value.name, axis), f"d{len(names)}"
                )
    return model


def by_graphcut(model: onnx.ModelProto) -> dict:
    from graphcut.analysis.infer import symbolic_facts
    from graphcut.ir.dims import unexplained
    from graphcut.ir.model import Model

    start = time.process_time()
    facts = symbolic_facts(Model(model))
    seconds, opaque = time.process_time() - start, {}

    def text(dim: object) -> str:
        return opaque.setdefault(dim, f"_{len(opaque)}") if unexplained(dim) else str(dim)

    shapes = {name: f.dims and list(map(text, f.dims)) for name, f in facts.items()}
    return {"seconds": seconds, "shapes": shapes}


def by_peer(model: onnx.ModelProto) -> dict:
    import onnx_ir
    from onnx_shape_inference import infer_symbolic_shapes

    converted = onnx_ir.from_proto(model)
    start = time.process_time()
    infer_symbolic_shapes(converted, warn_on_missing=False)
    seconds = time.process_time() - start
    values = [value for node in converted.graph for value in node.outputs]
    shapes = {v.name: None if v.shape is None else list(map(str, v.shape)) for v in values}
    return {"seconds": seconds, "shapes": shapes}


def by_run(model: onnx.ModelProto, folder: Path, feeds_file: str) -> dict:
    import onnxruntime as ort

    feeds, graph = dict(np.load(feeds_file)), model.graph
    sizes = {
        dim.dim_param: size
        for value in graph.input
        for dim, size in zip(value.type.tensor_type.shape.dim, feeds[value.name].shape, strict=True)
        if dim.dim_param
    }
    makers = [n for n in graph.node if n.op_type != "Constant" and "Sequence" not in n.op_type]
    names = [name for node in makers for name in node.output if name]
    for name in names:
        graph.node.append(onnx.helper.make_node("Shape", [name], [f"shape of {name}"]))
        graph.output.add(name=f"shape of {name}")
    onnx.load_external_data_for_model(model, str(folder))
    options = ort.SessionOptions()
    options.graph_optimization_level = ort.GraphOptimizationLevel.ORT_DISABLE_ALL
    options.execution_order = ort.ExecutionOrder.PRIORITY_BASED  # runs each Shape at once
    options.enable_mem_reuse = False  # reuse relies on onnx's inference
    session = ort.InferenceSession(model.SerializeToString(), options, ["CPUExecutionProvider"])
    shapes = session.run([f"shape of {name}" for name in names], feeds)
    return {"sizes": sizes, "shapes": {n: s.tolist() for n, s in zip(names, shapes, strict=True)}}


if __name__ == "__main__":
    tool, path, *rest = sys.argv[1:]
    if tool == "run":
        print(json.dumps(by_run(undeclared(path), Path(path).parent, *rest)))
    else:
        print(json.dumps({"graphcut": by_graphcut, "peer": by_peer}[tool](undeclared(path))))
