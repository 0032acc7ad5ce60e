import pytest
import torch

import attnkit
from attnkit.backends.cpu import isa


@pytest.mark.parametrize("name", [*(name.removesuffix("-twin") for name in isa.twin_names()), "avx3"])
def test_an_isa_that_this_cpu_lacks_is_refused(name):
    x = torch.zeros(1, 1, 1, 16)
    with attnkit.backend("cpu", isa=name), pytest.raises(ValueError, match=f"'{name}', but this CPU runs .*generic"):
        attnkit.flash_attn(x, x, x)


def test_every_isa_runs_natively_or_as_a_twin():
    runnable = [isa.select(name) for name in isa.native_names() + isa.twin_names()]
    assert sorted(choice.name.removesuffix("-twin") for choice in runnable) == sorted(isa.ISAS)
    assert isa.select(None) == runnable[0]
