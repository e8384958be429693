"""Every command that writes, on ONNX's own test models of several nodes.

    python bench_onnx_models.py [STEP]      # only every STEP-th model

A result is judged by plain onnxruntime on the model's own test inputs, beside the original.
"""

from __future__ import annotations

import sys
import tempfile
import warnings
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import closing
from pathlib import Path
from unittest import mock

import numpy as np
import onnx
from harness import Bench, header, row
from onnx import numpy_helper

import graphcut
from graphcut.ort.worker import Worker

OUTCOMES = "right", "refused", "unchecked", "failed its check", "wrong", "crashed"


def _split(model: Path, out: Path, **options: object) -> Path:
    folder = graphcut.split(model, out.with_suffix(""), parts=2, **options).output
    return folder / "parent.onnx"


def _merge(model: Path, out: Path, **options: object) -> Path:
    return graphcut.merge(_split(model, out, validate=False).parent, out, **options).output


def _command(name: str, **own: object) -> Callable[..., Path]:
    return lambda model, out, **options: (
        getattr(graphcut, name)(model, out, **own, **options).output
    )


COMMANDS = {
    "prune": _command("prune"),
    "topo --mem-efficient": _command("topo", mem_efficient=True),
    "recompute": _command("recompute"),
    "fit": _command("fit"),
    "specialize": _command("specialize"),
    "extract --outputs '*'": _command("extract", outputs="*"),
    "split --parts 2": _split,
    "merge": _merge,
    "convert --opset 18": _command("convert", opset=18),
    "edit --fix": _command("edit", fix=True),
}


def cases() -> Iterator[tuple[str, onnx.ModelProto, dict]]:
    from onnx.backend.test.loader import load_model_tests

    for kind in ("node", "simple"):
        with warnings.catch_warnings(action="ignore"):
            listed = sorted(load_model_tests(kind=kind), key=lambda case: case.name)
        for case in listed:
            model = case.model or onnx.load(Path(case.model_dir, "model.onnx"))
            weights = {tensor.name for tensor in model.graph.initializer}
            inputs = [value for value in model.graph.input if value.name not in weights]
            if len(model.graph.node) < 2 or not all(v.type.HasField("tensor_type") for v in inputs):
                continue
            if case.data_sets:
                given = case.data_sets[0][0]
            else:
                files = sorted(Path(case.model_dir, "test_data_set_0").glob("input_*.pb"))
                given = map(onnx.load_tensor, files)
            arrays = (
                numpy_helper.to_array(a) if isinstance(a, onnx.TensorProto) else np.asarray(a)
                for a in given
            )
            yield case.name, model, {v.name: a for v, a in zip(inputs, arrays, strict=False)}


def _run(path: Path, feeds: dict) -> dict:
    import onnxruntime

    options = onnxruntime.SessionOptions()
    options.log_severity_level, options.intra_op_num_threads = 4, 1
    session = onnxruntime.InferenceSession(path, options, ["CPUExecutionProvider"])
    results = session.run(None, {value.name: feeds[value.name] for value in session.get_inputs()})
    return dict(zip((value.name for value in session.get_outputs()), results, strict=True))


def _same(expected: object, actual: object) -> bool:
    if not isinstance(expected, np.ndarray):
        return len(expected) == len(actual) and all(map(_same, expected, actual))
    if (expected.dtype, expected.shape) != (actual.dtype, actual.shape):
        return False
    if expected.dtype.kind != "f":
        return np.array_equal(expected, actual)
    tolerance = 2e-3 if expected.itemsize < 4 else 1e-5
    return np.allclose(actual, expected, tolerance, tolerance, equal_nan=True)


def _outcome(command: Callable[..., Path], model: Path, feeds: dict, expected: dict) -> str:
    with tempfile.TemporaryDirectory() as folder:
        try:
            actual = _run(command(model, Path(folder, "out.onnx"), feeds=feeds or None), feeds)
        except graphcut.InputError:
            return "refused"
        except graphcut.CheckError:
            return "unchecked"
        except graphcut.MismatchError:
            return "failed its check"
        except Exception:
            return "crashed"
    return "right" if all(_same(expected[name], actual.get(name)) for name in expected) else "wrong"


def onnx_models(bench: Bench, step: int = 1) -> None:
    counts = {name: Counter[str]() for name in COMMANDS}
    source = bench.scratch() / "model.onnx"
    # One child serves all commands, as starting it takes longer than they do.
    with closing(Worker()) as worker:
        kept = mock.Mock(wraps=worker, close=lambda: None)
        with (
            mock.patch("graphcut.api.context.Worker", lambda: kept),
            # Whole processes are estimated: measuring them only adds figures to the report.
            mock.patch("graphcut.passes.memory.whole.process_cost", return_value=None),
            mock.patch("graphcut.measure.process_estimate.process_cost", return_value=None),
        ):
            for case, model, feeds in list(cases())[::step]:
                onnx.save(model, source)
                try:
                    expected = _run(source, feeds)
                    if not all(map(_same, expected.values(), _run(source, feeds).values())):
                        continue  # it is random
                except Exception:  # onnxruntime lacks an op or a type
                    continue
                for name, command in COMMANDS.items():
                    counts[name][outcome := _outcome(command, source, feeds, expected)] += 1
                    if outcome not in OUTCOMES[:2]:
                        print(f"{case}: {name}: {outcome}", file=sys.stderr)
    header("ONNX's test models of several nodes", "Command", *map(str.capitalize, OUTCOMES))
    for name, found in counts.items():
        row(f"`{name}`", *(found[outcome] for outcome in OUTCOMES))


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        onnx_models(Bench(Path(scratch), ""), *map(int, sys.argv[1:]))
