from dataclasses import dataclass

import pytest
import torch

import attnkit
from attnkit.backends.cpu import isa
from attnkit.backends.cpu.isa.dot import Dot
from attnkit.backends.cpu.isa.generic import Isa
from attnkit.backends.cpu.simd.convert import to_bfloat16
from attnkit.backends.cpu.simd.exp import exp
from attnkit.backends.cpu.simd.memory import HIGH_HALF
from attnkit.backends.cpu.simd.vector import fma
from attnkit.problem.view import Element
from attnkit.runtime.values import F32, I32
from tests.support.accuracy import check_attention


@pytest.mark.parametrize("name", [*(name.removesuffix("-twin") for name in isa.twin_names()), "avx3"])
def test_an_isa_that_this_cpu_lacks_is_refused(name):
    x = torch.zeros(1, 1, 1, 16)
    with attnkit.backend("cpu", isa=name), pytest.raises(ValueError, match=f"'{name}', but this CPU runs .*generic"):
        attnkit.flash_attn(x, x, x)


def test_every_isa_runs_natively_or_as_a_twin():
    runnable = [isa.select(name) for name in isa.native_names() + isa.twin_names()]
    assert sorted(choice.name.removesuffix("-twin") for choice in runnable) == sorted(isa.ISAS)
    assert isa.select(None) == runnable[0]


EMITTED = set()


class ToyDot(Dot):
    """Multiplies pairs of bfloat16, as an instruction of the toy might."""

    element = Element.BFLOAT16

    def multiply_add(self, a, b, acc):
        EMITTED.add("dot")
        a, b = a.bits_as(I32), b.bits_as(I32)
        acc = fma((a << 16).bits_as(F32), (b << 16).bits_as(F32), acc)
        return fma((a & HIGH_HALF).bits_as(F32), (b & HIGH_HALF).bits_as(F32), acc)

    def pack_probs(self, probs):
        halves = [to_bfloat16(p).converted("zext", I32) for p in probs]
        return [low | high << 16 for low, high in zip(halves[::2], halves[1::2], strict=True)]


@dataclass(frozen=True)
class Toy(Isa):
    """Its registers, micro-tiles, multiplication and exponential are those of no real instruction set."""

    name: str = "toy"
    register_lanes: int = 16
    registers: int = 8
    prefill_rows: int = 32

    def dot(self, element):
        return ToyDot() if element is Element.BFLOAT16 else super().dot(element)

    def softmax_exp(self, rough):
        EMITTED.add("exp")
        return exp


def test_a_new_isa_is_one_class_and_one_entry_in_the_list(monkeypatch, tmp_path):
    monkeypatch.setenv("ATTNKIT_CACHE_DIR", str(tmp_path))  # the cache does not watch this file
    monkeypatch.setitem(isa.ISAS, "toy", Toy())
    k, v = torch.randn(2, 1, 150, 2, 40).bfloat16()
    with attnkit.backend("cpu", isa="toy"):
        for queries in (1, 70):  # for the decode kernel and the prefill kernel
            check_attention({"q": torch.randn(1, queries, 4, 40).bfloat16(), "k": k, "v": v, "mask_mode": "causal"})
    assert sorted(EMITTED) == ["dot", "exp"]
