"""`rope` and its derivatives, against the formula in float64."""

import math
from functools import partial

import pytest
import torch

import attnkit
from tests.support import rope_formula
from tests.support.accuracy import assert_accurate, assert_identical
from tests.support.memory import STRIDES, guarded, map_tensors

FORMS = {
    "a row for each token": ("BSND", (2, 5, 3), (5,), None),
    "a table for each sequence": ("BNSD", (2, 3, 5), (2, 5), None),
    "one table, with a batch axis": ("BSND", (2, 5, 3), (1, 5), None),
    "in q's layout": ("BNSD", (2, 3, 5), (2, 1, 5), None),
    "one row for all tokens": ("BSND", (2, 5, 3), (2, 1, 1), None),
    "packed": ("TND", (5, 3), (5,), None),
    "packed, in q's layout": ("TND", (5, 3), (5, 1), None),
    "positions": ("BNSD", (2, 3, 5), (7,), (2, 5)),
    "shared positions": ("BSND", (2, 5, 3), (7,), (5,)),
    "packed positions": ("TND", (5, 3), (1,), (5,)),
}
"""The layout, and the leading sizes of q, of the tables and of the positions."""


def make_call(form="a row for each token", size=40, rotary=36, dtype=torch.float32, **options):
    """The tables are arbitrary numbers, so that a pair's two entries differ."""
    layout, heads, rows, positions = FORMS[form]
    q = torch.randn(*heads, size).to(dtype)
    call = {"q": q, "k": torch.randn_like(q).narrow(layout.index("N"), 0, 2), "layout": layout, **options}
    width = rotary // 2 if options.get("half_tables") else rotary
    call |= {name: torch.randn(*rows, width).to(dtype) for name in ("cos", "sin")}
    return call | ({"positions": torch.randint(rows[0], positions)} if positions else {})


def derivatives(function, call, order):
    """The results; then the gradients of a loss; then those of a loss on the gradients."""
    leaves = {name: call[name].detach().requires_grad_() for name in ("q", "k", "cos", "sin") if call[name] is not None}
    found = results = [x for x in function(**call | leaves) if x is not None]
    for level in range(order):
        generator = torch.Generator().manual_seed(level)
        weights = [torch.randn(x.shape, generator=generator).bfloat16().to(x.dtype) for x in results]
        results = torch.autograd.grad(results, list(leaves.values()), weights, create_graph=True)
        found = [*found, *results]
    return [x.detach() for x in found]


def check(call, order=1):
    exact = derivatives(
        rope_formula.rope, map_tensors(lambda x: x.double() if x.is_floating_point() else x, call), order
    )
    plain = derivatives(partial(rope_formula.rope, precision=call["q"].dtype), call, order)
    for index, three in enumerate(zip(derivatives(attnkit.rope, call, order), exact, plain, strict=True)):
        assert three[0].dtype == three[2].dtype
        assert_accurate(*three, f"result {index}")


@pytest.mark.parametrize("half_tables", [False, True])
@pytest.mark.parametrize("interleaved", [False, True])
def test_pairings_at_any_width(backend, dtype, interleaved, half_tables):
    for size, rotary in ((64, 64), (71, 38), (2, 2), (17, 0)):
        check(make_call(size=size, rotary=rotary, dtype=dtype, interleaved=interleaved, half_tables=half_tables))


@pytest.mark.parametrize("form", FORMS)
def test_layouts_and_forms_of_table(backend, form):
    check(make_call(form))


@pytest.mark.parametrize("half_tables", [False, True])
@pytest.mark.parametrize("form", ["in q's layout", "positions"])
def test_second_derivatives(form, half_tables):
    check(make_call(form, half_tables=half_tables, interleaved=half_tables), order=2)


def test_without_k_the_tables_may_differ_by_head(backend):
    call = make_call() | {
        "k": None,
        "cos": torch.randn(1, 5, 3, 40),
        "sin": torch.randn(1, 1, 3, 40).expand(1, 5, 3, 40),
    }
    assert attnkit.rope(**call)[1] is None
    check(call)


def test_wider_tables_are_not_rounded(backend):
    call = make_call(dtype=torch.bfloat16) | {name: torch.randn(5, 36) for name in ("cos", "sin")}
    wide = attnkit.rope(**map_tensors(torch.Tensor.float, call))
    assert_identical(attnkit.rope(**call), tuple(x.bfloat16() for x in wide))


@pytest.mark.parametrize("placed", STRIDES.values(), ids=STRIDES)
def test_any_strides_and_nothing_beyond_them(backend, placed):
    call = make_call("positions", size=41, dtype=torch.bfloat16, half_tables=True)
    call["positions"] = call["positions"].int()
    for side in ("start", "end"):
        results = attnkit.rope(**map_tensors(lambda x, side=side: guarded(placed(x), side), call))
        assert_identical(results, attnkit.rope(**call))
        assert all(x.is_contiguous() for x in results)


@pytest.mark.parametrize("interleaved", [False, True])
def test_a_nan_reaches_only_its_pair(backend, interleaved):
    call = make_call(rotary=20, interleaved=interleaved)
    call["q"][..., 3], call["q"][..., 22] = math.nan, math.inf
    q, k = attnkit.rope(**call)
    assert q.isnan().all(0).all(0).all(0).nonzero().flatten().tolist() == ([2, 3] if interleaved else [3, 13])
    assert_identical((q[..., 20:], k[..., 20:]), (call["q"][..., 20:], call["k"][..., 20:]))


@pytest.mark.parametrize(("q", "k"), [((0, 5, 3, 8), (0, 5, 1, 8)), ((2, 0, 3, 8),) * 2, ((2, 5, 0, 8), (2, 5, 1, 8))])
def test_empty_tensors(backend, q, k):
    check({"q": torch.randn(q), "k": torch.randn(k), "cos": torch.randn(q[1], 4), "sin": torch.randn(q[1], 4)})


@pytest.mark.parametrize("bad", [-1, 7, 2**40])
def test_positions_are_checked_on_every_call(backend, bad):
    call = make_call("positions")
    expected, good = attnkit.rope(**call), call["positions"].clone()
    call["positions"][1, 4] = bad
    with pytest.raises(
        ValueError, match=f"positions run .*{bad}.*, but must be from 0 to 6, as cos and sin have 7 rows"
    ):
        attnkit.rope(**call)
    assert_identical(attnkit.rope(**call | {"positions": good}), expected)


@pytest.mark.parametrize("requires_grad", [False, True])
@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"layout": "PA_NZ"}, "layout is 'PA_NZ', but must be BSND, BNSD or TND"),
        ({"layout": "TND"}, r"q has shape \(2, 5, 3, 40\), but must be \(T, N, D\) in layout TND"),
        ({"interleaved": "yes"}, "interleaved is 'yes', but must be True or False"),
        ({"half_tables": True}, r"cos has shape \(5, 36\), but must be at most 20 wide"),
        ({"q": None}, "q is of type NoneType, but must be a tensor"),
        ({"sin": None}, "sin is of type NoneType, but must be a tensor"),
        ({"cos": 1.0}, "cos is of type float, but must be a tensor"),
        ({"k": torch.ones(2, 4, 3, 40)}, r"k has shape \(2, 4, 3, 40\), but must be q's shape"),
        ({"k": torch.ones(2, 5, 3, 40).half()}, "k has dtype float16, but must be float32, like q"),
        ({"cos": torch.ones(5, 35)}, r"cos has shape \(5, 35\), but must be of an even width"),
        ({"cos": torch.ones(5, 42)}, "each rotated channel of a head's 40"),
        (
            {"cos": torch.ones(9, 36)},
            r"must be \(5, width\) or \(2 or 1, 5, width\) or \(2 or 1, 5 or 1, 3 or 1, width\)",
        ),
        ({"cos": torch.ones(1, 36)}, r"cos has shape \(1, 36\)"),
        ({"sin": torch.ones(5, 34)}, r"sin has shape \(5, 34\), but must be \(5, 36\), like cos"),
        ({"positions": torch.zeros(5)}, "positions has dtype float32, but must be int32 or int64"),
        ({"positions": torch.arange(4)}, r"positions has shape \(4,\), but must be \(5,\) or \(2 or 1, 5\)"),
        ({"positions": torch.arange(5), "cos": torch.ones(0, 36)}, "with a row for every position"),
    ],
)
def test_errors(change, message, requires_grad):
    call = make_call()
    call["q"].requires_grad_(requires_grad)
    with pytest.raises(ValueError, match=message):
        attnkit.rope(**call | change)


@pytest.mark.parametrize("has_k", [False, True])
def test_the_operator_passes_opcheck(has_k):
    q, k, cos, sin = (make_call("positions")[name].requires_grad_() for name in ("q", "k", "cos", "sin"))
    arguments = q, k if has_k else None, cos, sin, torch.arange(5), "BNSD", True, False, False
    torch.library.opcheck(torch.ops.attnkit.rope, arguments)
