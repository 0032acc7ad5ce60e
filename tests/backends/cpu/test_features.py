import pytest
import torch

from attnkit.backends.cpu.isa.features import host_features

PYTORCHS_NAMES = {
    **{"avx2": "avx2", "fma": "fma3", "f16c": "f16c", "avx512f": "avx512_f", "avx512bf16": "avx512_bf16"},
    **{"neon": "neon", "dotprod": "dot", "i8mm": "i8mm", "bf16": "bf16"},
}


@pytest.mark.skipif(not hasattr(torch.cpu, "get_capabilities"), reason="this PyTorch does not list the CPU's features")
def test_the_features_are_those_that_pytorch_finds():
    found = {ours for ours, theirs in PYTORCHS_NAMES.items() if torch.cpu.get_capabilities().get(theirs)}
    assert host_features() & PYTORCHS_NAMES.keys() == found
