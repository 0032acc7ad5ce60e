"""`attnkit.norm`: every row of its table, and its errors."""

from itertools import combinations

import pytest
import torch

import attnkit
from tests.support.norm_flags import PRECISION, ROWS, ZOOM
from tests.support.norms import assert_as_expected, expectations

MODES = {ZOOM: ("zoom_scale", 0.5), PRECISION: ("cast_before_weight", 1), "gemma_mode": ("gemma", 1)}
FLAGS = (
    "in_beta",
    "in_res",
    "in_norm_bias",
    "out_mean",
    "out_variance",
    "out_res_quant",
    "out_res",
    "is_dynamic_quant",
)
every_row = pytest.mark.parametrize("row", ROWS.values(), ids=ROWS)


def norm(row, tensors, **changes):
    return attnkit.norm(list(tensors.values()), **row.keywords() | changes)


def assert_equal(actual, expected):
    expected = expected if isinstance(expected, tuple) else (expected,)
    assert isinstance(actual, tuple)
    torch.testing.assert_close(actual, expected, rtol=0, atol=0)


@every_row
def test_each_row_follows_its_formula(backend, row):
    tensors = row.tensors()
    results = norm(row, tensors, epsilon=0.25, is_symmetric=False)
    assert isinstance(results, tuple)
    assert_as_expected(
        results,
        *expectations(row.function, tensors | row.options | {"eps": 0.25} if row.norm_type != 4 else tensors),
        tensors["x"],
    )


@every_row
@pytest.mark.parametrize("mode", MODES)
def test_a_mode_is_passed_on_or_refused(row, mode):
    tensors, (option, value) = row.tensors(), MODES[mode]
    if mode in row.modes.split():
        expected = getattr(attnkit, row.function)(**tensors, **row.options, **{option: value})
        assert_equal(norm(row, tensors, **{mode: value}), expected)
    else:
        with pytest.raises(ValueError, match=f"{mode} is {value}, but must be"):
            norm(row, tensors, **{mode: value})


@pytest.mark.parametrize("row", ["LN dynamic", "RMS dynamic"])
def test_symmetric_is_the_default_and_has_offsets_of_0(row):
    row, tensors = ROWS[row], ROWS[row].tensors()
    quantised, scale = getattr(attnkit, row.function)(**tensors, quant="dynamic_symmetric")
    assert_equal(norm(row, tensors), (quantised, scale, torch.zeros(40)))


@pytest.mark.parametrize("absent", [None, torch.empty(0)], ids=["None", "empty"])
@pytest.mark.parametrize("row", ["RMS static", "RMS dynamic", "RMS post", "RMS pre"])
def test_beta_may_be_absent(row, absent):
    row, tensors = ROWS[row], ROWS[row].tensors()
    beta = "bias" if "bias" in tensors else "input_bias"
    expected = attnkit.rms_norm(**tensors | {beta: None}, **row.options)
    assert_equal(norm(row, tensors | {beta: absent}, is_symmetric=False), expected)


@every_row
def test_names_and_idle_options_change_nothing(row):
    names = ("layer_norm", "rms_norm", "rms_norm_forward", "rms_norm_backward", "gather_pre_rms_norm")
    tensors, ignored = row.tensors(), dict.fromkeys(FLAGS, True) if row.norm_type > 2 else {}
    results = norm(row, tensors, norm_type=names[row.norm_type - 1], ops_mode=1, begin_params_axis=-1, **ignored)
    assert_equal(results, norm(row, tensors))


@pytest.mark.parametrize("norm_type", [1, 2])
def test_all_other_flags_are_refused(norm_type):
    allowed = [set(row.flags.split()) for row in ROWS.values() if row.norm_type == norm_type]
    for flags in (flags for count in range(len(FLAGS) + 1) for flags in combinations(FLAGS, count)):
        if set(flags) not in allowed:
            with pytest.raises(ValueError, match="the flags besides in_gamma are"):
                attnkit.norm([], norm_type=norm_type, in_gamma=True, **dict.fromkeys(flags, True))


@pytest.mark.parametrize(
    ("option", "value"),
    [
        *[("norm_type", value) for value in (0, 6, "batch_norm", None, 1.0)],
        *[("in_gamma", False), ("in_res", "yes"), ("epsilon", 0), ("ops_mode", 2), ("precision_mode", 2)],
        *[("gemma_mode", -1), ("begin_norm_axis", 3), ("begin_params_axis", -4), ("is_symmetric", None)],
    ],
)
def test_a_bad_option_is_named(option, value):
    with pytest.raises(ValueError, match=f"{option} is {value!r}"):
        norm(ROWS["moments"], ROWS["moments"].tensors(), **{option: value})


def test_bad_inputs_are_named():
    row, tensors = ROWS["moments"], ROWS["moments"].tensors()
    with pytest.raises(ValueError, match="inputs has 4 entries"):
        norm(row, tensors | {"more": tensors["x"]})
    with pytest.raises(ValueError, match="inputs is a Tensor"):
        attnkit.norm(torch.ones(3, 8), **row.keywords())
    with pytest.raises(ValueError, match=r"inputs\[2\] is of type NoneType"):
        norm(row, tensors | {"bias": None})
    with pytest.raises(ValueError, match=r"gamma has shape \(3, 8\), but must be .* \(8,\)"):
        norm(row, tensors, begin_norm_axis=2)
