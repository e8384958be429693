"""The cuts that graphcut chooses, and what running their parts costs."""

from __future__ import annotations

import time

import numpy as np
from harness import Bench, header, row, verdict


def split(bench: Bench) -> None:
    header("Cuts", "Job", "Result", "Target")
    for name, ops, most in (("minilm", "Erf", 13), ("piper", "Erf,RandomNormalLike,NonZero", 53)):
        result = bench.graphcut(
            "split", bench.model(name), "--unsupported", ops, "-o", bench.scratch()
        ).json
        parts = len(result["parts"])
        row(
            f"`{name} --unsupported {ops}`",
            f"{parts} parts",
            verdict(result["ok"] and parts <= most),
        )
    for name in ("nasnet", "smollm2"):
        folder = bench.scratch()
        result = bench.graphcut("split", bench.model(name), "--parts", 4, "-o", folder).json
        ratios = [
            max(sizes := [part[key] for part in result["parts"]]) / np.mean(sizes)
            for key in ("estimated_bytes", "weight_bytes")
        ]
        text = f"the largest is {ratios[0]:.2f}x the mean; by weights alone, {ratios[1]:.2f}x"
        row(f"`{name} --parts 4`", text, verdict(result["ok"] and ratios[0] <= 1.3))
    whole, parts = run_times(bench, folder)
    row(
        "`Runner` of those four parts",
        f"{parts:.3f} s; unsplit, {whole:.3f} s: {parts / whole:.2f}x",
        verdict(parts <= 1.1 * whole),
    )

    folder = bench.scratch()
    result = bench.graphcut(
        "split", bench.model("3g"), "--max-memory", "512MiB", "--no-validate", "-o", folder / "out"
    ).json
    np.savez(
        folder / "in.npz",
        x0=np.ones((2, 64, 1936), np.float32),
        padding=np.zeros((2, 1, 64), np.float32),
    )
    ran = bench.graphcut(
        "run",
        folder / "out",
        "--feeds",
        folder / "in.npz",
        "-o",
        folder / "y.npz",
        "--provider",
        "cpu",
    )
    row(
        "`run` of `3g --max-memory 512MiB`",
        f"{len(result['parts'])} parts; {ran}",
        verdict(not ran.code and ran.rss <= 1024),
    )


def run_times(bench: Bench, folder) -> tuple[float, float]:
    """Return the median seconds of the unsplit `smollm2` and of its parts, taken in turn."""
    import onnxruntime

    import graphcut

    feeds = dict(np.load(bench.feeds("smollm2")))
    session = onnxruntime.InferenceSession(bench.model("smollm2"), None, ["CPUExecutionProvider"])
    seconds = []
    with graphcut.Runner(folder, provider="cpu") as runner:
        for call in [lambda: session.run(None, feeds), lambda: runner.run(feeds)] * 17:
            time.sleep(0.2)  # the other's threads stop spinning
            start = time.perf_counter()
            call()
            seconds.append(time.perf_counter() - start)
    return float(np.median(seconds[4::2])), float(np.median(seconds[5::2]))
