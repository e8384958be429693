"""Tiling rules of fused attention, and of the ops around it."""

from __future__ import annotations

from collections.abc import Iterable

from graphcut.ir.ops.registry import CONTRIB
from graphcut.ir.ops.tiles.rule import Tilings, aligned, rule
from graphcut.ir.ops.tiling import Site, Tiling
from graphcut.ir.walk import attribute


def _batched(site: Site, positions: Iterable[int]) -> dict[int, int]:
    return {at: 0 for at in positions if site.has(at)}


@rule("Attention")
def _attention(site: Site) -> Tilings:
    """The inputs are Q, K, V, the mask, the past keys and values, and the keys' lengths."""
    yield Tiling(_batched(site, (0, 1, 2, 4, 5, 6)) | aligned(site, [3], -4), site.all_outputs(0))
    if site.rank == 4 and site.dims(0)[1] == site.dims(1)[1]:
        heads = {at: 1 for at in (0, 1, 2, 4, 5) if site.has(at)}
        yield Tiling(heads | aligned(site, [3], -3), site.all_outputs(1))
    # A local window counts from the first query, and so does a causal mask.
    windowed = any(item.name.endswith("window_size") for item in site.node.attribute)
    causal = bool(attribute(site.node, "is_causal"))
    if not (windowed or any(site.node.output[1:]) or (causal and any(site.node.input[4:]))):
        queries = site.rank - 2
        if not (causal and site.has(3)) or site.dims(3)[-1] == site.dims(1)[queries]:
            yield Tiling({0: queries} | aligned(site, [3], -2), {0: queries}, causal=causal)


def _mask_rows(site: Site, position: int, batch: bool) -> dict[int, int]:
    """Return how a contrib op's padding mask is sliced: by batch, or by query."""
    dims = site.dims(position) if site.has(position) else ()
    if len(dims) > 3 or (len(dims) == 1 and dims[0] != site.dims(0)[0]):
        raise ValueError("the mask packs several lists into one")
    return {position: 0} if batch and dims else {position: 1} if len(dims) == 3 else {}


@rule("MultiHeadAttention", CONTRIB)
def _multi_head_attention(site: Site) -> Tilings:
    if any(site.node.input[8:]):  # a shared buffer for the cache
        return
    inputs = _batched(site, (0, 1, 2, 6, 7)) | _mask_rows(site, 4, True) | aligned(site, [5], -4)
    yield Tiling(inputs, site.all_outputs(0))
    caches = any(site.node.input[6:]) or any(site.node.output[1:])
    if site.has(1) and not caches and not attribute(site.node, "unidirectional"):
        yield Tiling({0: 1} | _mask_rows(site, 4, False) | aligned(site, [5], -2), {0: 1})


@rule("Attention", CONTRIB)
def _packed_attention(site: Site) -> Tilings:
    """It projects its own keys, so only the batch can be sliced."""
    if not (site.has(4) or any(site.node.output[1:])):
        yield Tiling({0: 0} | _mask_rows(site, 3, True) | aligned(site, [5], -4), {0: 0})


@rule("GroupQueryAttention", CONTRIB)
def _group_query_attention(site: Site) -> Tilings:
    """On a first prompt the kernel reads one position id for all rows, so those cannot be sliced."""
    if not (site.has(9) or any(site.node.input[11:])):
        inputs = _batched(site, range(6)) | aligned(site, [10], -4)
        yield Tiling(inputs, site.all_outputs(0))


@rule("RotaryEmbedding")
def _rotary(site: Site) -> Tilings:
    tables = (3,) if site.has(3) else (1, 2)
    for axis, in_tables in ((0, 0), (site.rank - 2, 1)):
        yield Tiling({0: axis} | dict.fromkeys(tables, in_tables), {0: axis}, may_fail=True)


@rule("RotaryEmbedding", CONTRIB)
def _contrib_rotary(site: Site) -> Tilings:
    if len(site.dims(1)) == 2 and not attribute(site.node, "is_packed_batching"):
        for axis, in_positions in ((0, 0), (site.rank - 2, 1)):
            yield Tiling({0: axis, 1: in_positions}, {0: axis}, may_fail=True)
