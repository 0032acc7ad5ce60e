"""Results computed by upstream's own reference code."""

import pytest
import torch

from tests.support import unpad_formula
from tests.support.vectors import check_vector, vector_files

pytestmark = pytest.mark.parametrize("path", vector_files("unpad"))


def test_matches_upstream(backend, path):
    check_vector(path)


def test_the_formula_of_these_tests_matches_upstream(path):
    def operator(**call):
        dtype = getattr(torch, call["out_data_type"]) if "out_data_type" in call else call["q"].dtype
        return unpad_formula.unpad_flash_attention(**call).to(dtype)

    check_vector(path, operator)
