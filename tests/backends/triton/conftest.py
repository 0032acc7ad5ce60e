import pytest

import attnkit
from attnkit.backends.triton.gpu import Gpu


@pytest.fixture
def triton_backend(request):
    """Prepared calls are cached by the choice of backend, so a name in place of the ISA keeps this test's apart."""
    with attnkit.backend("triton", isa=request.node.nodeid):
        yield


@pytest.fixture
def change_gpu(monkeypatch, triton_backend):
    real = Gpu.of
    return lambda **fields: monkeypatch.setattr(Gpu, "of", lambda device: real(device)._replace(**fields))
