"""One job by one of graphcut's peers. It runs in their own environment.

Usage: python peers.py TOOL SOURCE TARGET
"""

import sys
from pathlib import Path


def save(model, source, target):
    import onnx

    external = Path(f"{source}.data").exists()
    onnx.save(model, target, save_as_external_data=external, location=f"{Path(target).name}.data")


def onnx_ir(source, target):
    import onnx_ir as ir
    from onnx_ir.passes.common import RemoveUnusedNodesPass, TopologicalSortPass

    model = ir.load(source)
    TopologicalSortPass()(model)
    RemoveUnusedNodesPass()(model)
    external = Path(f"{source}.data").exists()
    ir.save(model, target, external_data=f"{Path(target).name}.data" if external else None)


def graphsurgeon(source, target):
    import onnx
    import onnx_graphsurgeon as gs

    model = onnx.load(source)
    result = gs.export_onnx(gs.import_onnx(model).toposort().cleanup())
    result.ir_version = model.ir_version
    save(result, source, target)


def onnxslim(source, target):
    import onnx
    from onnxslim import slim

    save(slim(onnx.load(source)), source, target)


def extract_model(source, target):
    import onnx

    graph = onnx.load(source, load_external_data=False).graph
    inputs, outputs = ([value.name for value in side] for side in (graph.input, graph.output))
    onnx.utils.extract_model(source, target, inputs, outputs, check_model=False, infer_shapes=False)


if __name__ == "__main__":
    tools = {tool.__name__: tool for tool in (onnx_ir, graphsurgeon, onnxslim, extract_model)}
    tools[sys.argv[1]](*sys.argv[2:])
