"""`convert --opset` beside onnx's converter, on ONNX's node tests and on the corpus; and lowering."""

from __future__ import annotations

import sys
import warnings
from collections import Counter
from pathlib import Path

import corpus
import numpy as np
import onnx
import onnxruntime as ort
from harness import Bench, header, row, timed, verdict
from onnx import version_converter
from onnx.backend.test.case.node import collect_testcases
from onnx.reference import ReferenceEvaluator

import graphcut

RESULTS = "right", "refused", "invalid", "wrong", "not judged"
#: The corpus's models that must also reach opset 11.
AT_11 = "resnet18_fixed", "detr"
NOT_ON_THE_NPU = "LayerNormalization,Gelu,Erf,Einsum,IsNaN,Tile"
_THEIRS = (
    "import sys, onnx, onnx.version_converter as c\n"
    "model = c.convert_version(onnx.load(sys.argv[1]), int(sys.argv[3]))\n"
    "onnx.save(model, sys.argv[2])"
)


def _value(given):
    if isinstance(given, onnx.TensorProto):
        return onnx.numpy_helper.to_array(given)
    return np.asarray(given) if isinstance(given, np.generic) else given


def _same(found, expected, rtol: float) -> bool:
    if isinstance(expected, list):
        return len(found) == len(expected) and all(
            _same(*pair, rtol) for pair in zip(found, expected, strict=True)
        )
    if expected is None or found is None:
        return found is expected
    found = np.asarray(found)
    if found.shape != expected.shape:
        return False
    if expected.dtype.kind in "OUS":
        return bool((found.astype(str) == expected.astype(str)).all())
    rtol = max(rtol, 0.02) if expected.dtype.itemsize == 2 else rtol
    close = np.allclose(found.astype(float), expected.astype(float), rtol, rtol / 10, True)
    return found.dtype == expected.dtype and bool(close)


def _in_onnxruntime(model: onnx.ModelProto, feeds: dict) -> list:
    options = ort.SessionOptions()
    options.intra_op_num_threads, options.log_severity_level = 1, 4
    options.graph_optimization_level = ort.GraphOptimizationLevel.ORT_DISABLE_ALL
    session = ort.InferenceSession(model.SerializeToString(), options, ["CPUExecutionProvider"])
    return session.run(None, feeds)


def _in_reference(model: onnx.ModelProto, feeds: dict) -> list:
    return ReferenceEvaluator(model).run(None, feeds)


def _gives(run, model: onnx.ModelProto, case) -> bool | None:
    """Say whether a model gives the test's outputs; None if it does not run."""
    inputs, outputs = case.data_sets[0]
    feeds = {v.name: _value(x) for v, x in zip(case.model.graph.input, inputs, strict=False)}
    try:
        return _same(list(run(model, feeds)), list(map(_value, outputs)), case.rtol)
    except Exception:
        return None


def judged(case, convert) -> str:
    """onnxruntime judges, or onnx's evaluator where onnxruntime fails the test as it was given."""
    try:
        result = convert(case.model)
    except (graphcut.InputError, RuntimeError, version_converter.ConvertError):
        return "refused"
    try:
        onnx.checker.check_model(result, full_check=True)
    except (onnx.checker.ValidationError, onnx.shape_inference.InferenceError):
        return "invalid"
    for run in (_in_onnxruntime, _in_reference):
        if _gives(run, result, case):
            return "right"
        if _gives(run, case.model, case):
            return "wrong"
    return "not judged"


def node_tests(bench: Bench) -> None:
    warnings.simplefilter("ignore")
    ort.set_default_logger_severity(4)
    cases = [case for case in collect_testcases() if "bernoulli" not in case.name]  # random
    title = f"ONNX's {len(cases):,} node tests"
    header(title, "Opset", "Tool", *map(str.capitalize, RESULTS), "Target")
    for opset in (11, 13):
        tools = {
            "graphcut": lambda m, n=opset: graphcut.convert(m, opset=n, validate=False).model,
            "onnx.version_converter": lambda m, n=opset: version_converter.convert_version(m, n),
        }
        for tool, convert in tools.items():
            results = {case.name: judged(case, convert) for case in cases}
            counts = Counter(results.values())
            faults = [name for name, result in results.items() if result in ("invalid", "wrong")]
            met = " ".join([verdict(not faults), *faults]) if tool == "graphcut" else ""
            row(opset, tool, *(f"{counts[result]:,}" for result in RESULTS), met)


def _newest_that_runs() -> int:
    for opset in range(onnx.defs.onnx_opset_version(), 13, -1):
        text = (
            f'<ir_version: 8, opset_import: ["": {opset}]> g(float x) => (float y) {{y = Relu(x)}}'
        )
        try:
            _in_onnxruntime(onnx.parser.parse_model(text), {"x": np.zeros((), np.float32)})
            return opset
        except Exception:
            continue
    return 13


def _is_valid(path: Path) -> bool:
    check = "import sys, onnx; onnx.checker.check_model(sys.argv[1], full_check=True)"
    return not timed(sys.executable, "-c", check, path).code


def _ours(bench: Bench, name: str, opset: int) -> str:
    output, source = bench.scratch() / "out.onnx", bench.model(name)
    flags = "--opset", opset, "--feeds", bench.feeds(name), "-o", output
    if code := bench.graphcut("convert", source, *flags).code:
        return {1: "differs", 2: "refused"}.get(code, "unchecked")
    return "right" if _is_valid(output) else "invalid"


def _theirs(bench: Bench, name: str, opset: int) -> str:
    output, source = bench.scratch() / "out.onnx", bench.model(name)
    if timed(sys.executable, "-c", _THEIRS, source, output, opset).code:
        return "refused"
    if not _is_valid(output):
        return "invalid"
    check = bench.graphcut("validate", source, output, "--feeds", bench.feeds(name))
    return "differs" if check.code else "right"


def opsets(bench: Bench, names: list[str] = corpus.NAMES) -> None:
    header("convert --opset", "Model", "Opset", "graphcut", "onnx.version_converter", "Target")
    newest, right = _newest_that_runs(), Counter()
    for name in names:
        for opset in (*[11] * (name in AT_11), 13, newest):
            ours, theirs = _ours(bench, name, opset), _theirs(bench, name, opset)
            right.update(ours=ours == "right", theirs=theirs == "right", all=1)
            row(f"`{name}`", opset, ours, theirs, verdict(ours == "right"))
    row("Right", "", *(f"{right[tool]} of {right['all']}" for tool in ("ours", "theirs")), "")


def lowering(bench: Bench) -> None:
    header(f"A static `detr` without {NOT_ON_THE_NPU}", "Flags", "Parts", "Target")
    folder = bench.scratch()
    static, shape = folder / "static.onnx", "pixel_values=1,3,256,320"
    bench.graphcut("specialize", bench.model("detr"), "--shape", shape, "-o", static)
    for flags in ([], ["--lower"]):
        split = "split", static, "--unsupported", NOT_ON_THE_NPU, *flags, "-o", folder / "parts"
        done = bench.graphcut(*split)
        parts = "fails" if done.code else len(done.json["parts"])
        row(" ".join(flags) or "none", parts, verdict(parts == 1) if flags else "")
