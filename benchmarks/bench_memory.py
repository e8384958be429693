"""What `topo --mem-efficient` and `recompute` gain, by ort_peak.py."""

from __future__ import annotations

import random
import time

from harness import MIB, Bench, header, row, verdict

#: How many times lower each peak must be; the rest may never be over 1% higher.
TARGETS = {
    "minilm_calib": 25,
    "resnet50_calib": 7,
    "nasnet": 1.2,
    "piper": 1.18,
    "kokoro": 1.15,
    "randwire_2": 1.15,
}
MODELS = [
    *TARGETS,
    "train_step",
    "randwire_1",
    "minilm",
    "minilm_q8",
    "resnet50",
    "hrnet",
    "distilgpt2",
    "smollm2",
]


def memory(bench: Bench) -> None:
    header(
        "topo --mem-efficient",
        "Model",
        "Original, MiB",
        "graphcut, MiB",
        "Lower",
        "Run time",
        "Pins",
        "Planning, s",
        "Best as written, MiB",
        "Above the bound",
        "Target",
    )
    on_cuda = []
    for name in MODELS:
        source, result = bench.model(name), bench.scratch() / "out.onnx"
        command = ["topo", source, "--mem-efficient", "--feeds", bench.feeds(name), "-o", result]
        planning = bench.graphcut(*command, "--provider", "cpu", "--no-validate").wall
        report = bench.graphcut(*command, "--provider", "cpu").json["memory"]
        (before, was), (after, now) = bench.peaks(name, source, result)
        gap = report["best_found"] / report["lower_bound"] - 1
        met = before / after >= TARGETS.get(name, 1 / 1.01) and planning <= 20
        row(
            f"`{name}`",
            f"{before:,.2f}",
            f"{after:,.2f}",
            f"{before / after:.2f}x",
            f"{now / was:.2f}x",
            report["pins"],
            f"{planning:.1f}",
            f"{report['best_found'] / MIB:,.2f}",
            f"{gap:.2%}" if gap else "optimal",
            verdict(met and (now <= 1.1 * was or not report["reordered"])),
        )
        if bench.has_cuda:
            on_cuda.append((name, bench.graphcut(*command, "--provider", "cuda").json))
    if not on_cuda:
        print("\nCUDA does not work here, so nothing was measured on it.")
        return
    header(
        "The same on CUDA, by onnxruntime's profile",
        "Model",
        "Device",
        "Original, MiB",
        "graphcut, MiB",
    )
    for name, result in on_cuda:
        peaks = [result.get("memory", {}).get(f"measured_{when}") for when in ("before", "after")]
        device = result.get("validation", {}).get("device")
        row(f"`{name}`", device, *(f"{peak / MIB:,.2f}" if peak else "fails" for peak in peaks))


def peers(bench: Bench) -> None:
    tools = ("graphsurgeon", "onnx_ir", "onnxslim")
    header("The peers' peaks, MiB", "Model", *tools, "priority-based order")
    for name in TARGETS:
        source, found = bench.model(name), []
        for tool in tools:
            result = bench.scratch() / "out.onnx"
            found.append([] if bench.peer(tool, source, result).code else bench.peaks(name, result))
        found.append(bench.peaks(name, source, PRIORITY_BASED="1"))
        row(f"`{name}`", *(f"{peaks[0][0]:,.2f}" if peaks else "fails" for peaks in found))


def recompute(bench: Bench) -> None:
    from graphcut.plan.recompute.rotor import Block, Rotor

    header("recompute train_step", "Budget", "Peak, MiB", "Lower", "Run time", "Copies", "Target")
    source = bench.model("train_step")
    for budget in ("200MiB", "150MiB", "110MiB", None):
        result = bench.scratch() / "out.onnx"
        options = [
            "--feeds",
            bench.feeds("train_step"),
            "--provider",
            "cpu",
            *(["--budget", budget] if budget else []),
        ]
        report = bench.graphcut("recompute", source, "-o", result, *options).json["recomputed"]
        (before, was), (after, now) = bench.peaks("train_step", source, result)
        met = (
            after <= report["budget"] / MIB if budget else before >= 3 * after and now <= 1.5 * was
        )
        row(
            budget or "none",
            f"{after:.1f}",
            f"{before / after:.2f}x",
            f"{now / was:.2f}x",
            report["copies"],
            verdict(met),
        )
    rng = random.Random(0)
    sizes = [(rng.randint(1, 4), rng.randint(5, 20)) for _ in range(100)]
    blocks = [
        Block(rng.random(), out, state, state, state + 2, 2, state + 6) for out, state in sizes
    ]
    start = time.process_time()
    list(Rotor(blocks, 500).sequence(100))
    seconds = time.process_time() - start
    print(f"\nRotor, 100 blocks at 500 slots: {seconds:.2f} s ({verdict(seconds <= 5)})")
