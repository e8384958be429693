"""What `fit` gains, by ort_peak.py and ort_rss.py, and how much longer an input then fits."""

from __future__ import annotations

import json
import sys
from pathlib import Path

import numpy as np
from corpus import NAMES
from harness import HERE, MIB, Bench, header, row, timed, verdict

#: How many times lower each peak must be, and the axis of the inputs that is made longer.
#: minilm has only 512 positions, so its batch grows.
TARGETS = {
    "upscale": (6, 2),
    "minilm": (5, 0),
    "dinov2": (4, 2),
    "piper": (4, 1),
    "wav2vec2": (4, 1),
    "ocr_det": (2, 2),
    "train_step": (4, None),
    "unet": (5, 2),
    "vae": (2.2, 2),
    "minilm_q8": (3, 0),
}
#: A small and an odd shape for all inputs of a model.
OTHER_SIZES = {
    "minilm": ((1, 16), (7, 333)),
    "unet": ((1, 3, 64, 64), (1, 3, 520, 504)),
    "vae": ((1, 4, 16, 16), (1, 4, 65, 63)),
}
#: Inputs are tried at these multiples of their length. Attention makes longer ones take minutes.
FACTORS = (8, 7, 6, 5, 4, 3, 2)
#: Times on several threads vary much from process to process, so this many are run of each model.
PROCESSES = 5


def fit(bench: Bench) -> None:
    header(
        "fit",
        "Model",
        "Peak, MiB",
        "Lower",
        "Time",
        "Growth, MiB",
        "Lower",
        "Time",
        "Command, s",
        "Longer input",
        "Target",
    )
    for name, (target, axis) in TARGETS.items():
        source, result = bench.model(name), bench.scratch() / "out.onnx"
        slowdown = 1.5 if name == "train_step" else 1.15
        command = ["fit", source, "--feeds", bench.feeds(name), "--provider", "cpu", "-o", result]
        wall = bench.graphcut(*command, "--max-slowdown", slowdown).wall
        (before, was), (after, now) = bench.peaks(name, source, result)
        in_turn = [source, result] * PROCESSES
        printed = timed(sys.executable, HERE / "ort_rss.py", bench.feeds(name), *in_turn).out
        runs = list(map(json.loads, printed.splitlines()))
        old, new = (min(runs[side::2], key=lambda run: run["seconds"]) for side in (0, 1))
        ratios = [b["seconds"] / a["seconds"] for a, b in zip(runs[::2], runs[1::2], strict=True)]
        growth, time = old["run_bytes"] / new["run_bytes"], new["seconds"] / old["seconds"]
        met = before / after >= target and growth >= 0.6 * target and wall <= 60
        row(
            f"`{name}`",
            f"{before:,.1f} → {after:,.1f}",
            f"{before / after:.1f}x",
            f"{now / was:.2f}x",
            f"{old['run_bytes'] / MIB:,.0f} → {new['run_bytes'] / MIB:,.0f}",
            f"{growth:.1f}x",
            f"{time:.2f}x ({min(ratios):.2f} to {max(ratios):.2f})",
            f"{wall:.0f}",
            "static" if axis is None else longer(bench, name, result, axis, before, after),
            verdict(met and now / was <= slowdown and time <= max(slowdown, 1.3)),
        )


def others(bench: Bench) -> None:
    header("fit on the rest, MiB", "Model", "Original", "`topo --mem-efficient`", "`fit`", "Target")
    for name in sorted(set(NAMES) - TARGETS.keys()):
        source, folder = bench.model(name), bench.scratch()
        flags = source, "--feeds", bench.feeds(name), "--provider", "cpu", "-o"
        bench.graphcut("topo", "--mem-efficient", *flags, ordered := folder / "topo.onnx")
        bench.graphcut("fit", *flags, fitted := folder / "fit.onnx")
        peaks = [peak for peak, _ in bench.peaks(name, source, ordered, fitted)]
        row(f"`{name}`", *(f"{peak:,.2f}" for peak in peaks), verdict(peaks[2] <= 1.01 * peaks[1]))


def sizes(bench: Bench) -> None:
    """One fitted file on inputs that it was not planned for, and a decoder given more time."""
    header("fit at other sizes", "Model", "Input", "Peak, MiB", "Time", "Target")
    for name, shapes in OTHER_SIZES.items():
        source, result = bench.model(name), bench.scratch() / "out.onnx"
        bench.graphcut("fit", source, "--feeds", bench.feeds(name), "-o", result)
        for shape in shapes:
            feeds = {key: np.resize(v, shape) for key, v in np.load(bench.feeds(name)).items()}
            np.savez(path := result.with_suffix(".npz"), **feeds)
            printed = timed(sys.executable, HERE / "ort_peak.py", path, source, result).out
            old, new = map(json.loads, printed.splitlines())
            before, after = old["peak_bytes"] / MIB, new["peak_bytes"] / MIB
            time = f"{new['seconds'] / old['seconds']:.2f}x"
            met = verdict(after <= before * 1.02)
            row(f"`{name}`", "x".join(map(str, shape)), f"{before:.2f} → {after:.2f}", time, met)
    source, result = bench.model("vae"), bench.scratch() / "out.onnx"
    bench.graphcut("fit", source, "--feeds", bench.feeds("vae"), "--max-slowdown", 2, "-o", result)
    (before, was), (after, now) = bench.peaks("vae", source, result)
    peaks, met = f"{before:.2f} → {after:.2f}", verdict(before / after >= 3.5)
    row("`vae`, `--max-slowdown 2`", "as planned", peaks, f"{now / was:.2f}x", met)


def longer(bench: Bench, name: str, result: Path, axis: int, before: float, after: float) -> str:
    """Return the largest multiple of the input that the same file runs in the original's peak."""
    feeds, path = dict(np.load(bench.feeds(name))), result.with_suffix(".npz")
    for factor in (n for n in FACTORS if n <= 2 * before / after):
        grown = {
            key: np.concatenate([value] * factor, axis) if value.ndim > 1 else value
            for key, value in feeds.items()
        }
        if "input_lengths" in grown:
            grown["input_lengths"] = feeds["input_lengths"] * factor
        np.savez(path, **grown)
        peak = json.loads(timed(sys.executable, HERE / "ort_peak.py", path, result).out)
        if peak["peak_bytes"] <= before * MIB:
            return f"{factor}x" + " or more" * (factor == FACTORS[0])
    return "under 2x"
