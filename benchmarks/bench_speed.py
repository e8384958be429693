"""CPU time and peak RSS of the whole process, without validation."""

from __future__ import annotations

from harness import Bench, header, row, timed, verdict

#: For `topo --prune`: the share of onnx-ir's CPU time, and the MiB, that graphcut may take.
TARGETS = {"kokoro": (1 / 2, 150), "100k": (1 / 3, 400), "3g": (1, 150)}


def speed(bench: Bench) -> None:
    tools = ("onnx_ir", "graphsurgeon", "extract_model")
    header("topo --prune", "Input", "graphcut", *tools, "cp", "Target")
    for name, (share, mib) in TARGETS.items():
        source = bench.model(name)
        files = sorted(source.parent.glob(f"{source.name}*"))
        timed("cp", *files, bench.scratch())  # so that all read from the page cache
        ours = bench.graphcut(
            "topo", source, "--prune", "--no-validate", "-o", bench.scratch() / "out.onnx"
        )
        theirs = [bench.peer(tool, source, bench.scratch() / "out.onnx") for tool in tools]
        met = not ours.code and ours.cpu <= share * theirs[0].cpu and ours.rss <= mib
        row(f"`{name}`", ours, *theirs, timed("cp", *files, bench.scratch()), verdict(met))

    header("Growth", "Command", "10,000 nodes", "100,000 nodes", "Ratio", "Target")
    for command, flag, target in (
        ("split", "--tags", "out"),
        ("topo", "--mem-efficient", "out.onnx"),
    ):
        small, large = (
            bench.graphcut(
                command, bench.model(name), flag, "--no-validate", "-o", bench.scratch() / target
            )
            for name in ("10k", "100k")
        )
        met = not large.code and large.cpu <= 13 * small.cpu and large.rss <= 1024
        row(f"`{command} {flag}`", small, large, f"{large.cpu / small.cpu:.1f}x", verdict(met))
    big = bench.graphcut(
        "split", bench.model("3g"), "--tags", "--no-validate", "-o", bench.scratch() / "out"
    )
    print(f"\nsplit of `3g`: {big} ({verdict(not big.code and big.rss <= 150)})")
