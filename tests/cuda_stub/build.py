"""Building the stand-ins, with gcc and objdump: `python tests/cuda_stub/build.py FOLDER`."""

import importlib.util
import mmap
import re
import subprocess
import sys
from pathlib import Path


def provider_library():
    """Return the CUDA provider's library, which only onnxruntime-gpu for Linux has."""
    package = Path(importlib.util.find_spec("onnxruntime").origin).parent
    return package / "capi/libonnxruntime_providers_cuda.so"


def build(folder):
    """Write a library for each of NVIDIA's that the provider links to. All have the same code."""
    folder.mkdir(parents=True, exist_ok=True)
    listing = subprocess.check_output(["objdump", "-pT", provider_library()], text=True)
    libraries = [*re.findall(r"NEEDED +(libcu\S+)", listing), "libcudnn.so"]
    imported = re.findall(r"(?m)\*UND\*.* ((?:__)?cu\w+)$", listing)
    with (
        provider_library().open("rb") as file,
        mmap.mmap(file.fileno(), 0, prot=mmap.PROT_READ) as data,
    ):
        # cuDNN is loaded at run time, so its functions appear only as strings.
        imported += sorted(
            {name.decode() for name in re.findall(rb"\0(cudnn[A-Z]\w+)(?=\0)", data)}
        )
    source = Path(__file__).with_name("stub.c").read_text()
    empty = (f"int {name}() {{ return 0; }}\n" for name in imported if f"{name}(" not in source)
    (folder / "all.c").write_text(source + "".join(empty))
    subprocess.run(["gcc", "-w", "-c", "-fPIC", "all.c"], cwd=folder, check=True)
    for library in libraries:
        (folder / "version.map").write_text(f"{library} {{ global: *; }};")
        flags = [f"-Wl,-soname,{library}", "-Wl,--version-script=version.map"]
        subprocess.run(["gcc", "-shared", "all.o", "-o", library, *flags], cwd=folder, check=True)


if __name__ == "__main__":
    build(Path(sys.argv[1]))
