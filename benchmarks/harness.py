"""What the benchmarks share: their inputs, timed processes and Markdown tables."""

from __future__ import annotations

import json
import os
import shutil
import subprocess
import sys
import tempfile
import time
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

HERE = Path(__file__).parent
MIB = 2**20


@dataclass(frozen=True)
class Usage:
    """A whole process, with its children. `rss` is that of the largest."""

    code: int
    cpu: float
    wall: float
    rss: float
    out: str

    def __str__(self) -> str:
        return "fails" if self.code else f"{self.cpu:.2f} s, {self.rss:,.0f} MiB"

    @property
    def json(self) -> dict:
        return json.loads(self.out)


def timed(*command: object, **environment: str) -> Usage:
    # A child's peak RSS starts at its parent's, so a bare interpreter stands in between.
    launcher = (
        "import os, subprocess, sys\n"
        "child = subprocess.Popen(sys.argv[2:])\n"
        "_, status, usage = os.wait4(child.pid, 0)\n"
        "with open(sys.argv[1], 'w') as report:\n"
        "    print(os.waitstatus_to_exitcode(status), usage.ru_utime + usage.ru_stime, usage.ru_maxrss, file=report)"
    )
    with tempfile.NamedTemporaryFile("r") as report:
        start = time.perf_counter()
        done = subprocess.run(
            [sys.executable, "-S", "-c", launcher, report.name, *map(str, command)],
            env=os.environ | environment | {"ORT_DISABLE_TELEMETRY": "1"},
            capture_output=True,
            text=True,
            check=True,
        )
        wall = time.perf_counter() - start
        code, cpu, kib = report.read().split()
    return Usage(int(code), float(cpu), wall, int(kib) / 1024, done.stdout)


@dataclass(frozen=True)
class Bench:
    folder: Path
    peers: str

    def model(self, name: str) -> Path:
        path = self.folder / f"{name}.onnx"
        synthetic = {
            "10k": ["--layers", 500, "--order", "shuffled"],
            "100k": ["--layers", 5000, "--order", "shuffled"],
            "3g": ["--layers", 50, "--dim", 1936, "--external"],
        }
        if not path.exists():
            build = (
                ["synth.py", path, *synthetic[name]]
                if name in synthetic
                else ["corpus.py", self.folder, name]
            )
            subprocess.run(
                [sys.executable, HERE / build[0], *map(str, build[1:])],
                check=True,
                stdout=subprocess.DEVNULL,
            )
        return path

    @cached_property
    def has_cuda(self) -> bool:
        demo = HERE.parent / "fixtures" / "demo.onnx"
        return self.graphcut("validate", demo, demo).json["provider"] == "cuda"

    def feeds(self, name: str) -> Path:
        return self.model(name).with_suffix(".npz")

    def scratch(self) -> Path:
        """Return an empty folder; the one before is gone."""
        folder = self.folder / "scratch"
        shutil.rmtree(folder, ignore_errors=True)
        folder.mkdir(parents=True)
        return folder

    def graphcut(self, *arguments: object) -> Usage:
        return timed(sys.executable, "-m", "graphcut", *arguments, "--json")

    def peer(self, tool: str, source: Path, target: Path) -> Usage:
        return timed(self.peers, HERE / "peers.py", tool, source, target)

    def peaks(self, name: str, *models: Path, **environment: str) -> list[tuple[float, float]]:
        """Return (MiB, seconds) of each model by ort_peak.py; nothing if one does not run."""
        done = timed(sys.executable, HERE / "ort_peak.py", self.feeds(name), *models, **environment)
        rows = map(json.loads, done.out.splitlines())
        return [(row["peak_bytes"] / MIB, row["seconds"]) for row in rows]


def header(title: str, *columns: str) -> None:
    print(f"\n## {title}\n")
    row(*columns)
    row(*["---"] * len(columns))


def row(*cells: object) -> None:
    print("| " + " | ".join(map(str, cells)) + " |", flush=True)


def verdict(met: bool) -> str:
    return "met" if met else "MISSED"
