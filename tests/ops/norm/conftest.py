import pytest

from tests.support.norms import PLAIN


@pytest.fixture(params=PLAIN)
def name(request):
    return request.param
