"""`edit` on real models: its time, its memory, and its results beside plain onnxruntime and numpy."""

from __future__ import annotations

import shutil
import time
from pathlib import Path
from typing import Any

import numpy as np
import onnxruntime
from harness import Bench, header, row

MEAN, STD = np.float32([123.7, 116.3, 103.5]), np.float32([58.4, 57.1, 57.4])
CAMERA = [
    *("--dynamic-batch", "--retype=x=uint8", "--layout=x=nhwc", "--append=logits=softmax"),
    *("--mean=x=123.7,116.3,103.5", "--std=x=58.4,57.1,57.4"),
    *("--rename=x=image", "--rename=logits=scores"),
]
EMBEDDER = ["--retype=*=int32", "--append=last_hidden_state=mean-pool,l2"]

Values = dict[str, Any]


def _run(path: Path, *feeds: Values) -> Any:
    """Return the first output of each run, one after the other."""
    session = onnxruntime.InferenceSession(path, providers=["CPUExecutionProvider"])
    return np.concatenate([session.run(None, values)[0] for values in feeds])


def _rows(source: Path, result: Path, sample: Values) -> tuple[Any, Any]:
    rows = [{name: np.roll(value, shift) for name, value in sample.items()} for shift in range(3)]
    together = {name: np.concatenate([each[name] for each in rows]) for name in sample}
    return _run(source, rows[0], *rows), _run(result, rows[0], together)


def _frames(source: Path, result: Path, _: Values) -> tuple[Any, Any]:
    frames = np.random.default_rng(0).integers(0, 256, (3, 224, 224, 3), np.uint8)
    images = ((frames - MEAN) / STD).transpose(0, 3, 1, 2)
    powers = np.exp(_run(source, *({"x": image[None]} for image in images)))
    return powers / powers.sum(1, keepdims=True), _run(result, {"image": frames})


def _sentences(source: Path, result: Path, sample: Values) -> tuple[Any, Any]:
    mask = sample["attention_mask"].copy()
    mask[:, mask.shape[1] // 2 :] = 0
    sample = sample | {"attention_mask": mask}
    mean = (_run(source, sample) * mask[..., None]).sum(1) / mask.sum(1, keepdims=True)
    narrow = {name: value.astype(np.int32) for name, value in sample.items()}
    return mean / np.linalg.norm(mean, axis=1, keepdims=True), _run(result, narrow)


def edit(bench: Bench) -> None:
    header("edit", "Model", "Edit", "A copy", "--no-validate", "With its check", "Largest error")
    batched = ("resnet18_fixed", "distilbert_fixed", "nasnet")
    for name, label, flags, both in (
        *((name, "any batch", ["--dynamic-batch"], _rows) for name in batched),
        ("resnet18_fixed", "uint8 NHWC frames to scores", CAMERA, _frames),
        ("minilm", "sentence embedder", EMBEDDER, _sentences),
    ):
        source, output = bench.model(name), bench.scratch() / "out.onnx"
        start = time.perf_counter()
        shutil.copyfile(source, output)
        copy = f"{time.perf_counter() - start:.2f} s"
        unchecked = bench.graphcut("edit", source, *flags, "--no-validate", "-o", output)
        checked = bench.graphcut("edit", source, *flags, "-o", output)
        expected, actual = both(source, output, dict(np.load(source.with_suffix(".npz"))))
        row(f"`{name}`", label, copy, unchecked, checked, f"{np.abs(expected - actual).max():.1e}")
