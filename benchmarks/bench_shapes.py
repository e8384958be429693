"""graphcut's symbolic shapes and those of onnx-shape-inference, against real runs."""

from __future__ import annotations

import math
import re
import sys
from collections import Counter
from pathlib import Path

from harness import HERE, Bench, header, row, timed

MODELS = """minilm minilm_q8 minilm_fp16 piper kokoro distilgpt2 smollm2 smollm2_int4 dinov2 wav2vec2
    upscale ocr_det resnet50_qdq nasnet train_step"""
FUNCTIONS = {"floor": math.floor, "ceiling": math.ceil, "Max": max, "Min": min, "Abs": abs}
FUNCTIONS |= {"max": max, "min": min, "Mod": lambda a, b: a % b}


def score(inferred: dict, real: dict) -> Counter:
    """Count the tensors whose rank is known, whose sizes all follow from the inputs', and the wrong."""
    counts, opaque, known = Counter(), {}, FUNCTIONS | real["sizes"]
    for name, shape in real["shapes"].items():
        if (dims := inferred.get(name)) is None:
            continue
        explained, wrong = True, len(dims) != len(shape)
        for dim, size in zip(dims, shape, strict=False):
            if known.keys() >= set(re.findall(r"[A-Za-z_]\w*", dim)):
                wrong |= eval(dim, {"__builtins__": {}}, known) != size
            else:
                explained = False
                wrong |= dim != "None" and opaque.setdefault(dim, size) != size
        counts.update(ranks=1, sizes=explained, wrong=wrong)
    return counts


def compare(bench: Bench, label: str, model: Path, feeds: Path) -> None:
    script = HERE / "infer_shapes.py"
    real, cells = timed(sys.executable, script, "run", model, feeds).json, []
    for python, tool in ((sys.executable, "graphcut"), (bench.peers, "peer")):
        if (done := timed(python, script, tool, model)).code:
            cells.append("fails")
            continue
        counts = score(done.json["shapes"], real)
        figures = " / ".join(f"{counts[key]:,}" for key in ("ranks", "sizes", "wrong"))
        cells.append(f"{figures}, {done.json['seconds']:.1f} s")
    row(f"`{label}`", f"{len(real['shapes']):,}", *cells)


def shapes(bench: Bench) -> None:
    header("Ranks / sizes / wrong", "Model", "Tensors", "graphcut", "onnx-shape-inference")
    for name in MODELS.split():
        compare(bench, name, bench.model(name), bench.feeds(name))
    cuts = timed(sys.executable, HERE.parent / "fixtures" / "sizes.py", bench.scratch())
    for model in map(Path, cuts.out.splitlines()):
        compare(bench, model.stem, model, model.with_suffix(".other.npz"))

    header("Imports", "Module", "CPU time beyond `import onnx`")
    for python, module in (
        (sys.executable, "graphcut.analysis.infer"),
        (bench.peers, "sympy"),
        (bench.peers, "onnx_shape_inference"),
    ):
        code = f"import onnx, time; t = time.process_time(); import {module}; print(time.process_time() - t)"
        row(f"`{module}`", f"{min(float(timed(python, '-c', code).out) for _ in range(3)):.2f} s")
