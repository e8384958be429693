"""What the CUDA provider copies for a result of `fit`, over stand-ins that compute no values."""

from __future__ import annotations

import sys

from harness import HERE, MIB, Bench, header, row, timed, verdict

STUB = HERE.parent / "tests" / "cuda_stub"
#: The stand-ins run no convolution, so for those models the copies are counted in the graph.
MODELS = "minilm", "distilgpt2", "unet"


def devices(bench: Bench) -> None:
    header(
        "fit --for cuda",
        "Model",
        "Peak on the CPU, MiB",
        "Copies to the host: original",
        "`--for cpu`",
        "`--for cuda`",
        "Target",
    )
    for name in MODELS:
        folder, source = bench.scratch(), bench.model(name)
        timed(sys.executable, STUB / "build.py", folder / "stub")
        results = [folder / "cpu.onnx", folder / "cuda.onnx"]
        for result in results:
            flags = "--feeds", bench.feeds(name), "--provider", "cpu", "--for", result.stem
            report = bench.graphcut("fit", source, *flags, "-o", result).json["fit"]
        count = sys.executable, STUB / "count.py", bench.feeds(name)
        stub = {"LD_LIBRARY_PATH": str(folder / "stub")}
        found = [timed(*count, model, **stub).json for model in (source, *results)]
        ran = all("to_host" in found[side] for side in (0, 2))
        key = "to_host" if ran else "to_host_nodes"
        copies = [each.get(key, "does not run") for each in found]
        row(
            f"`{name}`" + ", nodes" * (not ran),
            f"{report['measured_before'] / MIB:,.1f} → {report['measured_after'] / MIB:,.1f}",
            *copies,
            verdict(copies[2] <= copies[0]),
        )
