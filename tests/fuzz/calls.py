"""Valid calls. Most are tiny, and a `large` one has enough work for threads to share."""

import math

import torch

import attnkit
from tests.backends.cpu.planner.pairs import random_request
from tests.support import cache_writes, mla, norms, strategies, unpad
from tests.support.cases import PAGED
from tests.support.norm_flags import ROWS
from tests.support.unpad_formula import LATENT, ONE_QUERY

_HALVES = (torch.float16, torch.bfloat16)
_FLOATS = (*_HALVES, torch.float32)
_WIDTHS = (1, 5, 7, 15, 16, 17, 31, 32, 33, 48, 64, 100, 130)
_MASKS = ("norm", "alibi", "look_ahead", *(f"alibi_compress{form}" for form in ("", "_128", "_sqrt", "_left_align")))


def _maybe(random, chance, arguments):
    return arguments if random.random() < chance else {}


def _normal(dtype, *shape):
    return torch.randn(shape).to(dtype)


def flash_attn(random, large):
    quantised = random.random() < 0.35
    shape = random.choice(list(strategies.SHAPES.values())) if large else strategies.tiny
    case = strategies.random_case(random, shape, random.choice(_HALVES if quantised else _FLOATS))
    case = strategies.maybe_in_two_parts(random, strategies.quantised(random, case) if quantised else case)
    if not large:
        case = case.but(page_size=random.choice([1, 2, 3, 7, 16, 17, 48]))
    if listed := random.random() < 0.2 and not (quantised and case.scheme.q_mode is not None):
        case = strategies.with_lists(random, case)
    call = _maybe_in_blocks(random, case.call()) | {"return_softmax_lse": random.random() < 0.6}
    call |= {} if quantised or listed else _dropout(random)
    if not listed and "dropout_p" not in call and call["q"].dtype == call["k"].dtype != torch.float8_e4m3fn:
        call |= _maybe(random, 0.25, {"precision": "int8"})
    if random.random() < 0.3:
        q = call["q"].transpose(1, 2) if call["layout_out"] else call["q"]
        call["out"] = _normal(case.dtype, *q.shape[:-1], case.value_size)
    if random.random() < 0.15 and not (call["batch_invariant"] or listed):
        call["metadata"] = attnkit.flash_attn_metadata(**_metadata_for(case, call))
    return call


def _maybe_in_blocks(random, call):
    """Make rectangles of the mask and the bias hide everything or nothing. A random mask has only edge tiles."""
    for name, hiding in (("attn_mask", 1), ("attn_bias", -math.inf)):
        if (pairs := call.get(name)) is not None and random.random() < 0.6:
            rows, keys = (torch.arange(size) // random.randint(10, 150) for size in pairs.shape[-2:])
            kinds = torch.randint(3, (*pairs.shape[:-2], 8, 8))[..., rows[:, None] % 8, keys % 8]
            call[name] = pairs.masked_fill(kinds == 0, hiding).masked_fill(kinds == 1, 0)
    return call


def _dropout(random):
    seed = torch.tensor(random.getrandbits(64) - 2**63).view(random.choice([(), (1,)]))
    return _maybe(random, 0.3, {"dropout_p": random.choice([0.1, 0.5, 0.9, 1.0]), "dropout_seed": seed})


def flash_attn_backward(random, large):
    """An empty `dlse` stands for none."""
    shape = random.choice(list(strategies.SHAPES.values())) if large else strategies.tiny
    case = strategies.random_case(random, shape, random.choice(_FLOATS)).but(layout_kv=None)
    case = strategies.with_lists(random, case) if random.random() < 0.2 else case
    call = _maybe_in_blocks(random, strategies.maybe_in_two_parts(random, case).call())
    call |= _dropout(random) if case.topk is None else {}
    rows = call["q"][..., 0]
    dlse = torch.randn((rows if case.layout_q == "BNSD" else rows.mT).shape if random.random() < 0.5 else 0)
    dout = _normal(case.dtype, *(rows.mT if call["layout_out"] else rows).shape, case.value_size)
    return call | {"dout": dout, "dlse": dlse}


def _metadata_for(case, call):
    shared = ("cu_seqlens", "seqused", "mask_mode", "win_", "layout_")
    return {name: value for name, value in call.items() if name.startswith(shared)} | {
        **{"num_heads_q": case.kv_heads * case.group, "num_heads_kv": case.kv_heads},
        **{"head_dim": case.head_size + case.rope_size, "head_dim_v": case.value_size},
        **{
            "batch_size": len(case.q_lengths),
            "max_seqlen_q": max(case.q_lengths),
            "max_seqlen_kv": max(case.kv_lengths),
        },
    }


def flash_attn_metadata(random, large):
    case = strategies.random_case(random, strategies.tiny, torch.float32).but(extras=(), page_size=16)
    return _metadata_for(case, case.call())


def plan(random, large):
    request = random_request(random) | {"workers": random.choice([1, 2, 3, 64])}
    return request if large else request | {name: [n % 50 for n in request[name]] for name in ("q_lens", "kv_lens")}


def scaled_dot_product_attention(random, large):
    dtype, (size, value_size) = random.choice(_FLOATS), random.choices(_WIDTHS, k=2)
    queries, keys = (random.randint(1, 300 if large else 20) for _ in range(2))
    batch, kv_heads, group = random.choice([(), (1,), (3,), (2, 2)]), random.randint(1, 2), random.randint(1, 3)
    call = {"query": _normal(dtype, *batch, kv_heads * group, queries, size), "enable_gqa": group > 1}
    for name, channels in (("key", size), ("value", value_size)):
        call[name] = _normal(dtype, *(random.choice([n, n, 1]) for n in batch), kv_heads, keys, channels)
    mask = _normal(dtype, *(random.choice([n, 1]) for n in (*batch, kv_heads * group, queries, keys)))
    masks = [{}, {"is_causal": True}, {"attn_mask": mask}, {"attn_mask": mask > -1}]
    return call | random.choice(masks) | _maybe(random, 0.3, {"scale": 0.2})


def unpad_flash_attention(random, large):
    kind, quant = random.choice(list(unpad.STORAGES)), random.choice(["undefined"] * 4 + ["cache", "all"])
    size = random.choice(_WIDTHS)
    fields = {"size": size, "value_size": random.randint(1, size) if kind in LATENT else random.choice(_WIDTHS)}
    fields |= {"dtype": torch.int8 if quant == "all" else random.choice(_FLOATS), "flat": random.random() < 0.5}
    fields |= {"group": random.choice([1, 2, 3, 20 if kind in ONE_QUERY else 1]), "kv_heads": random.randint(1, 2)}
    fields |= {"cache_dtype": torch.int8 if quant == "cache" else None}
    fields |= {"bnsd": kind != "prefix_cache" and random.random() < 0.4}
    if kind == "razor_fusion":
        batch, call = unpad.Batch(kind, (), (), **fields), _razor(random, large, fields)
    else:
        batch = _unpadded(random, large, kind, fields)
        call = batch.call() | _unpad_options(random, batch)
    if quant == "all":
        out = {"out_data_type": random.choice(["float16", "bfloat16"])}
        return call | batch.int8(random.choice(["qkv_offline", "qkv_online"])) | out
    return call | (batch.dequant_fusion(random.sample(["qk", "pv"], random.randint(0, 2))) if quant == "cache" else {})


def _razor(random, large, fields):
    frames, text = random.choices([1, 2], k=2), random.choices([0, 1, 9], k=2)
    frame, reaches = random.choice([130, 300] if large else [1, 5, 17]), random.choices([0, 128, 256], k=2)
    return unpad.razor_call(frame, frames, text, reaches, **fields | {"bnsd": False})


def _unpadded(random, large, kind, fields):
    storage, count, most = random.choice(unpad.STORAGES[kind]), random.randint(1, 3), 700 if large else 40
    queries = [1 if kind in ONE_QUERY else random.choice([1, 2, random.randint(1, most // 2)]) for _ in range(count)]
    if kind not in ONE_QUERY and count > 1 and random.random() < 0.2:
        queries[random.randrange(count)] = 0
    prefixes = [random.randint(0, most) for _ in range(2 if kind == "relay" else 0)]
    chosen = [random.randint(-1, 1) for _ in queries] if prefixes else []
    least = [prefixes[u] if u >= 0 else 0 for u in chosen] or (queries if kind == "prefix_cache" else [0] * count)
    per_sequence = fields["kv_heads"] if storage != "ragged" and random.random() < 0.2 else 1
    keys = [first + random.randint(0, most) for first in least for _ in range(per_sequence)]
    return unpad.Batch(kind, queries, keys, storage=storage, prefixes=prefixes, chosen=chosen, **fields)


def _unpad_options(random, batch):
    closed = [{}, {"mask_type": "causal_mask"}, {"mask_type": "swa_norm", "window_size": random.randint(1, 50)}]
    if batch.type == "alibi" or random.random() < 0.5:
        form = "alibi" if batch.type == "alibi" else random.choice(_MASKS)
        options = batch.mask(form, random.choice(_FLOATS)) | {"is_triu_mask": random.random() < 0.3}
    else:
        options = random.choice(closed)
    status = {"batch_run_status": [random.randint(0, 1) for _ in batch.queries]}
    for extra in (
        batch.logn(),
        {"is_clamp": True, "clamp_min": -1.0, "clamp_max": 2.0},
        {"cache_type": "cycle"},
        status,
    ):
        options |= _maybe(random, 0.2, extra)
    return options


def merge_attention_states(random, large):
    layout, dtype, count = random.choice(["BSND", "BNSD", "TND"]), random.choice(_FLOATS), random.randint(1, 4)
    sizes = {"B": random.randint(1, 3), "N": random.randint(1, 5), "D": random.choice(_WIDTHS)}
    sizes["S"] = sizes["T"] = random.randint(200, 400) if large else random.randint(0, 12)
    shape, lse_shape = ([sizes[axis] for axis in axes] for axes in (layout, "NT" if layout == "TND" else "BNS"))
    lses = [4 * torch.randn(lse_shape) for _ in range(count)]
    call = {"outs": [_normal(dtype, *shape) for _ in lses], "layout": layout}
    call["lses"] = [lse.where(lse.abs() < 5, lse * torch.inf) for lse in lses]
    return call | _maybe(random, 0.4, {"out": _normal(dtype, *shape)})


def write_kv_cache(random, large):
    stored = random.choice([*_FLOATS, *[cache_writes.INT8, cache_writes.INT4, cache_writes.FP8] * 2, cache_writes.FP4])
    mode = 0 if stored in _FLOATS else 6 if stored == cache_writes.FP4 else random.randint(0, 5)
    mode = random.choice([mode, mode, 7]) if stored == cache_writes.FP8 else mode
    layout = random.choice(PAGED[:2] if stored in cache_writes.PER_ITEM else PAGED)
    step = 32 if layout == "PA_NZ" or mode == 6 else cache_writes.PER_ITEM.get(stored, 1)
    size, pages = 256 if large else random.choice(_WIDTHS), 100 if large else random.randint(1, 4)
    every = range(-2, pages * cache_writes.PAGE_SIZE)
    pick = random.choice([random.sample, random.sample, random.choices])
    slots = torch.tensor(pick(every, k=random.randint(0, len(every))), dtype=random.choice([torch.int32, torch.int64]))
    offsets = stored in (cache_writes.INT8, cache_writes.INT4) and random.random() < 0.5
    sizes = {"heads": random.randint(1, 3), "size": size + -size % step, "pages": pages}
    call = cache_writes.make_call(stored, mode, layout=layout, offsets=offsets, slots=slots, **sizes)
    dtype = random.choice(_FLOATS)
    call |= {side: call[side].to(dtype) for side in "kv"}
    keys_alone = {name: x for name, x in call.items() if name[0] != "v"} | {"v": None, "v_cache": None}
    return random.choice([call, call, keys_alone])


def mla_preprocess(random, large):
    quant_mode, cache_mode = random.choice(mla.QUANT_MODES), random.choice(mla.CACHE_MODES)
    nz = "nz" in cache_mode
    sizes = {"tokens": random.randint(30, 110) if large else random.randint(0, 9), "heads": random.randint(1, 3)}
    sizes |= {"hidden": random.choice([16, 33, 64, 100, 128]), "rank": random.choice([0, 16, 45, 64])}
    sizes |= {"nope": random.choice([1, 7, 16, 32]), "latent": random.choice([32, 64] if nz else [17, 32, 40, 64])}
    sizes["rotary"] = random.choice([16, 32] if nz else [2, 6, 16, 34])
    call = mla.make_call(quant_mode, cache_mode, random.choice(_FLOATS), **sizes)
    for name in ("w_down", "w_uq", "w_uk"):
        if call[name].shape[-1] % 32 == call[name].shape[-2] % 16 == 0 and random.random() < 0.5:
            call[name] = mla.to_nz(call[name])
    for names in (("cos", "sin"), ("input_norm_weight", "input_norm_bias")):
        call |= _maybe(random, 0.25, dict.fromkeys(names))
    return mla.without_ignored(call) | {"return_q_latent": random.random() < 0.5}


def _rows_and_channels(random, large):
    if large:
        return random.choice([((2,), (norms.LONG,)), ((), (2, norms.LONG)), ((9, 41), (100,)), ((33,), (2049,))])
    rows = tuple(random.choices([0, 1, 1, 2, 2, 3, 3, 5, 5, 9], k=random.randint(0, 3)))
    return rows, (*random.choice([(), (), (3,), (2, 1)]), random.choice(_WIDTHS))


def plain_norm(name, random, large):
    call = norms.random_call(random, name, [_rows_and_channels(random, large)], random.choice(_FLOATS))
    call |= {f"return_{moment}": random.random() < 0.3 for moment in ("mean", "variance") if name == "layer_norm"}
    call |= {"return_rstd": random.random() < 0.3}
    inputs = [call[key] for key in ("x", "residual") if key in call]
    for target in ("out", "sum_out"):
        if random.random() < 0.25:
            quantised, fresh = target == "out" and "quant" in call, torch.zeros_like(call["x"])
            in_place = inputs and not quantised and random.random() < 0.5
            call[target] = (
                inputs.pop(random.randrange(len(inputs))) if in_place else fresh.char() if quantised else fresh
            )
    return call


def ada_layer_norm(random, large):
    dtype, width = random.choice(_FLOATS), 1000 if large else random.choice(_WIDTHS)
    groups, parts = random.randint(1, 3), random.choice([(), (1,), (3,)])
    x = _normal(dtype, groups * random.randint(1, 2), 3 * random.randint(0, 20 if large else 3), width)
    return {"x": x} | {
        name: _normal(random.choice([dtype, torch.float32]), groups, *parts, width) for name in ("scale", "shift")
    }


def gather_pre_rms_norm(random, large):
    dtype, width, count = (
        random.choice(_FLOATS),
        random.choice([3000, norms.LONG] if large else _WIDTHS),
        random.randint(1, 6),
    )
    indices = torch.randint(count, (random.randint(0, 20),), dtype=random.choice([torch.int32, torch.int64]))
    call = {"x": _normal(dtype, len(indices), width), "residual": _normal(dtype, count, width), "indices": indices}
    return call | {"weight": _normal(random.choice([dtype, torch.float32]), width)}


def rms_norm_backward(random, large):
    (rows, channels), dtype = _rows_and_channels(random, large), random.choice(_FLOATS)
    call = {name: _normal(dtype, *rows, *channels) for name in ("grad_out", "x")}
    return call | {"rstd": torch.rand(rows) + 0.5, "weight": _normal(random.choice([dtype, torch.float32]), *channels)}


def norm(random, large):
    row, shape = (
        random.choice([*ROWS.values()]),
        (40, 1000) if large else (random.choice([2, 6]), random.choice(_WIDTHS)),
    )
    modes = {mode: random.randint(0, 1) for mode in row.modes.split()} | {"is_symmetric": random.random() < 0.5}
    return {"inputs": [*row.tensors(shape, random.choice(_FLOATS)).values()]} | row.keywords() | modes


def linear(random, large):
    dtype, stored = random.choice(_FLOATS), random.choice([None, None, "int8", "int4"])
    rows = random.choice([(), (0,), (1,), (2, 1), (3,), (2, 4), (13,), (3, 17)])
    outputs, group = random.choice([300, 1024] if large else _WIDTHS), random.choice([16, 32, 64, 256])
    channels = random.choice([512, 1100] if large else _WIDTHS)
    channels = group * random.randint(1, 5) if stored == "int4" else channels
    weight = (torch.randn(outputs, channels) * channels**-0.5).to(dtype)
    call = {"x": _normal(dtype, *rows, channels), "weight": weight}
    if stored:
        call["weight"], scale = attnkit.quantise_weight(weight, stored, group_size=group)
        call["weight_scale"] = scale.to(random.choice([scale.dtype, *_FLOATS]))
    if random.random() < 0.3:
        call["weight"] = call["weight"].T.contiguous().T
    return call | _maybe(random, 0.6, {"bias": _normal(dtype, *random.choice([(outputs,)] * 4 + [(), (*rows, 1)]))})


def quantise_weight(random, large):
    stored, group = random.choice(["int8", "int4"]), random.choice([16, 32, 64])
    channels = group * random.randint(1, 3) if stored == "int4" else random.choice(_WIDTHS)
    return {
        "weight": _normal(random.choice(_FLOATS), random.randint(1, 9), channels),
        "dtype": stored,
        "group_size": group,
    }
