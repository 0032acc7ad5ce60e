"""From the arguments of `unpad_flash_attention` to an `AttentionProblem`."""

from typing import Any, NamedTuple

import torch

from attnkit.ops.checks import Specs, bad_shape, check_one_device, expect
from attnkit.ops.dispatch import specs_of
from attnkit.ops.layouts import block_table_view
from attnkit.ops.unpad_flash_attention.enums import ONE_QUERY, Type, setting
from attnkit.ops.unpad_flash_attention.lengths import Counts, razor_lengths
from attnkit.ops.unpad_flash_attention.masks import lower_visibility, mask_form, with_mask
from attnkit.ops.unpad_flash_attention.options import Options
from attnkit.ops.unpad_flash_attention.scales import lower_cache_scales, lower_integer_products, lower_logn
from attnkit.ops.unpad_flash_attention.storage import Keys, lower_keys, query_view, result
from attnkit.problem.attention import AttentionProblem, Extents, Prefixes, RowOrder, Schedule, Scores, Storage
from attnkit.problem.view import Addressing, Spec, View


class Lowered(NamedTuple):
    problem: AttentionProblem
    out: Spec
    layers: int | None


def lower(signature: tuple[Any, ...], options: Options, counts: Counts, has_layer_id: bool) -> Lowered:
    specs = specs_of(signature)
    check_one_device(specs.values())
    q = query_view(specs, options)
    keys = lower_keys(specs, options, q, has_layer_id)
    (k, v), heads = keys.whole, q.shape.head
    batch = _batch(specs, q, keys, options, counts)

    expect(specs, "block_table", k.addressing is Addressing.PAGED, setting("type", options.type))
    table = block_table_view(specs["block_table"], specs["k"], k, batch) if "block_table" in specs else None
    out, out_view = result(specs, options, q, v.channels)
    storage = Storage(
        *(q, k, v, out_view, None),
        queries=_query_extents(q, batch),
        keys=_key_extents(keys, table, batch, options, counts),
        block_table=table,
        k_scales=lower_cache_scales(specs, options, "qk", k),
        v_scales=lower_cache_scales(specs, options, "pv", v),
        listed=keys.listed or (),
        prefixes=_prefixes(keys, batch),
    )
    form = mask_form(specs, options, counts.long_keys)
    scores = Scores(
        scale=q.channels**-0.5 if options.tor is None else options.tor,
        factors=lower_logn(specs, options, batch, out.dtype),
        clamp=(options.clamp_min, options.clamp_max) if options.is_clamp else None,
    )
    by_head = q.addressing is Addressing.PADDED and options.type not in (Type.RELAY, Type.RAZOR_FUSION)
    problem = AttentionProblem(
        batch,
        storage,
        lower_visibility(form, options),
        with_mask(scores, form, specs, options, batch, heads),
        Schedule(RowOrder.HEAD_MAJOR if by_head else RowOrder.POSITION_MAJOR),
        lower_integer_products(specs, options, heads),
    )
    return Lowered(problem, out, keys.layers)


def _batch(specs: Specs, q: View, keys: Keys, options: Options, counts: Counts) -> int:
    packed = q.addressing is Addressing.PACKED
    if counts.queries is not None:
        batch, source = counts.queries, "q_seq_len"
    elif counts.keys is not None and options.type not in ONE_QUERY:
        batch, source = counts.keys, "kv_seq_len"
    elif packed and options.type == Type.RAZOR_FUSION:
        length = razor_lengths(options)[0]
        batch, source = q.shape.token // max(length, 1), "q"
        if batch * length != q.shape.token:
            raise bad_shape(specs["q"], f"whole sequences of tile_q * razor_len + text_q_len = {length} tokens")
    else:
        batch, source = q.shape.token if packed else q.shape.outer, "q"

    if counts.keys is None and options.type != Type.RAZOR_FUSION and batch:
        raise ValueError(f"kv_seq_len is None, but is required when {setting('type', options.type)}")
    if keys.listed is not None and len(keys.listed) != batch:
        raise ValueError(f"k_tensor_list has {len(keys.listed)} tensors, but {source} has {batch} sequences")
    for view in (q, keys.whole.k) if keys.listed is None else (q,):
        if view.addressing is Addressing.PADDED and view.shape.outer != batch:
            raise bad_shape(specs[view.name], f"that of the {batch} sequences in {source}")
    return batch


def _on_host(name: str, *shape: int) -> View:
    """An operand that `Lengths` makes for each call."""
    return View.of(Spec.dense(name, torch.int64, shape, torch.device("cpu")), "BN"[: len(shape)])


def _query_extents(q: View, batch: int) -> Extents:
    if q.addressing is Addressing.PACKED:
        return Extents(q.shape.token, starts=_on_host("q_starts", batch + 1))
    return Extents(q.shape.token, lengths=_on_host("q_seq_len", batch))


def _key_extents(keys: Keys, table: View | None, batch: int, options: Options, counts: Counts) -> Extents:
    k, heads = keys.whole.k, 1
    if counts.keys not in (None, batch):
        heads, allowed = k.shape.head, options.compress_head and k.addressing is not Addressing.PACKED
        if not allowed or counts.keys != batch * heads:
            why = f", or {batch * heads} for their KV heads" if allowed else ""
            why = " (compress_head needs storage that is not ragged)" if options.compress_head and not why else why
            raise ValueError(f"kv_seq_len has {counts.keys} entries, but must have {batch} for the sequences{why}")
    own = max([k.shape.token, *(segment.k.shape.token for segment in keys.listed or ())])
    shared = max([0, *(segment.k.shape.token for segment in keys.shared)])
    starts = _on_host("kv_starts", batch + 1) if k.addressing is Addressing.PACKED else None
    return Extents(own * (table.shape.token if table else 1) + shared, starts, _on_host("kv_seq_len", batch, heads))


def _prefixes(keys: Keys, batch: int) -> Prefixes | None:
    if not keys.shared:
        return None
    return Prefixes(keys.shared, _on_host("kv_share_len", len(keys.shared)), _on_host("kv_share_map", batch))
