import pytest
import torch
import triton

import attnkit
from attnkit.backends.triton.gpu import Gpu
from attnkit.backends.triton.tiles import GradientTiles, Tiles


@pytest.fixture
def triton_backend(request):
    """Prepared calls are cached by the choice of backend, so a name in place of the ISA keeps this test's apart."""
    with attnkit.backend("triton", isa=request.node.nodeid):
        yield


@pytest.fixture
def interpreter(triton_backend):
    if not triton.knobs.runtime.interpret:
        pytest.skip("it needs Triton's interpreter")


@pytest.fixture
def small_blocks(change_gpu):
    """Tiles of 16 rows by 16 keys for float32, and other changes to the GPU's table."""

    def use(processors=1, **changes):
        small = dict.fromkeys(("float32", "float32_indexer"), Tiles(16, 16, 4, 1))
        small["float32_gradient"] = GradientTiles(16, 16, 4, 1)
        change_gpu(tiles=Gpu.of(torch.device("cpu")).tiles._replace(**small, **changes), processors=processors)

    return use


@pytest.fixture
def change_gpu(monkeypatch, triton_backend):
    real = Gpu.of
    return lambda **fields: monkeypatch.setattr(Gpu, "of", lambda device: real(device)._replace(**fields))
