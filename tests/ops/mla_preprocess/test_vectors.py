"""Results computed by upstream's own reference code."""

import pytest

from tests.support.mla import through_module
from tests.support.vectors import check_vector, vector_files

pytestmark = pytest.mark.parametrize("path", vector_files("mla_preprocess"))


def test_matches_upstream(backend, path):
    check_vector(path)


def test_the_module_matches_upstream(backend, path):
    check_vector(path, through_module)
