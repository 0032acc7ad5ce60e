import pytest

from tests.support.samples import SAMPLES


@pytest.fixture(params=SAMPLES.values(), ids=SAMPLES)
def sample(request):
    return request.param
