"""Defaults, other spellings, and tensors that are not what they seem."""

import numpy as np
import pytest
import torch
from torch.testing._internal.two_tensor import TwoTensor

import attnkit
from tests.support.accuracy import assert_identical, attend
from tests.support.cases import EXTRAS, FEW_ROWS, Case
from tests.support.memory import map_tensors

EVERY_TENSOR = FEW_ROWS.but(layout_q="TND", layout_kv="PA_BBND", spare=1, extras=EXTRAS)
TENSOR_NAMES = ("q", "k", "v", "cu_seqlens_q", "seqused_q", "seqused_kv", "block_table", *EXTRAS, "out")


def test_the_defaults_are_those_of_pytorch_but_for_the_layout():
    q, k, v = torch.randn(2, 5, 4, 16), torch.randn(2, 9, 2, 16), torch.randn(2, 9, 2, 24)
    heads_first = (x.transpose(1, 2) for x in (q, k, v))
    expected = torch.nn.functional.scaled_dot_product_attention(*heads_first, enable_gqa=True).transpose(1, 2)
    torch.testing.assert_close(attnkit.flash_attn(q, k, v), expected)


@pytest.mark.parametrize(("layout_q", "layout_kv"), [("BNSD", "BNSD"), ("TND", "TND"), ("BNSD", "PA_BBND")])
def test_layout_kv_follows_layout_q_or_the_block_table(layout_q, layout_kv):
    call = FEW_ROWS.call(layout_q=layout_q, layout_kv=layout_kv)
    assert_identical(attend(call, layout_kv=None), attend(call))


@pytest.mark.parametrize(
    "spelling",
    [
        {"layout_q": "bsnd", "layout_kv": "Bsnd", "layout_out": "bsnD"},
        {"mask_mode": "band"},
        {"mask_mode": np.int64(4), "win_left": np.int32(8), "softmax_scale": np.float32(2)},
        {"softmax_scale": 2},
        {"max_seqlen_q": 3, "max_seqlen_kv": 131},
        {"max_seqlen_q": 0, "max_seqlen_kv": torch.tensor(1)},
    ],
    ids=str,
)
def test_other_spellings_and_hints_change_nothing(spelling):
    call = FEW_ROWS.call() | {"mask_mode": 4, "win_left": 8, "softmax_scale": 2.0}
    assert_identical(attend(call | spelling), attend(call))


def test_meta_tensors_give_results_of_the_right_shape():
    call = EVERY_TENSOR.call(value_size=8, dtype=torch.float16)
    for meta, real in zip(attend(map_tensors(lambda x: x.to("meta"), call)), attend(call), strict=True):
        assert (meta.device.type, meta.shape, meta.stride(), meta.dtype) == (
            "meta",
            real.shape,
            real.stride(),
            real.dtype,
        )


@pytest.mark.parametrize("name", ["q", "k", "v", "sinks", "out"])
def test_a_lazily_negated_view_counts_as_negated(name):
    call = FEW_ROWS.call(extras=("sinks",))
    expected = attend(call)
    x = call.get(name, torch.zeros_like(expected[0]))
    negated = torch.complex(x, -x).conj().imag
    assert negated.is_neg()
    torch.testing.assert_close(attend(call | {name: negated}), expected)


@pytest.mark.parametrize(
    "hollow", [lambda x: torch._efficientzerotensor(x.shape), torch._to_functional_tensor], ids=["zero", "functional"]
)
def test_a_plain_tensor_without_memory_is_refused(hollow):
    call = FEW_ROWS.call()
    with attnkit.backend("cpu"), pytest.raises(ValueError, match=r"\bq\b"):
        attend(call, q=hollow(call["q"]))


def test_a_subclass_keeps_its_type():
    class Tagged(torch.Tensor):
        pass

    call = FEW_ROWS.call()
    out, _ = attend(call, k=call["k"].as_subclass(Tagged))
    assert type(out) is Tagged
    assert_identical(out.as_subclass(torch.Tensor), attend(call)[0])


def test_a_wrapper_subclass_without_storage_is_unwrapped():
    call = FEW_ROWS.call()
    out, _ = attend(call, q=TwoTensor(call["q"], -call["q"]))
    assert_identical((out.a, out.b), (attend(call)[0], attend(call, q=-call["q"])[0]))


def test_a_tensor_that_escaped_from_vmap_is_refused():
    call, escaped = Case((2,), (5,)).call(), []
    torch.vmap(lambda q: escaped.append(q) or q)(call["q"][None])
    with pytest.raises((ValueError, RuntimeError)):
        attend(call, q=escaped[0])


@pytest.mark.parametrize("name", TENSOR_NAMES)
@pytest.mark.parametrize("loss", ["freed", "one byte short"])
def test_a_tensor_that_lost_its_storage_is_refused(name, loss):
    call = EVERY_TENSOR.call()
    call["out"], _ = attend(call)
    attend(call)  # so that the refusal cannot come from a check that is cached
    storage = call[name].untyped_storage()
    storage.resize_(0 if loss == "freed" else storage.nbytes() - 1)
    with attnkit.backend("cpu"), pytest.raises(ValueError, match=rf"\b{name}\b"):
        attend(call)
