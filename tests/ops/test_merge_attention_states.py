import math
import re

import pytest
import torch

import attnkit
from attnkit import merge_attention_states
from tests.support.accuracy import assert_accurate, assert_identical
from tests.support.memory import STRIDES, guarded
from tests.support.process import THREAD_COUNTS, threads

LSE_AXES = {"BSND": (0, 2, 1), "BNSD": (0, 1, 2), "TND": (1, 0)}


def parts(count, shape, dtype=torch.float32, layout="BSND"):
    outs = [torch.randn(shape).to(dtype) for _ in range(count)]
    return outs, [4 * torch.randn([shape[axis] for axis in LSE_AXES[layout]]) for _ in outs]


def formula(outs, lses, layout, precision):
    outs, lses = torch.stack(outs).to(precision), torch.stack(lses).to(precision)
    weights = torch.stack([weight.permute(LSE_AXES[layout]) for weight in lses.softmax(0)])
    return (weights[..., None] * outs).sum(0), lses.logsumexp(0)


@pytest.mark.parametrize(
    ("layout", "shape", "count"),
    [("BSND", (2, 7, 5, 40), 3), ("BNSD", (3, 2, 9, 7), 2), ("TND", (33, 1, 1024), 9), ("TND", (1, 3, 1), 1)],
)
def test_formula(backend, dtype, layout, shape, count):
    outs, lses = parts(count, shape, dtype, layout)
    results = merge_attention_states(outs, lses, layout="bnsd" if layout == "BNSD" else None)
    assert [result.dtype for result in results] == [dtype, torch.float32]
    exact, plain = formula(outs, lses, layout, torch.float64), formula(outs, lses, layout, torch.float32)
    for triple in zip(results, exact, plain, strict=True):
        assert_accurate(*triple)


def test_parts_of_flash_attn_add_up_to_the_whole(backend):
    q, k, v = torch.randn(2, 3, 4, 16), torch.randn(2, 30, 2, 16), torch.randn(2, 30, 2, 16)
    lengths = torch.tensor([30, 8])  # the second sequence has no keys in the later parts

    def attend(start, stop):
        used = (lengths - start).clamp(0, stop - start)
        return attnkit.flash_attn(q, k[:, start:stop], v[:, start:stop], seqused_kv=used, return_softmax_lse=True)

    merged = merge_attention_states(*zip(attend(0, 10), attend(10, 11), attend(11, 30), strict=True))
    torch.testing.assert_close(merged, attend(0, 30))


@pytest.mark.parametrize("infinity", [math.inf, -math.inf])
@pytest.mark.each_value
def test_an_empty_partial_result_counts_for_nothing(backend, dtype, infinity):
    out, lse = torch.randn(3, 2, 24).to(dtype), torch.full((2, 3), 0.3)
    spoilt, empty = torch.full_like(out, math.nan), torch.full_like(lse, infinity)
    assert_identical(merge_attention_states([out, spoilt], [lse, empty]), (out, lse))
    assert_identical(merge_attention_states([spoilt, out], [empty, lse]), (out, lse))
    assert_identical(merge_attention_states([spoilt, spoilt], [empty, -empty]), (torch.zeros_like(out), empty.abs()))


@pytest.mark.parametrize("part", [0, 1])
@pytest.mark.parametrize("other", [0.0, math.inf])
def test_a_nan_lse_spoils_its_row_alone(backend, part, other):
    outs, lses = parts(2, (3, 2, 24), layout="TND")
    out, lse = merge_attention_states(outs, lses)
    lses[part][1, 2], lses[1 - part][1, 2] = math.nan, other
    out[2, 1], lse[1, 2] = math.nan, math.nan
    assert_identical(merge_attention_states(outs, lses), (out, lse))


def test_lses_far_apart_do_not_overflow(backend):
    outs, lses = [torch.randn(1, 1, 8) for _ in range(3)], [torch.tensor([[x]]) for x in (-3e38, 3e38, 1e4)]
    assert_identical(merge_attention_states(outs, lses), (outs[1], lses[1]))


@pytest.mark.parametrize("side", ["start", "end"])
def test_any_strides_beside_guard_pages(backend, side):
    outs, lses = parts(len(STRIDES), (2, 5, 3, 21), torch.bfloat16)
    expected = merge_attention_states(outs, lses)
    placed = [[guarded(place(x), side) for place, x in zip(STRIDES.values(), xs, strict=True)] for xs in (outs, lses)]
    for place in STRIDES.values():
        out = guarded(place(torch.zeros_like(outs[0])), side)
        version, results = out._version, merge_attention_states(*placed, out=out)
        assert results[0] is out
        assert out._version > version
        assert_identical(results, expected)


def test_no_rows(backend):
    out, lse = merge_attention_states(*parts(2, (2, 0, 3, 8)))
    assert (out.shape, lse.shape) == ((2, 0, 3, 8), (2, 3, 0))


def test_threads_do_not_change_a_bit():
    outs, lses = parts(3, (2, 67, 5, 64))
    results = []
    for count in THREAD_COUNTS:
        with threads(count):
            results.append(merge_attention_states(outs, lses))
    assert_identical(results[1:], results[:-1])


OUT, LSE = torch.zeros(3, 2, 8), torch.zeros(2, 3)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"outs": [], "lses": []}, "outs has 0 tensors"),
        ({"lses": [LSE]}, "outs has 2 tensors and lses 1"),
        ({"outs": OUT}, "outs is of type Tensor"),
        ({"lses": [LSE, None]}, "lses[1] is of type NoneType"),
        ({"outs": [OUT, OUT[:2]]}, "outs[1] has shape (2, 2, 8)"),
        ({"outs": [OUT, OUT.half()]}, "outs[1] has dtype float16"),
        ({"outs": [OUT.double()] * 2}, "outs[0] has dtype float64"),
        ({"outs": [torch.zeros(3, 2, 1025)] * 2}, "outs[0] has head size 1025"),
        ({"lses": [LSE, LSE.T]}, "lses[1] has shape (3, 2)"),
        ({"lses": [LSE.half(), LSE]}, "lses[0] has dtype float16"),
        ({"layout": "PA_NZ"}, "layout is 'PA_NZ'"),
        ({"layout": "BSND"}, "outs[0] has shape (3, 2, 8)"),
        ({"out": OUT}, "out shares memory with outs[0]"),
        ({"out": torch.zeros(3, 2, 9)}, "out has shape (3, 2, 9)"),
        ({"out": torch.zeros(8).expand(3, 2, 8)}, "out has strides (0, 0, 1)"),
    ],
)
def test_errors(changes, message):
    with pytest.raises(ValueError, match=re.escape(message)):
        merge_attention_states(**{"outs": [OUT, OUT], "lses": [LSE, LSE]} | changes)


def test_opcheck():
    torch.library.opcheck(torch.ops.attnkit.merge_attention_states.default, (*parts(2, (2, 5, 3, 8)), None))
