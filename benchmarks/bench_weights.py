"""What `fit --max-memory` gains, by ort_private.py, beside a session that only turns packing off."""

from __future__ import annotations

import json
import re
import subprocess
import sys
from contextlib import ExitStack
from pathlib import Path

import numpy as np
from harness import HERE, MIB, Bench, header, row, timed

#: The limit for each model, in MiB.
LIMITS = {
    "minilm": 30,
    "dinov2": 42,
    "wav2vec2": 48,
    "gpt2_cache": 30,
    "smollm2": 85,
    "kokoro": 80,
    "smollm2_int4": 36,
    "3g": 64,
    "detr": 310,
    "resnet50": 24,
    "minilm_fp16": 50,
}
#: Times on several threads vary much from process to process, so this many are run of each model.
PROCESSES = 3
SERVERS = 4
#: Loads a model, runs it three times, and waits until its input is closed.
_SERVER = """
import sys, numpy, onnxruntime
session, feeds = onnxruntime.InferenceSession(sys.argv[2]), dict(numpy.load(sys.argv[1]))
for _ in range(3):
    session.run(None, feeds)
print(flush=True)
sys.stdin.read()
"""


def weights(bench: Bench) -> None:
    header(
        "fit --max-memory, private MiB",
        "Model",
        "Limit",
        "Original",
        "Packing off",
        "`fit`",
        "Mapped",
        "Time",
        "Time, packing off",
        f"{SERVERS} processes",
        "On disk",
        "Command, s",
    )
    for name, limit in LIMITS.items():
        source, result = bench.model(name), bench.scratch() / "out.onnx"
        feeds = feeds_for(bench, name, result.with_suffix(".npz"))
        flags = "--feeds", feeds, "--provider", "cpu", "--max-memory", f"{limit}MiB", "-o", result
        if (done := bench.graphcut("fit", source, *flags)).code:
            row(f"`{name}`", limit, *["refused"] * 9)
            continue
        old, new, unpacked = (
            private(feeds, source),
            private(feeds, result),
            private(feeds, source, "--no-packing"),
        )
        report = done.json["fit"]
        files = (report[side]["file_bytes"] / MIB for side in ("process_before", "process_after"))
        row(
            f"`{name}`",
            limit,
            *(f"{each['private_bytes'] / MIB:,.0f}" for each in (old, unpacked, new)),
            f"{new['mapped_bytes'] / MIB:,.0f}",
            *(f"{each['seconds'] / old['seconds']:.2f}x" for each in (new, unpacked)),
            " → ".join(f"{serving(feeds, model):,.0f}" for model in (source, result)),
            " → ".join(f"{size:,.0f}" for size in files),
            f"{done.wall:.0f}",
        )


def feeds_for(bench: Bench, name: str, path: Path) -> Path:
    """Return the corpus's feeds; but one token for `smollm2_int4`, and eight for `3g`."""
    if name == "3g":
        states = np.random.default_rng(0).normal(size=(1, 8, 1936)).astype(np.float32)
        np.savez(path, x0=states, padding=np.ones((1, 1, 8), np.float32))
    elif name == "smollm2_int4":
        given = np.load(bench.feeds(name))
        np.savez(
            path,
            **{key: value[:, :1] if value.ndim == 2 else value for key, value in given.items()},
        )
    else:
        return bench.feeds(name)
    return path


def private(feeds: Path, model: Path, *flags: str) -> dict[str, float]:
    """Return the figures of the fullest of several processes, with the time of the quickest."""
    printed = timed(
        sys.executable, HERE / "ort_private.py", *flags, feeds, *[model] * PROCESSES
    ).out
    runs = list(map(json.loads, printed.splitlines()))
    fullest = max(runs, key=lambda run: run["private_bytes"])
    return fullest | {"seconds": min(run["seconds"] for run in runs)}


def serving(feeds: Path, model: Path) -> float:
    """Return the MiB of several processes together, Python included. A shared page counts once."""
    with ExitStack() as stack:
        servers = []
        for _ in range(SERVERS):
            command, pipe = [sys.executable, "-c", _SERVER, feeds, model], subprocess.PIPE
            servers.append(stack.enter_context(subprocess.Popen(command, stdin=pipe, stdout=pipe)))
            servers[-1].stdout.readline()
        shares = (Path(f"/proc/{server.pid}/smaps_rollup").read_text() for server in servers)
        return sum(int(re.search(r"^Pss:\s*(\d+)", text, re.M)[1]) for text in shares) / 1024
