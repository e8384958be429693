"""onnxruntime's attention ops and its rotary embedding. ONNX's own take their function bodies."""

from __future__ import annotations

import math

from graphcut.ir.ops.lower.rule import MICROSOFT, rule
from graphcut.ir.ops.lower.site import Site, Size, T, Value, require

#: What onnxruntime adds to the score of a masked key, unless the node says otherwise.
_MASKED = -10000.0


def _heads(x: Value, count: int) -> Value:
    """From batch, sequence, hidden to batch, head, sequence, size."""
    return x.op("Reshape", [0, 0, count, x.size(2) // count]).transpose(0, 2, 1, 3)


def _joined(x: Value) -> Value:
    return x.transpose(0, 2, 1, 3).op("Reshape", [0, 0, x.size(1) * x.size(3)])


def _scores(site: Site, query: Value, key: Value) -> Value:
    scale = site.attribute("scale", 0) or 1 / math.sqrt(query.fixed(3))
    return (query * float(scale)).op("MatMul", key.transpose(0, 1, 3, 2))


def _kept_keys(mask: Value, batch: Size, total: Size) -> Value:
    """Return which keys a padding mask keeps, to broadcast with the scores."""
    if mask.rank > 1:
        require(mask.rank < 4, "its mask has four axes")
        return (mask > 0).unsqueeze(*((1, 2) if mask.rank == 2 else (1,)))
    places = mask.site.positions(total).cast(mask.element)
    ends = mask.slice(0, 0, batch).unsqueeze(1, 2, 3)
    # The ends may be followed by starts. Zeros stand in for those where they are not.
    starts = mask.op("Concat", mask * 0, axis=0).slice(0, batch, batch * 2).unsqueeze(1, 2, 3)
    return (places < ends) & ~(places < starts)


def _attended(
    site: Site, query: Value, key: Value, value: Value, mask: Value | None, bias: Value | None
) -> Value:
    """The part that Attention and MultiHeadAttention share, on tensors with a head axis."""
    scores, total = _scores(site, query, key), key.size(2)
    masked = site.attribute("mask_filter_value", _MASKED)
    scores = scores + bias if bias else scores
    if mask:
        scores += site.where(_kept_keys(mask, query.size(0), total), scores.like(0), masked)
    if site.attribute("unidirectional", 0):
        own = site.positions(query.size(2)).unsqueeze(1) + (total - query.size(2))
        scores = site.where(site.positions(total) > own, -math.inf, scores)
    return _joined(scores.op("Softmax").op("MatMul", value))


@rule("Attention", MICROSOFT)
def _attention(site: Site) -> list[Value | None]:
    packed = site[0].op("MatMul", site[1])
    packed = packed + bias if (bias := site.optional(2)) else packed
    return _self_attention(site, packed, *map(site.optional, (3, 4, 5)))


@rule("QAttention", MICROSOFT)
def _quantised_attention(site: Site) -> list[Value | None]:
    whole = site[0].op("MatMulInteger", site[1], site.optional(6), site.optional(7))
    packed = whole.cast(site[2].element) * (site[3] * site[4]) + site[2]
    return _self_attention(site, packed, site.optional(5), site.optional(8), None)


def _self_attention(
    site: Site, packed: Value, mask: Value | None, past: Value | None, bias: Value | None
) -> list[Value | None]:
    site.ignore("rotary_embedding_dim")
    for name in ("do_rotary", "past_present_share_buffer"):
        require(not site.attribute(name, 0), f"it has {name}=1")
    widths = site.attribute("qkv_hidden_sizes") or [site[1].fixed(1) // 3] * 3
    parts = site.ops("Split", 3, packed, widths, axis=2)
    query, key, value = (_heads(part, site.attribute("num_heads")) for part in parts)
    if past:
        key = past.op("Gather", site.constant(0)).op("Concat", key, axis=2)
        value = past.op("Gather", site.constant(1)).op("Concat", value, axis=2)
    result = _attended(site, query, key, value, mask, bias)
    present = key.unsqueeze(0).op("Concat", value.unsqueeze(0), axis=0) if site.wants(1) else None
    return [result, present]


@rule("MultiHeadAttention", MICROSOFT)
def _multi_head(site: Site) -> list[Value]:
    require(site[0].rank == 3 and site.optional(2), "its inputs are packed")
    parts, bias, start = [], site.optional(3), 0
    for part in (site[0], site[1], site[2]):
        if part.rank == 3:  # a key and a value that have heads already take no bias
            if bias:
                part += bias.slice(0, start, start := start + part.fixed(2))
            part = _heads(part, site.attribute("num_heads"))
        parts.append(part)
    query, key, value = parts
    if past := site.optional(6):
        key, value = past.op("Concat", key, axis=2), site[7].op("Concat", value, axis=2)
    return [_attended(site, query, key, value, site.optional(4), site.optional(5)), key, value]


def _rotated(x: Value, cos: Value, sin: Value, positions: Value, interleaved: int) -> Value:
    """`x` has a head axis, and `positions` are by batch and sequence."""
    width = 2 * cos.fixed(1)
    cos, sin = (cache.op("Gather", positions).unsqueeze(1) for cache in (cos, sin))
    if interleaved:
        real, imaginary = x.slice(3, 0, width, 2), x.slice(3, 1, width, 2)
    else:
        real, imaginary = x.slice(3, 0, width // 2), x.slice(3, width // 2, width)
    parts = [real * cos - imaginary * sin, real * sin + imaginary * cos]
    if interleaved:
        pairs = parts[0].unsqueeze(4).op("Concat", parts[1].unsqueeze(4), axis=4)
        parts = [pairs.op("Reshape", [0, 0, 0, width])]
    rest = [] if x.dims[3] == width else [x.slice(3, width)]
    return x.site.op("Concat", *parts, *rest, axis=3)


@rule("RotaryEmbedding", MICROSOFT)
def _rotary(site: Site) -> Value:
    require(not site.attribute("is_packed_batching", 0), "it has is_packed_batching=1")
    require(site.attribute("scale", 1) == 1, "it has a scale")
    x, positions, cos, sin = site.operands
    width, heads = site.attribute("rotary_embedding_dim", 0), site.attribute("num_heads", 0)
    if width:
        cos, sin = cos.slice(1, 0, width // 2), sin.slice(1, 0, width // 2)
    split = x if x.rank == 4 else _heads(x, heads or x.fixed(2) // (2 * cos.fixed(1)))
    if positions.rank < 2:  # the position of the first token
        positions = (site.positions(split.size(2)) + positions).unsqueeze(0)
    result = _rotated(split, cos, sin, positions, site.attribute("interleaved", 0))
    return result if x.rank == 4 else _joined(result)


@rule("GroupQueryAttention", MICROSOFT)
def _group_query(site: Site) -> list[Value]:
    """A row's new keys follow its own valid ones in the cache, which keeps the longer length."""
    site.ignore("k_norm_epsilon", "q_norm_epsilon", "qk_norm_epsilon", "kv_cache_bit_width")
    for name, usual in (("causal", 1), ("qk_output", 0), ("sliding_window_cache", 0)):
        require(site.attribute(name, usual) == usual, f"it has {name}")
    for name in ("k_quant_type", "v_quant_type"):
        require(site.attribute(name, "NONE") == "NONE", "its cache is quantised")
    require(site.attribute("smooth_softmax", 0) != 1, "it has smooth_softmax=1")
    heads, groups = site.attribute("num_heads"), site.attribute("kv_num_heads")
    if site.optional(1):
        query, key, value = _heads(site[0], heads), _heads(site[1], groups), _heads(site[2], groups)
    else:
        packed = _heads(site[0], heads + 2 * groups)
        query, key, value = site.ops("Split", 3, packed, [heads, groups, groups], axis=1)
    new, total = query.size(2), site[6].cast(T.INT64).reshape(1)
    valid = site[5].cast(T.INT64).reshape(-1, 1) + 1
    before = (valid - new) * (total > new).cast(T.INT64)  # a first prompt is padded on the right
    positions = before + site.positions(new)
    cos, sin, given = site.optional(7), site.optional(8), site.optional(9)
    interleaved = site.attribute("rotary_interleaved", 0)
    if site.attribute("do_rotary", 0) and cos and sin:
        query, key = (_rotated(x, cos, sin, given or positions, interleaved) for x in (query, key))
    if past := site.optional(3):
        length = total.op("Max", [past.size(2)])
        key, value = _appended(past, key, before, length), _appended(site[4], value, before, length)
    keys, values = (_repeated(x, heads // groups) for x in (key, value))
    scores = _scores(site, query, keys)
    if cap := float(site.attribute("softcap", 0)):
        scores = (scores / cap).op("Tanh") * cap
    if bias := site.optional(10):
        missing = keys.size(2) - bias.size(3)
        scores += bias.op("Pad", [0] * 7 + [missing])
    places, own = site.positions(keys.size(2)), positions.unsqueeze(1, 3)
    hidden = (places > own) | ~(places < valid.unsqueeze(1, 3))
    if (window := site.attribute("local_window_size", -1)) >= 0:
        hidden |= places < own - (window - 1)
    weights = site.where(hidden, -math.inf, scores).op("Softmax")
    return [_joined(weights.op("MatMul", values)), key, value]


def _appended(past: Value, new: Value, before: Value, length: Value) -> Value:
    """Return a cache of `length`: in each row `before` old entries, the new ones, then zeros."""
    site, old, count = past.site, past.size(2), new.size(2)
    pool = past.op("Concat", new, axis=2).op("Pad", [0, 0, 0, 0, 0, 0, 1, 0])
    places = site.positions(length)
    later = (places - before).op("Min", [count]) + old
    sources = site.where(places < before, places, later).unsqueeze(1, 3)
    return pool.op("GatherElements", sources.op("Expand", [1, new.size(1), 1, new.size(3)]), axis=2)


def _repeated(x: Value, times: int) -> Value:
    """Give each query head the keys or values of its group."""
    if times == 1:
        return x
    return x.op("Gather", [group for group in range(x.fixed(1)) for _ in range(times)], axis=1)
