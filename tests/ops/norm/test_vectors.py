"""Results computed by upstream's own reference code."""

import pytest
from safetensors import safe_open

from tests.support import norm_formula
from tests.support.vectors import check_vector, vector_files

pytestmark = pytest.mark.parametrize("path", vector_files("norm"))


def test_matches_upstream(backend, path):
    check_vector(path)


def test_the_formula_of_these_tests_matches_upstream(path):
    with safe_open(path, "pt") as file:
        formula = getattr(norm_formula, file.metadata()["op"])

    def operator(**call):
        return tuple(
            (values.round() if name == "quantised" else values).to(norm_formula.dtype_of(name, call["x"]))
            for name, values in formula(**call).items()
        )

    check_vector(path, operator)
