"""graphcut's figures, beside its peers'. Run by `make bench`, or `make bench BENCH=memory`."""

from __future__ import annotations

import argparse
import compileall
import os
from pathlib import Path

import bench_checks
import bench_conversions
import bench_convert
import bench_devices
import bench_diff
import bench_edit
import bench_fit
import bench_memory
import bench_onnx_models
import bench_overhead
import bench_precision
import bench_shapes
import bench_specialize
import bench_speed
import bench_split
import bench_weights
from harness import HERE, Bench

SUITES = {
    "weights": bench_weights.weights,
    "fit": bench_fit.fit,
    "fit-sizes": bench_fit.sizes,
    "fit-others": bench_fit.others,
    "memory": bench_memory.memory,
    "peers": bench_memory.peers,
    "recompute": bench_memory.recompute,
    "speed": bench_speed.speed,
    "overhead": bench_overhead.overhead,
    "split": bench_split.split,
    "specialize": bench_specialize.specialize,
    "merge": bench_specialize.merge,
    "checks": bench_checks.checks,
    "conversions": bench_conversions.conversions,
    "onnx-models": bench_onnx_models.onnx_models,
    "opsets": bench_convert.opsets,
    "node-tests": bench_convert.node_tests,
    "lowering": bench_convert.lowering,
    "precision": bench_precision.precision,
    "precision-others": bench_precision.others,
    "data-sets": bench_precision.data_sets,
    "edit": bench_edit.edit,
    "diff": bench_diff.diff,
    "devices": bench_devices.devices,
    "shapes": bench_shapes.shapes,
}


def main() -> None:
    os.environ["ORT_DISABLE_TELEMETRY"] = "1"
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("suites", nargs="*", help=f"default: {' '.join(SUITES)}")
    parser.add_argument("--peers", required=True, help="the Python of the peers' environment")
    parser.add_argument("--folder", type=Path, default=Path("build/bench"), help="needs 15 GB")
    arguments = parser.parse_args()
    if unknown := set(arguments.suites) - SUITES.keys():
        parser.error(f"no such suite: {min(unknown)}")
    arguments.folder.mkdir(parents=True, exist_ok=True)
    compileall.compile_dir(HERE.parent / "graphcut", quiet=1)  # as an install does
    for name in arguments.suites or SUITES:
        SUITES[name](Bench(arguments.folder, arguments.peers))


if __name__ == "__main__":
    main()
