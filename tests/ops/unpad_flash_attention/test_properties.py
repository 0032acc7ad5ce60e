"""Any legal combination of options follows from the formula."""

import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from tests.support.process import THREAD_COUNTS, threads
from tests.support.unpad import STORAGES, Batch, check_unpad
from tests.support.unpad_formula import LATENT, ONE_QUERY

MASKS = ["none", "causal_mask", "swa_norm", "norm", "alibi", "look_ahead", "alibi_compress_128", "alibi_compress_sqrt"]


@st.composite
def batches(draw):
    def several(least, most, count):
        return tuple(draw(st.lists(st.integers(least, most), min_size=count, max_size=count)))

    kind = draw(st.sampled_from([kind for kind in STORAGES if kind != "razor_fusion"]))
    storage, count, kv_heads = draw(st.sampled_from(STORAGES[kind])), draw(st.integers(1, 4)), draw(st.integers(1, 3))
    queries = (1,) * count if kind in ONE_QUERY else several(0, 40, count)
    prefixes = several(0, 90, 2) if kind == "relay" else ()
    chosen = several(-1, 1, count) if prefixes else ()
    least = [prefixes[u] if u >= 0 else 0 for u in chosen] or (queries if kind == "prefix_cache" else [0] * count)
    lengths = kv_heads if storage != "ragged" and draw(st.booleans()) else 1
    keys = tuple(first + more for first in least for more in several(0, 140, lengths))
    size = draw(st.integers(1, 72))
    return Batch(
        *(kind, queries, keys, draw(st.sampled_from([1, 2, 7, 20])), kv_heads),
        size=size,
        value_size=draw(st.integers(1, size if kind in LATENT else 72)),
        dtype=draw(st.sampled_from([torch.float32, torch.float16, torch.bfloat16])),
        cache_dtype=draw(st.sampled_from([None, None, torch.int8])),
        storage=storage,
        bnsd=kind != "prefix_cache" and draw(st.booleans()),
        flat=draw(st.booleans()),
        prefixes=prefixes,
        chosen=chosen,
    )


@settings(max_examples=25)
@given(batches(), st.sampled_from(MASKS), st.sampled_from(THREAD_COUNTS), st.data())
def test_any_combination(backend, batch, form, count, data):
    torch.manual_seed(0)
    call, form = batch.call(), "alibi" if batch.type == "alibi" else form
    if form in ("none", "causal_mask", "swa_norm"):
        call |= {"mask_type": form, "window_size": data.draw(st.integers(1, 100)) * (form == "swa_norm")}
    else:
        call |= batch.mask(form, batch.dtype) | {"is_triu_mask": data.draw(st.booleans())}
    extras = [
        batch.logn(),
        {"is_clamp": True, "clamp_min": -1.0, "clamp_max": 2.0},
        {"cache_type": "cycle"},
        {"batch_run_status": [b % 2 for b in range(len(batch.queries))]},
    ]
    for extra in extras:
        call |= extra if data.draw(st.integers(0, 3)) == 3 else {}
    with threads(count):
        check_unpad(call | (batch.dequant_fusion() if batch.cache_dtype else {}))
