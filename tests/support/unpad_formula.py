"""`unpad_flash_attention` as a formula, for valid arguments with enums given as strings."""

import inspect
import math
from types import SimpleNamespace

import torch

import attnkit

DECODERS = ("decoder", "dynamic_batch_decoder")
ONE_QUERY = (*DECODERS, "relay")
LATENT = ("mla", "mla_high_precision")


def unpad_flash_attention(precision=torch.float64, block=128, **arguments):
    """Every step is in `precision`. Offline int8 probabilities are rounded in blocks of `block` keys."""
    bound = inspect.signature(attnkit.unpad_flash_attention).bind(**arguments)
    bound.apply_defaults()
    a = SimpleNamespace(**bound.arguments)
    q = a.q.unflatten(1, (a.head_size, -1)) if a.q.ndim == 2 else a.q
    _fill_defaults(a, q)
    sequences = q.transpose(1, 2) if q.ndim == 4 else q.split(a.q_seq_len)
    results = []
    for b, queries in enumerate(sequences):
        heads = []
        for h in range(a.heads):
            k, v = _keys_and_values(a, b, h // (a.heads // a.kv_head))
            out = torch.zeros(len(queries), v.shape[-1], dtype=precision)
            if len(k) and (a.batch_run_status is None or a.batch_run_status[b]):
                q_rows = queries[: a.q_seq_len[b], h]
                scores = _scores(a, b, h, q_rows.to(precision), k.to(precision))
                out[: len(q_rows)] = _probabilities(a, h, scores, block) @ v.to(precision)
            heads.append(out)
        results.append(torch.stack(heads, dim=1))
    out = torch.stack(results).transpose(1, 2) if q.ndim == 4 else torch.cat(results)
    return out.flatten(1) if a.q.ndim == 2 else out


def _fill_defaults(a, q):
    a.heads, a.size = q.shape[1], q.shape[-1]
    if a.type == "razor_fusion":
        queries, keys = a.tile_q * a.razor_len + a.text_q_len, a.tile_kv * a.razor_len + a.text_kv_len
        batch = len(q) if q.ndim == 4 else len(q) // queries
        a.q_seq_len, a.kv_seq_len = [queries] * batch, [keys] * batch
    a.q_seq_len = a.q_seq_len or ([1] * len(q) if a.type in ONE_QUERY else a.kv_seq_len)
    a.kv_head = a.kv_head or a.k.shape[-2]
    a.mask_type = "alibi" if a.type == "alibi" else a.mask_type or ("none" if a.mask is None else "norm")
    compressed = a.mask is not None and a.mask.shape[-1] == 128 < max(a.kv_seq_len)
    if a.mask_type == "alibi" and compressed and a.mask.ndim == 3:
        a.mask_type = "alibi_compress_128"
    elif a.mask_type == "alibi" and a.alibi_coeff is not None and (a.mask is None or a.mask.ndim == 2):
        a.mask_type = "alibi_compress" + "_left_align" * a.alibi_left_align + "_sqrt" * a.is_alibi_mask_sqrt
    elif a.mask_type == "norm" and a.is_triu_mask and (a.mask is None or compressed):
        a.mask_type = "causal_mask"


def _keys_and_values(a, b, g):
    length = a.kv_seq_len[b if len(a.kv_seq_len) == len(a.q_seq_len) else b * a.kv_head + g]
    if a.cache_type == "cycle" and a.type in DECODERS and a.window_size:
        length = min(length, a.window_size)
    k = _tokens(a, "k", b, g)[:length]
    v = k[:, : a.head_dim_v or None] if a.type in LATENT else _tokens(a, "v", b, g)[:length]
    if a.quant_type != "dequant_fusion":
        return k, v
    sides = (k, a.qk_offset, a.qk_descale), (v, a.pv_offset, a.pv_descale)
    return [
        (x.double() + (0 if offset is None else offset.view(a.kv_head, -1)[g])) * scale.view(a.kv_head, -1)[g]
        for x, offset, scale in sides
    ]


def _tokens(a, side, b, g):
    """(slots, channels)"""
    bnsd, x = a.data_shape_type == "bnsd", getattr(a, side)

    def head(entry):
        return entry[g] if bnsd else entry.flatten(1).unflatten(1, (a.kv_head, -1))[:, g]

    if x is None:
        own, prefix = head(getattr(a, f"{side}_tensor_list")[b]), a.kv_share_map[b] if a.kv_share_map else -1
        if prefix < 0:
            return own
        return torch.cat([head(getattr(a, f"{side}_share_tensor_list")[prefix])[: a.kv_share_len[prefix]], own])
    if a.type == "prefix_cache":
        return head(x[a.block_table[b].clamp(0, len(x) - 1)].flatten(0, 1))
    if not bnsd and x.ndim < 4 and a.type in ("encoder", "fp32", "razor_fusion", *LATENT):
        return head(x.split(a.kv_seq_len)[b])
    layered = x.ndim == 4 + bnsd and (bnsd or a.type not in LATENT or a.layer_id is not None)
    return head((x[int(a.layer_id or 0)] if layered else x)[b])


def _scores(a, b, h, q, k):
    i, j = torch.arange(len(q))[:, None], torch.arange(len(k))
    p = len(k) - len(q) + i
    r = p if a.type == "prefix_cache" else i
    x = q @ k.T if a.q.is_floating_point() else (q.double() @ k.double().T * a.qk_descale[h]).to(q.dtype)
    x = x * (a.size**-0.5 if a.tor is None else a.tor)
    if a.scale_type != "tor":
        x = x * a.logn[b if a.type in ONE_QUERY else r].to(x.dtype)
    if a.is_clamp:
        x = x.clamp(a.clamp_min, a.clamp_max)

    hidden = (j > p) & (a.is_triu_mask or a.mask_type not in ("none", "norm", "alibi", "look_ahead"))
    bias = torch.zeros(())
    if a.mask_type in ("norm", "alibi", "look_ahead"):
        mask = a.mask[:, None] if a.mask.ndim == 3 and a.mask_type == "norm" else a.mask
        rows = sum(a.q_seq_len[:b]) + i if a.mask_type == "look_ahead" else r
        bias = mask.expand(len(a.q_seq_len), a.heads, -1, -1)[b, h, rows, j]
        flags = (torch.bool, torch.bfloat16, *[torch.float16] * (a.type in ("fp32", "mla_high_precision")))
        if a.mask_type != "alibi" and mask.dtype in flags:
            hidden, bias = hidden | (bias != 0), torch.zeros(())
    elif a.mask_type == "alibi_compress_128":
        bias = a.mask[h, (p - 128 * (j // 128)).clamp(min=0), j % 128]
    elif a.mask_type.startswith("alibi_compress"):
        distance = (p - j).abs().double()
        bias = a.alibi_coeff[h] * {"sqrt": distance.sqrt(), "align": -distance}.get(
            a.mask_type.split("_")[-1], distance
        )
    elif a.window_size:
        hidden = hidden | (j <= p - a.window_size)
    if a.type == "razor_fusion":
        own, other = (token % max(a.razor_len, 1) // 128 for token in (i, j))
        near = (own - a.pre_tokens // 128 < other) & (other < own + a.next_tokens // 128)
        hidden = ~(near | (i >= a.tile_q * a.razor_len) | (j >= a.tile_kv * a.razor_len))
    return (x + bias.to(x.dtype)).masked_fill(hidden | bias.isneginf(), -math.inf)


def _probabilities(a, h, scores, block):
    probs = scores.softmax(-1)
    if a.quant_type == "qkv_offline":
        for stop in range(block, scores.shape[1] + block, block):
            row_max = scores[:, :stop].amax(-1, keepdim=True)
            steps = ((scores[:, stop - block : stop] - row_max).exp() / a.p_scale[h]).round().clamp(max=127)
            probs[:, stop - block : stop] = steps * a.p_scale[h] * (row_max - scores.logsumexp(-1, True)).exp()
    probs = probs.masked_fill(scores.isneginf(), 0)
    return probs if a.q.is_floating_point() else probs * a.pv_descale[h]
