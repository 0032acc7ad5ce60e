"""The registered operator under PyTorch's tracers and autograd."""

import pytest
import torch

import attnkit
from tests.support.accuracy import assert_identical
from tests.support.memory import map_tensors
from tests.support.tracing import operator_arguments
from tests.support.unpad import Batch, batch_of, razor_call

OPERATOR = torch.ops.attnkit.unpad_flash_attention.default
pytestmark = pytest.mark.usefixtures("compile_only_once")


@pytest.mark.parametrize(
    "call",
    [
        lambda: batch_of("nd", storage="layers", bnsd=True).call() | batch_of("nd").mask("norm"),
        lambda: batch_of("relay", flat=True).call(),
        lambda: batch_of("mla", dtype=torch.int8).call() | batch_of("mla").int8("qkv_online"),
        lambda: razor_call(130, (1, 1), (3, 2), (128, 128)),
    ],
    ids=["layers", "relay", "int8", "razor"],
)
def test_opcheck(call):
    call = map_tensors(lambda x: x.nan_to_num() if x.is_floating_point() else x, call())
    torch.library.opcheck(OPERATOR, operator_arguments(OPERATOR, lambda: attnkit.unpad_flash_attention(**call)))


@pytest.mark.parametrize("kind", ["encoder", "nd", "prefix_cache"])
def test_one_compiled_graph_serves_every_length(kind):
    def step(call):
        return attnkit.unpad_flash_attention(**call, mask_type="swa_norm", window_size=11)

    compiled = torch.compile(step, fullgraph=True, dynamic=True, backend="aot_eager")
    for queries, keys in [((37, 5, 21), (100, 9, 23)), ((7, 6, 30), (130, 60, 31))]:
        call = Batch(kind, queries, keys, size=40, storage="layers" if kind == "nd" else None).call()
        assert_identical(compiled(call), step(call))


def test_one_compiled_graph_serves_every_length_of_text():
    compiled = torch.compile(attnkit.unpad_flash_attention, fullgraph=True, dynamic=True, backend="aot_eager")
    for text in [(5, 7), (30, 11)]:
        call = razor_call(130, (2, 3), text, (128, 256))
        assert_identical(compiled(**call), attnkit.unpad_flash_attention(**call))


def test_lists_and_numbered_enums_compile():
    call = batch_of("relay").call() | {"type": 14, "mask_type": 4, "window_size": 9}
    compiled = torch.compile(attnkit.unpad_flash_attention, fullgraph=True, dynamic=True, backend="aot_eager")
    assert_identical(compiled(**call), attnkit.unpad_flash_attention(**call))
