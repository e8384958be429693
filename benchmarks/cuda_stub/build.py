"""Build stand-ins for NVIDIA's libraries, so that onnxruntime's real CUDA provider loads with no GPU.

    python build.py FOLDER                       # needs onnxruntime-gpu, gcc and objdump
    LD_LIBRARY_PATH=FOLDER python count.py FEEDS.npz MODEL.onnx...

That shows where nodes are placed, which kernels are chosen, and what is copied. Kernels do nothing,
so it shows no value and no time, and a size computed on the device is garbage. It has no cuDNN.
"""

from __future__ import annotations

import importlib.util
import re
import subprocess
import sys
from pathlib import Path

RUNTIME = "libcudart.so.13"
OTHERS = ["libcublas.so.13", "libcublasLt.so.13", "libcuda.so.1", "libcurand.so.10"]


def main() -> None:
    folder = Path(sys.argv[1])
    folder.mkdir(parents=True, exist_ok=True)
    package = importlib.util.find_spec("onnxruntime")
    assert package and package.origin, "onnxruntime-gpu is not installed"
    provider = Path(package.origin).parent / "capi/libonnxruntime_providers_cuda.so"
    table = subprocess.run(["objdump", "-T", provider], capture_output=True, text=True, check=True)
    imported = re.findall(r"(?m)\*UND\*.* ((?:__)?cu\w+)$", table.stdout)
    source = Path(__file__).with_name("stub.c").read_text()
    source += "".join(
        f"int {name}() {{ return 0; }}\n" for name in imported if f"{name}(" not in source
    )
    (folder / "all.c").write_text(source)
    for library in [RUNTIME, *OTHERS]:
        (folder / "version.map").write_text(f"{library} {{ global: *; }};")
        flags = [f"-Wl,-soname,{library}", "-Wl,--version-script=version.map"]
        subprocess.run(
            ["gcc", "-w", "-shared", "-fPIC", "all.c", "-o", library, *flags],
            cwd=folder,
            check=True,
        )


if __name__ == "__main__":
    main()
