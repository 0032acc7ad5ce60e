"""Each operation against PyTorch's own. With one key for each query, the largest score is `score_mod`'s result."""

import math

import pytest
import torch
from torch.nn import functional

import attnkit
from attnkit.ops.flex_attention.operations import OPERATIONS
from tests.support.accuracy import assert_identical

FLOATS = torch.tensor([0.0, 1e-20, 3e-5, 0.1, 0.5, 0.75, 1, 1.5, 2, 2.5, 3, 7, 20.5, 80, 1000, 1e7, math.inf, math.nan])
FLOATS = torch.cat([FLOATS, -FLOATS])
INTEGERS = torch.tensor([0, 1, 2, 3, 7, 63, 64, 200, 2**31 - 1, 2**31, 2**40 + 5, 2**63 - 1])
INTEGERS = torch.cat([INTEGERS, -INTEGERS, torch.tensor([-(2**63)])])

UNARY = ["exp", "exp2", "expm1", "log", "log2", "log10", "log1p", "tanh", "sigmoid", "sin", "cos", "tan", "atan"]
UNARY += ["sqrt", "rsqrt", "reciprocal", "sinh", "cosh", "erf", "floor", "ceil", "round", "trunc", "abs", "neg"]
ON_FLOATS = {name: lambda x, y, name=name: getattr(torch, name)(x) for name in UNARY} | {
    **{name: getattr(torch, name) for name in ("pow", "minimum", "maximum", "logaddexp", "lt", "ne", "logical_xor")},
    "powers": lambda x, y: torch.where(y > 0, x**2, x**-1),
    "clamp": lambda x, y: x.clamp(-1, 2.5) + torch.clamp(y, min=0),
    "remainder": lambda x, y: x.clamp(-1e3, 1e3) % torch.where(y.abs() >= 0.1, y.clamp(-1e3, 1e3), 2),
    "softplus": lambda x, y: functional.softplus(x, beta=2),
    "activations": lambda x, y: functional.relu(x) + functional.leaky_relu(y, 0.25) + functional.elu(x),
    "casts": lambda x, y: x.bfloat16().float() + y.clamp(-99, 99).masked_fill(y.isnan(), 4).int(),
}
SMOOTH = {name: ON_FLOATS[name] for name in (*UNARY, "pow", "minimum", "maximum", "logaddexp", "clamp", "remainder")}


def nonzero(x):
    return torch.where((x == 0) | (x == -1), 5, x)


ON_INTEGERS = {
    "arithmetic": lambda x, y: x * y - 3 * x + (-y).abs(),
    "floor division": lambda x, y: x // nonzero(y),
    "remainder": lambda x, y: x % nonzero(y),
    "towards zero": lambda x, y: torch.div(x, nonzero(y), rounding_mode="trunc") + x.fmod(nonzero(y)),
    "bits": lambda x, y: (x & y) ^ (~x | 12),
    "shifts": lambda x, y: (x << y) + (x >> y),
    "power": lambda x, y: x ** y.clamp(0, 63) + y**3 + (2 * x) ** y.clamp(0, 999),
    "narrow dtypes": lambda x, y: (x.int() * y.int()).long() + (x.to(torch.uint8) + 200) + y.char() * 3,
    "tests": lambda x, y: (x < y) + 2 * (x >= y).long() + 4 * torch.logical_and(x, y) + torch.max(x, y).sign(),
}


def one_of(functions):
    """One program for them all, as each would take a compile. The head chooses."""

    def chosen(h, x, y):
        result = x * 0
        for index, function in enumerate(functions.values()):
            result = torch.where(h == index, function(x, y), result)
        return result

    return chosen


def results_of(score_mod, heads, rows):
    query, key = torch.zeros(1, heads, rows, 1), torch.zeros(1, heads, 1, 1)
    return attnkit.flex_attention(query, key, key, score_mod, return_lse=True)[1][0]


@pytest.fixture(params=["cpu", "reference"])
def _both(request):
    with attnkit.backend(request.param):
        yield


@pytest.mark.usefixtures("_both")
def test_floats():
    """An lse cannot show +inf, so that comes back as a number."""
    (x, y), function = torch.cartesian_prod(FLOATS, FLOATS).T, one_of(ON_FLOATS)

    def shown(value):
        return value.masked_fill(value.abs() > 1e37, 12345).masked_fill(value < -1e37, -12345)

    found = results_of(lambda s, b, h, i, j: shown(function(h, x[i], y[i])), len(ON_FLOATS), len(x))
    for name, actual in zip(ON_FLOATS, found, strict=True):
        tolerances = {"rtol": 5e-7, "atol": 2e-7 if name in ("erf", "activations", "logaddexp") else 1e-30}
        expected = shown(ON_FLOATS[name](x, y).float())
        torch.testing.assert_close(actual, expected, equal_nan=True, **tolerances, msg=lambda text: f"{name}: {text}")  # noqa: B023


@pytest.mark.usefixtures("_both")
def test_integers():
    (x, y), function = torch.cartesian_prod(INTEGERS, INTEGERS).T, one_of(ON_INTEGERS)
    expected = torch.stack([each(x, y) for each in ON_INTEGERS.values()])
    wrong = results_of(lambda s, b, h, i, j: function(h, x[i], y[i]) != expected[h, i], *expected.shape)
    assert [name for name, row in zip(ON_INTEGERS, wrong, strict=True) if row.any()] == []


@pytest.mark.usefixtures("_both")
def test_integers_of_positions():
    """These get 32-bit lanes, until a product may need more."""
    function, rows = one_of(ON_INTEGERS), torch.arange(41 * 41)
    expected = torch.stack([each(rows // 41 - 20, rows % 41 - 20) for each in ON_INTEGERS.values()])
    wrong = results_of(lambda s, b, h, i, j: function(h, i // 41 - 20, i % 41 - 20) != expected[h, i], *expected.shape)
    assert not wrong.any()


@pytest.mark.usefixtures("_both")
def test_derivatives():
    x, y = (torch.rand(2, len(SMOOTH), 40) + 0.25).requires_grad_()
    function = one_of(SMOOTH)
    found = results_of(lambda s, b, h, i, j: function(h, x[h, i], y[h, i]), *x.shape)
    expected = torch.stack([each(x[h], y[h]) for h, each in enumerate(SMOOTH.values())])
    torch.testing.assert_close(*(torch.autograd.grad(each.sum(), (x, y)) for each in (found, expected)))


@pytest.mark.usefixtures("_both")
def test_division_by_zero_gives_zero():
    zero = torch.zeros(3, dtype=torch.int64)
    assert not results_of(lambda s, b, h, i, j: i // j + i // zero[i], 1, 3).any()


@pytest.mark.parametrize("dtype", [torch.bool, torch.uint8, torch.int16, torch.int32, torch.bfloat16, torch.float64])
def test_captured_dtypes(dtype):
    table = torch.randint(-100, 100, (40,)).to(dtype)
    assert_identical(results_of(lambda s, b, h, i, j: table[i], 1, 40)[0], table.float())


TABLE, INDEX, EMBEDDING = torch.randn(2, 5, 3), torch.tensor([4, 0, -1, 2, 2]), torch.nn.Embedding(5, 2)
EDGES, ONE = torch.tensor([0, 1, 3, 3]), torch.randn(2, 1)


def in_place(x, h, i):
    total = torch.zeros_like(x)
    total += TABLE[h][i][0]
    total.mul_(2)
    first, _, last = TABLE[h, i]
    return total - first * last


@pytest.mark.parametrize(
    "function",
    [
        in_place,
        lambda x, h, i: TABLE[h, INDEX[i], -1] + TABLE[..., i, :][h, 1] + TABLE[:, INDEX[0]][h][2],
        lambda x, h, i: EMBEDDING(i)[h] * TABLE[0, 0, :1].squeeze() + torch.tensor(2.0),
        lambda x, h, i: x.where(i > 2, i.to(x.dtype)) + i.new_ones(()) + x.new_full((), 0.5) + h.type_as(x),
        lambda x, h, i: 2**h / (1 + i) + 7 // (i + 1) - 7 % (i + 2) + 1.5**x + torch.add(i, h, alpha=3),
        lambda x, h, i: functional.gelu(x) + functional.silu(x) + functional.logsigmoid(x) + x.frac() + x.square(),
        lambda x, h, i: torch.lerp(x, x * x, 0.3) + torch.addcmul(x, x, x, value=2) + x.hypot(x + 1) + x // 0.3,
        lambda x, h, i: torch.full_like(x, 3, dtype=torch.int32) * ~(i == h) + torch.special.expit(x).detach(),
        lambda x, h, i: torch.ops.aten.index(TABLE, [h, i, h]) + torch.rsub(x, 1) + i.to(float).float(),
        lambda x, h, i: TABLE[h, 1:][i - 2][0] + TABLE[h][::2, :2][i // 2, -1] + TABLE[h, None][0, i, 2],
        lambda x, h, i: TABLE[h].exp()[i, 0] + ONE[h].float()[0] + TABLE[:, i, None].squeeze(1)[h, 2],
        lambda x, h, i: (TABLE[h] * TABLE[0, i] - x)[i - 1, h] + TABLE[h, i].where(TABLE[0, i] > 0, x)[1],
        lambda x, h, i: (i == INDEX).any() + 2 * (i < INDEX + 2).all() + 4 * (i >= EDGES).sum() + torch.isin(i, EDGES),
        lambda x, h, i: torch.bucketize(i, EDGES) + 5 * torch.searchsorted(EDGES, i, right=True),
        lambda x, h, i: (x / (i - 2) * h).nan_to_num(3, 4) + torch.fmax(x.log(), x) + torch.fmin(x, x.sqrt()),
    ],
)
def test_ways_to_write_it(function):
    with attnkit.backend("reference"):
        found = results_of(lambda s, b, h, i, j: function(TABLE[h, i, 1], h, i), 2, 5)
    expected = [[function(TABLE[h, i, 1], h, i) for i in torch.arange(5)] for h in torch.arange(2)]
    torch.testing.assert_close(found, torch.stack([torch.stack(row) for row in expected]).float())


ON_VECTORS = {
    "distances": lambda x, y: (x - y).norm() + torch.linalg.vector_norm(x, ord=1) + torch.norm(x - y, math.inf),
    "products": lambda x, y: x @ y + torch.dot(x[1:], y[:2]) + x.prod(),
    "reductions": lambda x, y: (x * y).sum(dim=-1) + x.mean() + x.max() - torch.min(x, y).amin(0),
    "angles": lambda x, y: torch.atan2(x[0], y[1]) + torch.atan2(x[1], -x[2]) + (x[2] / 4).asin() - (y[0] / 4).acos(),
    "inverses": lambda x, y: x[0].asinh() + (y[0].abs() + 2).acosh() + (x[1] / 4).atanh() + (y[1] / 8 + 0.5).logit(),
    "activations": lambda x, y: functional.mish(x[0]) + functional.softsign(y[0]),
}


def test_short_vectors_and_their_derivatives():
    x, y = torch.randn(2, 20, 3).clamp(-3, 3)
    y[0], x[1, 0] = x[0], 0  # a distance of 0 has a gradient of 0, and `asinh` has a slope there
    x, y = x.requires_grad_(), y.requires_grad_()

    def score_mod(score, b, h, i, j):
        return sum(torch.where(h == index, each(x[i], y[i]), 0) for index, each in enumerate(ON_VECTORS.values()))

    with attnkit.backend("reference"):
        found = results_of(score_mod, len(ON_VECTORS), len(x))
    expected = torch.stack([torch.stack(list(map(each, x, y))) for each in ON_VECTORS.values()])
    torch.testing.assert_close(*((each, *torch.autograd.grad(each.sum(), (x, y))) for each in (found, expected)))


def test_the_padding_of_an_embedding_has_no_gradient():
    table = torch.nn.Embedding(5, 2, padding_idx=3)
    with attnkit.backend("reference"):
        results_of(lambda s, b, h, i, j: table(i)[h], 2, 5).sum().backward()
    assert table.weight.grad.tolist() == [[1, 1]] * 3 + [[0, 0], [1, 1]]


def test_the_manual_lists_every_operation():
    from tests.docs.pages import PAGES, ROOT

    page = PAGES[ROOT / "docs/flex_attention.md"]
    assert [
        name for name in OPERATIONS.keys() - {"getitem", "positive", "log_sigmoid"} if f"`{name}`" not in page
    ] == []
