"""Results computed by upstream's own reference code."""

import pytest

from tests.support.vectors import check_vector, vector_files

pytestmark = pytest.mark.parametrize("path", vector_files("unpad"))


def test_matches_upstream(backend, path):
    check_vector(path)
