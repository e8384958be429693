"""`convert --precision` on a data set, judged by plain onnxruntime on new inputs."""

from __future__ import annotations

from pathlib import Path

import numpy as np
import onnx
import onnxruntime as ort
from harness import MIB, Bench, header, row, verdict

SAMPLES, NEW_THAT_PASS, SECONDS = 100, 95, 120
#: The cosine of each precision, and the most of its size that the model may keep, if any.
JOBS = {"float16": (0.9999, 0.55), "int8": (0.99, 0.45), "qdq": (0.99, 0), "int4": (0.99, 0)}


def short_inputs(folder: Path, count: int, seed: int) -> Path:
    """Write inputs of 8 to 31 random tokens, between BERT's first and last ones."""
    rng = np.random.default_rng(seed)
    folder.mkdir()
    for number in range(count):
        ids = np.array([[101, *rng.integers(1000, 30000, rng.integers(6, 30)), 102]])
        masks = {"attention_mask": np.ones_like(ids), "token_type_ids": np.zeros_like(ids)}
        np.savez(folder / f"{number}.npz", input_ids=ids, **masks)
    return folder


def cosines(source: Path, result: Path, folder: Path) -> np.ndarray:
    sessions = [
        ort.InferenceSession(m, providers=["CPUExecutionProvider"]) for m in (source, result)
    ]
    found = []
    for file in folder.iterdir():
        a, b = (s.run(None, dict(np.load(file)))[0].ravel().astype(float) for s in sessions)
        found.append(a @ b / np.linalg.norm(a) / np.linalg.norm(b))
    return np.array(found)


def precision(bench: Bench) -> None:
    header(
        f"`minilm` in smaller types, on {SAMPLES} short inputs",
        *("Precision", "Cosine", "Size", "Wide layers", "New inputs that pass"),
        *("Wall time (CPU)", "Target"),
    )
    source, folder = bench.model("minilm"), bench.scratch()
    given, new = (short_inputs(folder / n, SAMPLES, s) for s, n in enumerate(("given", "new")))
    result = folder / "result.onnx"
    for name, (cosine, most) in JOBS.items():
        flags = "--precision", name, "--min-cosine", cosine, "--feeds", given, "-o", result
        if (done := bench.graphcut("convert", source, *flags)).code:
            row(name, cosine, "fails", "", "", "", verdict(False))
            continue
        share, report = result.stat().st_size / source.stat().st_size, done.json["precision"]
        passing, wide = int((cosines(source, result, new) >= cosine).sum()), report["wide_layers"]
        row(
            name,
            cosine,
            f"{share:.2f}",
            f"{len(wide)} of {len(wide) + report['converted_layers']}",
            f"{passing} of {SAMPLES}",
            f"{done.wall:.0f} s ({done.cpu:.0f} s)",
            verdict(share <= most and passing >= NEW_THAT_PASS and done.wall < SECONDS)
            if most
            else "",
        )
    others(bench)
    data_sets(bench)


def others(bench: Bench) -> None:
    header("Other models in smaller types", "Model", "Precision", "Weights, MiB", "Least cosine")
    for name, kind in (("whisper_merged", "float16"), ("piper", "float16"), ("resnet50", "qdq")):
        flags = (
            "--precision",
            kind,
            "--feeds",
            bench.feeds(name),
            "-o",
            bench.scratch() / "out.onnx",
        )
        if (done := bench.graphcut("convert", bench.model(name), *flags)).code:
            row(f"`{name}`", kind, "fails", "")
            continue
        sizes = (
            done.json["precision"][f"weight_bytes_{when}"] / MIB for when in ("before", "after")
        )
        least = min(
            o["cosine"] for o in done.json["validation"]["outputs"] if o["cosine"] is not None
        )
        row(f"`{name}`", kind, " to ".join(f"{size:.0f}" for size in sizes), f"{least:.5f}")


def data_sets(bench: Bench) -> None:
    header("`validate` on a data set of 1 MiB samples", "Samples", "Largest process, MiB")
    folder, sample = bench.scratch(), np.linspace(-1, 1, MIB // 4, dtype=np.float32)
    text = '<ir_version: 8, opset_import: ["" : 17]> g (float[n] x) => (float[n] y) { y = Relu(x) }'
    onnx.save(onnx.parser.parse_model(text), source := folder / "relu.onnx")
    for count in (20, 200, 1000):
        for number in range(count):
            np.savez(folder / f"{number}.npz", x=sample)
        done = bench.graphcut("validate", source, source, "--feeds", folder)
        row(f"{done.json['samples']:,}", f"{done.rss:.0f}")
