"""Results computed by upstream's own reference code."""

import pytest
import torch

from tests.support import formula
from tests.support.vectors import check_vector, vector_files

pytestmark = pytest.mark.parametrize("path", vector_files("flash_attn"))


def test_matches_upstream(backend, path):
    check_vector(path)


def test_the_formula_of_these_tests_matches_upstream(path):
    def operator(q, k, v, return_softmax_lse=False, **arguments):
        out, lse = formula.flash_attn(q, k, v, precision=torch.float64, **arguments)
        out = out.to(formula.result_dtype(q, **arguments))
        return (out, lse.float()) if return_softmax_lse else out

    check_vector(path, operator)
