"""`flash_attn_with_kvcache`."""

import pytest
import torch

from attnkit.compat._flash_attn import flash_attn_with_kvcache
from tests.compat.flash_attn.rotation import rotate, tables
from tests.support import formula
from tests.support.accuracy import assert_identical
from tests.support.cases import indices
from tests.support.tracing import Recorder

PLACES = {
    "in order": ({}, [[0], [1]]),
    "by index": ({"cache_batch_idx": indices(3, 1)}, [[3], [1]]),
    "in pages": ({"block_table": indices(2, 0, 3, 1).view(2, 2)}, [[2, 0], [3, 1]]),
}


def step(new=3, **changes):
    q, (k_cache, v_cache), (k, v) = torch.randn(2, new, 4, 8), torch.randn(2, 4, 12, 2, 8), torch.randn(2, 2, new, 2, 8)
    return {"q": q, "k_cache": k_cache, "v_cache": v_cache, "k": k, "v": v, "cache_seqlens": indices(9, 4)} | changes


@pytest.mark.parametrize("interleaved", [False, True])
@pytest.mark.parametrize("causal", [False, True])
@pytest.mark.parametrize("place", PLACES)
def test_it_rotates_appends_and_attends(backend, place, causal, interleaved):
    (where, pages), (cos, sin) = PLACES[place], tables(24, 3)
    held = [11, 4] if place == "in pages" else [9, 4]
    call = step(cache_seqlens=indices(*held), cache_leftpad=indices(2, 0), rotary_cos=cos, rotary_sin=sin, **where)
    k_cache, v_cache, wanted = call["k_cache"].clone(), call["v_cache"].clone(), []
    for b, start in enumerate(held):
        positions = torch.arange(start, start + 3)
        slots = torch.tensor(pages[b])[positions // 12], positions % 12
        k_cache[slots], v_cache[slots] = rotate(call["k"][b], positions, interleaved), call["v"][b]
        q = rotate(call["q"][b], positions if causal else positions[:1], interleaved)
        k, v = (x[pages[b]].flatten(0, 1)[call["cache_leftpad"][b] : start + 3] for x in (k_cache, v_cache))
        wanted.append(formula.flash_attn(q[None], k[None], v[None], mask_mode=3 * causal, precision=torch.float32))
    results = flash_attn_with_kvcache(**call, causal=causal, rotary_interleaved=interleaved, return_softmax_lse=True)
    torch.testing.assert_close(results, tuple(map(torch.cat, zip(*wanted, strict=True))))
    torch.testing.assert_close((call["k_cache"], call["v_cache"]), (k_cache, v_cache))
    assert call["cache_seqlens"].tolist() == held


@pytest.mark.parametrize(("given", "length"), [(None, 12), (5, 5)])
def test_it_attends_without_new_keys(given, length):
    call = step(k=None, v=None, cache_seqlens=given, num_splits=1)
    wanted = formula.flash_attn(call["q"], call["k_cache"][:2, :length], call["v_cache"][:2, :length])[0]
    torch.testing.assert_close(flash_attn_with_kvcache(**call), wanted.float())


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"cache_seqlens": indices(4, 10)}, r"\(cache_seqlens \+ new tokens\)\[1\] is 13"),
        ({"cache_seqlens": indices(4, -1)}, "slots"),
        ({"cache_seqlens": None}, "cache_seqlens is None"),
        ({"cache_batch_idx": indices(0, 4)}, r"cache_batch_idx\[1, 0\] is 4"),
        ({"block_table": indices(0, -1)[:, None]}, r"block_table\[1, 0\] is -1"),
        ({"block_table": indices(0, 1)[:, None], "cache_batch_idx": indices(0, 1)}, "cache_batch_idx is given"),
        ({"cache_leftpad": indices(0)}, "cache_leftpad has shape"),
        ({"v": None}, "v is None"),
        ({"v": torch.ones(3, 2, 2, 8)}, "v has shape"),
        ({"rotary_cos": torch.ones(12, 2)}, "rotary_sin is None"),
        ({"rotary_cos": torch.ones(11, 2), "rotary_sin": torch.ones(11, 2)}, "cos and sin have 11 rows"),
        ({"softcap": -1.0}, "softcap"),
        ({"q": torch.ones(2, 3, 4, 8).half()}, "k_cache has dtype"),
    ],
)
def test_a_bad_call_leaves_the_cache_alone(changes, message):
    call = step(**changes)
    before = call["k_cache"].clone(), call["v_cache"].clone()
    with pytest.raises(ValueError, match=message):
        flash_attn_with_kvcache(**call)
    assert_identical((call["k_cache"], call["v_cache"]), before)


def test_where_contents_are_not_checked_the_check_has_no_queries(backend, monkeypatch):
    call = step()
    wanted = flash_attn_with_kvcache(**{name: x.clone() for name, x in call.items()})
    monkeypatch.setattr("attnkit.compat._flash_attn.flash_attn_interface.checks_contents", lambda tensor: False)
    test_a_bad_call_leaves_the_cache_alone({"q": call["q"].half()}, "k_cache has dtype")
    with Recorder() as recorder:
        assert torch.equal(flash_attn_with_kvcache(**call), wanted)
    attention = torch.ops.attnkit.flash_attn.default
    assert [arguments[0].shape[1] for function, arguments in recorder.calls if function is attention] == [0, 3]


@pytest.mark.usefixtures("compile_only_once")
def test_one_compiled_graph_serves_every_length():
    compiled, (cos, sin) = (
        torch.compile(flash_attn_with_kvcache, fullgraph=True, dynamic=True, backend="aot_eager"),
        tables(24, 3),
    )
    for new, held in [(5, (1, 6)), (7, (5, 0))]:
        call = step(new, cache_seqlens=indices(*held), rotary_cos=cos, rotary_sin=sin, causal=True)
        call = {name: x.clone() if torch.is_tensor(x) else x for name, x in call.items()}
        eager = call | {name: call[name].clone() for name in ("k_cache", "v_cache")}
        assert_identical((compiled(**call), call["k_cache"]), (flash_attn_with_kvcache(**eager), eager["k_cache"]))
