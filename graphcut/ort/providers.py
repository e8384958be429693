"""Execution providers: their names, what each can do, and the environment that they run in.

The child process imports this, so it needs only the standard library.
"""

from __future__ import annotations

import re
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Literal

from graphcut.errors import InputError

AUTO, CPU = "auto", "cpu"
#: What `auto` tries before the CPU.
PREFERRED = "cuda"
SUFFIX = "ExecutionProvider"

#: `check` trades speed for results that repeat, and `measure` does that in little memory.
#: `serve` is for many quick runs, and `once` for one run in little memory.
#: `stock` changes no option.
Use = Literal["check", "measure", "serve", "once", "stock"]


@dataclass(frozen=True)
class Environment:
    """The onnxruntime that runs sessions, and the libraries that the user named for it."""

    #: The interpreter of another environment; empty for graphcut's own.
    python: str = ""
    plugins: tuple[str, ...] = ()
    custom_ops: tuple[str, ...] = ()


@dataclass(frozen=True)
class Traits:
    """What is known of a provider without asking it. The defaults claim nothing."""

    title: str = ""
    #: What to install, to follow "it needs".
    needs: str = "a build of onnxruntime that has it (--python), or its plugin (--plugin)"
    #: The hardware that it is written for. On other hardware, a software driver stands in.
    hardware: Literal["GPU", "NVIDIA GPU", ""] = ""
    #: The options that choose its device, where they say more than a number.
    device_options: tuple[str, ...] = ()
    #: onnxruntime's name for the memory in which its values can stay between sessions.
    memory: str = ""
    #: The op that reads a tensor in that memory without copying it, and so can pin it.
    pin: Literal["Size", "Slice", ""] = ""
    #: Whether it takes nodes whose shapes are known only at run time.
    dynamic_shapes: bool = False
    #: Its options for each use. The user's own replace them.
    options: Mapping[Use, Mapping[str, str]] = field(default_factory=dict)


# No TF32, and no algorithm chosen by timing.
_REPEATABLE = {"use_tf32": "0", "cudnn_conv_algo_search": "HEURISTIC"}
# By default the arena doubles, and a convolution may take all free memory as its workspace.
_FRUGAL = {
    "arena_extend_strategy": "kSameAsRequested",
    "cudnn_conv_use_max_workspace": "0",
    "cudnn_conv_algo_search": "HEURISTIC",
}
_ELSEWHERE = "in an environment of its own, named with --python"

TRAITS = {
    CPU: Traits("The CPU provider", "onnxruntime", memory="cpu", pin="Size", dynamic_shapes=True),
    "cuda": Traits(
        "CUDA",
        "an NVIDIA GPU, a driver for CUDA 13 and graphcut's cuda extra",
        "NVIDIA GPU",
        memory="cuda",
        pin="Size",
        dynamic_shapes=True,
        options={"check": _REPEATABLE, "measure": _REPEATABLE | _FRUGAL, "once": _FRUGAL},
    ),
    "tensorrt": Traits(
        "TensorRT",
        "an NVIDIA GPU, graphcut's cuda extra and TensorRT",
        "NVIDIA GPU",
        memory="cuda",
        dynamic_shapes=True,
    ),
    "nvtensorrtrtx": Traits("TensorRT RTX", hardware="NVIDIA GPU", dynamic_shapes=True),
    "webgpu": Traits(
        "WebGPU",
        "the package onnxruntime-ep-webgpu and a GPU; on Linux also libvulkan.so.1 "
        "(docs/providers.md shows how to use a software driver)",
        "GPU",
        memory="webgpu",
        pin="Slice",
        dynamic_shapes=True,
    ),
    "openvino": Traits(
        "OpenVINO",
        f"onnxruntime-openvino {_ELSEWHERE}",
        device_options=("device_type",),
        dynamic_shapes=True,
    ),
    "qnn": Traits(
        "QNN", f"onnxruntime-qnn {_ELSEWHERE}", device_options=("backend_type", "backend_path")
    ),
    "coreml": Traits("Core ML", "onnxruntime on macOS", device_options=("MLComputeUnits",)),
    "dml": Traits(
        "DirectML", f"Windows, and onnxruntime-directml {_ELSEWHERE}", "GPU", dynamic_shapes=True
    ),
    "migraphx": Traits("MIGraphX", f"an AMD GPU, and onnxruntime-migraphx {_ELSEWHERE}", "GPU"),
    "rocm": Traits("ROCm", hardware="GPU", dynamic_shapes=True),
}


def short_name(name: str) -> str:
    """Return `cuda` for `CUDAExecutionProvider`."""
    return name.strip().lower().replace(SUFFIX.lower(), "")


def parse_name(text: str, auto: bool = True) -> str:
    """Return a provider's short name, with the `:N` that numbers its device."""
    name = short_name(text)
    if not re.fullmatch(r"[a-z][a-z0-9_.-]*(:[0-9]{1,3})?", name) or (
        name.partition(":")[0] in (AUTO, CPU) and name not in (CPU, AUTO if auto else CPU)
    ):
        raise InputError(
            f"unknown provider '{text}'\nchoose {'auto, ' * auto}cpu, or a name such as cuda, "
            "cuda:1 or webgpu; `graphcut providers` lists them"
        )
    return name


@dataclass(frozen=True)
class Provider:
    """Where sessions run. `Runtime.find` returns one that works, with all its fields filled in."""

    name: str
    environment: Environment = Environment()
    options: tuple[tuple[str, str], ...] = ()
    device: str = "CPU"
    #: Whether a software driver on the CPU stands in for its hardware.
    software: bool = False
    #: onnxruntime's version; empty for graphcut's own CPU, which is not tried before use.
    release: str = ""
    #: Whether a session can write its optimised graph. One that compiles its nodes cannot.
    writes_graph: bool = True
    #: Whether its profile has memory figures.
    reports_memory: bool = True

    @property
    def kind(self) -> str:
        """Its name without the number of the device."""
        return self.name.partition(":")[0]

    @property
    def device_id(self) -> int | None:
        number = self.name.partition(":")[2] or dict(self.options).get("device_id", "")
        return int(number) if number.isdecimal() else None

    @property
    def traits(self) -> Traits:
        return TRAITS.get(self.kind, Traits())

    @property
    def is_host(self) -> bool:
        """Whether it is onnxruntime's CPU provider, which takes the nodes that others leave."""
        return self.name == CPU

    @property
    def needs_ray_gpu(self) -> bool:
        """Whether it runs on a GPU that Ray counts, and that a part must reserve."""
        return self.traits.hardware == "NVIDIA GPU"

    @property
    def survives_errors(self) -> bool:
        """After a run that fails, what OpenVINO compiled gives errors or wrong values for any input."""
        return self.writes_graph

    @property
    def origin(self) -> tuple[str | None, str | None]:
        """The interpreter and the version of onnxruntime, if they are not graphcut's own."""
        return (self.environment.python, self.release) if self.environment.python else (None, None)

    def options_for(self, use: Use) -> dict[str, str]:
        return {**self.traits.options.get(use, {}), **dict(self.options)}

    def missing(self, reason: str) -> str:
        """Return the message for a provider that does not work."""
        python = self.environment.python
        instead = "" if self.is_host else "; nothing ran on the CPU instead"
        given = ", ".join(f"{key}={value}" for key, value in self.options)
        check = f"check its options ({given}); " if given else ""
        return (
            f"{self.traits.title or self.kind} does not work {f'in {python}' if python else 'here'}"
            f": {reason}\n{check}it needs {self.traits.needs}{instead}"
        )

    def took_nothing(self, what: str) -> str:
        """Return the message for a provider that left a whole model to the CPU."""
        return (
            f"{self.name} takes no node of {what}, so it would all run on the CPU\n"
            "install a provider that has these ops and types, or a newer release; one that "
            "compiles may need fixed sizes. To use the CPU, name cpu"
        )
