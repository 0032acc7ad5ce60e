"""With `batch_invariant=True`, a row's bits depend on its own sequence alone."""

import pytest

from tests.support.accuracy import assert_identical, attend, check_attention
from tests.support.cases import Case
from tests.support.process import THREAD_COUNTS, threads

# Short and long sequences for both engines, so that a choice made for the whole batch suits none of them.
MIXED = Case(
    q_lengths=(1, 70, 3, 9, 1),
    kv_lengths=(5000, 200, 33, 3000, 300),
    group=3,
    extras=("sinks",),
    options={"mask_mode": "causal", "batch_invariant": True},
)


def selection(call, sequences):
    """The same sequences in another batch, which is padded no further than they need."""
    part = call | {name: call[name][sequences] for name in ("q", "seqused_q", "seqused_kv")}
    part["q"] = part["q"][:, : part["seqused_q"].max()]
    if "block_table" in call:
        return part | {"block_table": call["block_table"][sequences]}
    return part | {name: call[name][sequences, : part["seqused_kv"].max()] for name in "kv"}


@pytest.mark.parametrize("layout_kv", ["BSND", "PA_BNBD"])
def test_batch_mates_and_thread_counts_change_no_bit(backend, dtype, layout_kv):
    call = MIXED.call(dtype=dtype, layout_kv=layout_kv)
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
