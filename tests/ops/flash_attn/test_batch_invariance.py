"""With `batch_invariant=True`, a row's bits depend on its own sequence alone."""

import pytest
import torch

from tests.support.accuracy import assert_identical, attend, check_attention
from tests.support.cases import Case
from tests.support.process import THREAD_COUNTS, threads

# Short and long sequences for both kernels, so that a choice made for the whole batch suits none of them.
MIXED = Case(
    q_lengths=(1, 70, 3, 9, 1),
    kv_lengths=(5000, 200, 33, 3000, 300),
    group=3,
    extras=("sinks",),
    options={"mask_mode": "causal", "batch_invariant": True},
)


def selection(call, sequences):
    """The same sequences in another batch, which is padded no further than they need."""
    part = call | {name: call[name][sequences] for name in ("seqused_q", "seqused_kv")}
    part["q"] = torch.stack([call["q"][index] for index in sequences])  # PyTorch 2.6 cannot index float8 by a list
    part["q"] = part["q"][:, : part["seqused_q"].max()]
    for name in ("q_scale", "k_scale", "v_scale", "k_offset", "v_offset"):
        mode = call.get(f"{name[0]}_quant_mode") if name in call else None
        if mode in (1, 3, 6, 7):
            scale = call[name]
            part[name] = scale[:, sequences] if (mode, scale.ndim) in ((1, 3), (6, 5)) else scale[sequences]
    if call.get("q_quant_mode") == 3:
        part["q_scale"] = part["q_scale"][:, : part["q"].shape[1]]
    if "block_table" in call:
        return part | {"block_table": call["block_table"][sequences]}
    return part | {name: call[name][sequences, : part["seqused_kv"].max()] for name in "kv"}


@pytest.mark.parametrize("layout_kv", ["BSND", "PA_BNBD"])
def test_batch_mates_and_thread_counts_change_no_bit(backend, dtype, layout_kv):
    assert_invariant(MIXED.call(dtype=dtype, layout_kv=layout_kv))


@pytest.mark.large
def test_nor_do_they_with_quantised_inputs(backend, scheme):
    assert_invariant(MIXED.call(dtype=torch.float16, layout_kv="PA_BNBD", scheme=scheme))


def assert_invariant(call):
    out, lse = check_attention(call)
    batches = ([0], [1], [2], [3], [4], [4, 0, 2], [3, 1], [2, 2, 4, 4] * 4)
    for number, sequences in enumerate(batches):
        with threads(THREAD_COUNTS[number % len(THREAD_COUNTS)]):
            actual = attend(selection(call, sequences))
        rows = actual[0].shape[1]
        assert_identical(actual, (out[sequences, :rows], lse[sequences, :, :rows]))


def test_keys_are_split_alike_on_any_number_of_threads(backend, long_case, dtype):
    call = long_case.call(dtype=dtype) | {"batch_invariant": True}
    expected = check_attention(call)
    for count in THREAD_COUNTS:
        with threads(count):
            assert_identical(attend(call), expected)
