import pytest

from tests.support.cases import FEW_ROWS, FEW_ROWS_SPLIT, MANY_ROWS, MANY_ROWS_SPLIT
from tests.support.quantisation import TYPICAL_SCHEMES


@pytest.fixture(params=[FEW_ROWS, MANY_ROWS], ids=["few rows", "many rows"])
def case(request):
    """A ragged batch for each kernel."""
    return request.param


@pytest.fixture(params=[FEW_ROWS_SPLIT, MANY_ROWS_SPLIT], ids=["few rows", "many rows"])
def long_case(request):
    """For each kernel, one sequence whose keys several threads share."""
    return request.param


@pytest.fixture(params=[1, 24], ids=["few rows", "many rows"])
def group(request):
    """Query heads per KV head that take a handful of queries to each kernel."""
    return request.param


@pytest.fixture(params=TYPICAL_SCHEMES, ids=str)
def scheme(request):
    return request.param
