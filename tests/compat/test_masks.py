"""The masks that attnkit builds say what transformers' own do, and take no S x S memory."""

import functools

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves
from transformers import LlamaConfig
from transformers import masking_utils as masks

from attnkit.compat.transformers.mask import build_mask, unpack_compact
from tests.compat.tiny_models import LENGTH, assert_agree, decoder, new_decoder, padding, relative_error, tokens

CONFIG = LlamaConfig()


def densified(mask, queries, keys):
    ranges, hidden = unpack_compact(mask, queries, keys)
    first, end = ranges.expand(-1, queries, -1)[:, None].split(1, dim=-1)
    visible = (first <= torch.arange(keys)) & (torch.arange(keys) < end)
    return visible if hidden is None else visible & ~hidden[:, None]


@settings(max_examples=300)
@given(st.data())
def test_ranges_equal_the_dense_mask(data):
    queries, keys, size = (data.draw(st.integers(1, most)) for most in (20, 40, 12))
    q_offset, kv_offset = (data.draw(st.integers(0, 20)) for _ in range(2))
    flags = st.integers(0, 2**60 - 1).map(lambda bits: [bool(bits >> j & 1) for j in range(60)])
    run = st.tuples(st.integers(0, 60), st.integers(0, 60)).map(lambda r: [r[0] <= j < r[1] for j in range(60)])
    documents = torch.tensor([data.draw(flags), data.draw(flags)]).cumsum(-1)
    functions = [
        masks.causal_mask_function,
        masks.bidirectional_mask_function,
        masks.sliding_window_causal_mask_function(size),
        masks.sliding_window_bidirectional_mask_function(size),
        masks.chunked_causal_mask_function(size, torch.tensor([0, 3])),
        masks.and_masks(masks.causal_mask_function, masks.packed_sequence_mask_function(documents)),
        masks.or_masks(masks.causal_mask_function, masks.blockwise_overlay(documents)),
    ]
    arguments = {
        **{"batch_size": 2, "q_length": queries, "kv_length": keys, "kv_offset": kv_offset},
        "q_offset": data.draw(st.sampled_from([q_offset, torch.tensor(q_offset)])),
        "mask_function": data.draw(st.sampled_from(functions)),
        "attention_mask": data.draw(st.none() | st.tuples(run | flags, run).map(torch.tensor)),
        "allow_is_causal_skip": False,
    }
    mask = build_mask(config=CONFIG, **arguments)
    assert torch.equal(densified(mask, queries, keys), masks.sdpa_mask(**arguments))


def test_a_models_own_pattern_is_kept():
    models = decoder("llama")

    def run(model):
        embeddings = model.get_input_embeddings()(tokens())
        mask = masks.create_causal_mask(
            model.config, embeddings, None, None, and_mask_function=lambda b, h, i, j: (i - j) % 3 == 0
        )
        return model(inputs_embeds=embeddings, attention_mask=mask).logits

    assert_agree(models, run)


class LargestTensor(TorchDispatchMode):
    """Counts the elements that each result has storage for, so a broadcast view costs nothing."""

    elements = 0

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        result = function(*args, **(kwargs or {}))
        for tensor in tree_leaves(result):
            if isinstance(tensor, torch.Tensor):
                self.elements = max(self.elements, tensor.untyped_storage().nbytes() // tensor.element_size())
        return result


@pytest.mark.parametrize("family", ["llama", "mistral", "llama4_text"])
@pytest.mark.parametrize("kind", ["none", "left", "holes", "packed"])
def test_no_square_tensor_is_built(family, kind):
    length = 1024
    inputs = {"position_ids": torch.arange(length)[None] % 300} if kind == "packed" else {}
    inputs = inputs or {"attention_mask": padding(kind, length)[:1]}
    with torch.no_grad(), LargestTensor() as ours:
        decoder(family)[0](tokens(length, batch=1), use_cache=False, **inputs)
    with torch.no_grad(), LargestTensor() as eager:
        decoder(family)[1](tokens(length, batch=1), use_cache=False, **inputs)
    assert ours.elements <= 128 * length
    assert eager.elements >= length**2


@pytest.mark.parametrize("length", [1, 2, 3, LENGTH])
@pytest.mark.parametrize("form", ["boolean", "additive", "per head", "one row"])
def test_a_callers_own_mask(length, form):
    """With two or three keys, it has the shape of a compact mask."""
    shape = (2, 4 if form == "per head" else 1, 1 if form == "one row" else length, length)
    generator = torch.Generator().manual_seed(1)
    visible = torch.rand(shape, generator=generator) < 0.5
    visible[..., -1] = True
    additive = torch.where(visible, 0.0, torch.finfo(torch.float32).min)
    if form == "additive":
        additive += torch.randn(shape, generator=generator)
    ours, eager = decoder("llama")
    with torch.no_grad():
        got = ours(tokens(length), attention_mask=additive if form == "additive" else visible).logits
        assert relative_error(got, eager(tokens(length), attention_mask=additive).logits) < 1e-4


@pytest.mark.parametrize("used", [[0, 1], [1, 0], [0, 1, 1], [1, 0, 1]], ids=str)
def test_padding_of_two_or_three_keys(used):
    mask = torch.tensor([used, [1] * len(used)])
    assert_agree(decoder("llama"), lambda model: model(tokens(len(used)), attention_mask=mask).logits[mask.bool()])


@pytest.mark.parametrize("dtype", [torch.int32, torch.int64])
def test_an_integer_mask_is_not_taken_for_ranges(dtype):
    mask = torch.tensor([[0, 2], [1, -2]], dtype=dtype).expand(2, 1, 2, 2)  # which `eager` adds
    with pytest.warns(UserWarning, match="has dtype int"):
        assert_agree(new_decoder("llama"), lambda model: model(tokens(2), attention_mask=mask).logits)


@pytest.mark.filterwarnings("ignore:attnkit leaves")
@pytest.mark.parametrize("shape", [(2, 1, 4, 5), (2, 1, 5, 4), (2, 1, 3, 4)])
def test_a_mask_of_another_size_is_the_stock_error(shape):
    for model in decoder("llama"):
        with pytest.raises(RuntimeError, match="must match the size"):
            model(tokens(4), attention_mask=torch.ones(shape, dtype=torch.bool))


def every_third(b, h, i, j):
    return (i - j) % 3 == 0


def renamed_or(*functions):
    return lambda *indices: functions[0](*indices) | functions[1](*indices)


_BLOCKS = masks.blockwise_overlay(torch.tensor([[0, -1, -1, -1, 0, 0, -1, -1]]))
_TEXTS = masks.packed_sequence_mask_function(torch.tensor([[0, 0, 0, 0, 0, 0, 1, 1]]))


@pytest.mark.parametrize(
    "function",
    [
        every_third,
        renamed_or(masks.causal_mask_function, _BLOCKS),
        masks.and_masks(masks.causal_mask_function, every_third),
        masks.and_masks(masks.or_masks(masks.causal_mask_function, _BLOCKS), _TEXTS),
        functools.partial(every_third),
    ],
)
def test_a_function_that_is_not_known_to_make_runs_gets_the_dense_mask(function):
    arguments = {"batch_size": 1, "q_length": 8, "kv_length": 8, "allow_is_causal_skip": False}
    mask = build_mask(config=CONFIG, mask_function=function, **arguments)
    assert torch.equal(mask, masks.sdpa_mask(mask_function=function, **arguments))


def test_an_edited_compact_mask_is_refused():
    mask = build_mask(batch_size=2, q_length=LENGTH, kv_length=LENGTH, config=CONFIG, attention_mask=padding("holes"))
    with pytest.raises(NotImplementedError, match="edits its mask"):
        unpack_compact(mask[:, :, -2:], 2, LENGTH)
