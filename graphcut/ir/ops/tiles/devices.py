"""The tilings that stay on a device. Slices of a node that it lacks would each go to the host.

The lists are what onnxruntime 1.32 and its WebGPU plugin 0.4 leave to the CPU, and the tests hold
them against those providers. Providers that could not be asked get CUDA's.
"""

from __future__ import annotations

from typing import NamedTuple

from graphcut.ir.ops import costs, op_of
from graphcut.ir.ops.registry import ML
from graphcut.ir.ops.tiling import Site, Tiling
from graphcut.ir.proto import pb
from graphcut.ir.walk import attribute

_T = pb.TensorProto
_FLOATS = frozenset({_T.FLOAT, _T.FLOAT16})
#: From this opset on, many ops have a new version for bfloat16, which a provider may lack.
_BFLOAT16_OPSET = 22


class _Kernels(NamedTuple):
    #: The ops that it lacks, and those that it lacks from `_BFLOAT16_OPSET` on.
    lacks: list[str]
    lacks_newer: list[str]
    #: The other element types of slices that it keeps, and the ops that it has for those.
    types: frozenset[int]
    typed: list[str]


#: Recurrent ops depend on their attributes, and read their lengths on the host.
_EVERYWHERE = "Celu FusedGemm GlobalLpPool GroupNormalization GRU Hardmax LpPool LSTM Mean RNN"
_CUDA = _Kernels(
    f"{_EVERYWHERE} Acos Acosh Asin Asinh Atan Atanh Cosh Sign Sinh Tan".split(),
    "Dropout Elu InstanceNormalization MaxPool Selu ThresholdedRelu".split(),
    frozenset({_T.BOOL, _T.INT32, _T.INT64}),
    """Add And ArgMax ArgMin Cast Concat ConstantOfShape Div Equal Expand Gather
    GatherBlockQuantized GatherElements Greater GreaterOrEqual Identity Less LessOrEqual Mul Not Or
    Reshape RotaryEmbedding Slice Squeeze Sub TopK Transpose Unsqueeze Where""".split(),
)
_WEBGPU = _Kernels(
    f"""{_EVERYWHERE} CastLike Dropout FusedMatMul LogSoftmax LRN Mod Round Selu Shrink Sign
    Softsign SpaceToDepth Sum""".split(),
    """Acos Acosh Asin Asinh Atan Atanh ConvTranspose Cos Cosh DequantizeLinear Elu Flatten
    GlobalAveragePool GlobalMaxPool HardSigmoid HardSwish MaxPool Pad Sin Sinh Squeeze Tan
    ThresholdedRelu Transpose""".split(),
    frozenset({_T.BOOL, _T.INT32, _T.INT64}),
    ["Gather", "Where"],
)


def stays_on(provider: str, site: Site, tiling: Tiling) -> bool:
    """Say whether slices of a node gain on a provider other than the CPU, and stay on its device."""
    node, op = site.node, op_of(site.node)
    if op.scratch is costs.scores:  # its kernels hold no scores, and a mask would cost the best one
        return False
    kernels = _WEBGPU if provider == "webgpu" else _CUDA
    lacks = kernels.lacks + kernels.lacks_newer * (site.opset >= _BFLOAT16_OPSET)
    if node.op_type in lacks or node.domain in ML or _has_uneven_pads(site):
        return False
    read = {site.given[at].element for at in tiling.inputs}
    written = {site.results[at].element for at in tiling.outputs}
    if kernels is _WEBGPU and not written <= _FLOATS:  # it joins no others
        return False
    others = (read | written) - _FLOATS
    return not others or (others <= kernels.types and node.op_type in kernels.typed)


def _has_uneven_pads(site: Site) -> bool:
    """CUDA leaves such a transposed convolution to the CPU."""
    pads = attribute(site.node, "pads", ()) if site.node.op_type == "ConvTranspose" else ()
    return bool(pads[: len(pads) // 2] != pads[len(pads) // 2 :])
