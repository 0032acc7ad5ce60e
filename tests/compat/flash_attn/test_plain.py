"""What the kernels do not serve runs in plain PyTorch, with the same meaning and one warning."""

import pytest
import torch

from attnkit.backends import has_kernels
from attnkit.compat import _shared
from attnkit.compat._flash_attn import flash_attn_interface as interface
from tests.compat.flash_attn.rotation import tables
from tests.support.cases import indices

pytestmark = pytest.mark.filterwarnings("ignore:attnkit has no kernel")
SLOPES = torch.tensor([[0.5, 0.2, 0.1, 0.0], [0.1, 0.2, 0.3, 0.4]])
OPTIONS = [
    {},
    {"causal": True},
    {"window_size": (2, 1), "softmax_scale": 0.2},
    {"causal": True, "return_attn_probs": True},
    {"softcap": 2.0, "alibi_slopes": SLOPES, "window_size": (3, -1), "return_attn_probs": True},
    {"s_aux": SLOPES[0], "causal": True, "return_attn_probs": True},
]


def as_float32(results):
    return [x.float() for x in (results if isinstance(results, tuple) else [results])]


@pytest.mark.parametrize("options", OPTIONS)
@pytest.mark.parametrize("packed", [False, True])
@pytest.mark.parametrize("keys", [4, 7])
def test_float64_agrees_with_the_kernels(keys, packed, options):
    inputs = [torch.randn(2, *shape, requires_grad=True) for shape in [(7, 4, 8), (keys, 2, 8), (keys, 2, 6)]]

    def run(dtype):
        tensors, lengths = [x.to(dtype) for x in inputs], (indices(0, 5, 13), indices(0, 6, 8), 8, 6)
        if packed:
            results = interface.flash_attn_varlen_func(*(x.flatten(0, 1) for x in tensors), *lengths, **options)
        else:
            results = interface.flash_attn_func(*tensors, **options)
        results = as_float32(results)
        return results, torch.autograd.grad(results[0].sin().sum(), inputs)

    torch.testing.assert_close(run(torch.float64), run(torch.float32))


@pytest.mark.parametrize("place", [{"block_table": indices(2, 0, 3, 1).view(2, 2)}, {"cache_leftpad": indices(2, 0)}])
def test_a_float64_cache_agrees_with_the_kernels(place):
    inputs = torch.randn(2, 2, 4, 8), *torch.randn(2, 4, 8, 2, 8), *torch.randn(2, 2, 2, 2, 8), *tables(16, 4)

    def run(dtype, held):
        tensors = [x.to(dtype, copy=True) for x in inputs]
        return as_float32((interface.flash_attn_with_kvcache(*tensors, held, causal=True, **place), *tensors))

    torch.testing.assert_close(run(torch.float64, indices(5, 1)), run(torch.float32, indices(5, 1)))
    with pytest.raises(ValueError, match="sequence 1 has 17 keys"):
        interface.flash_attn_with_kvcache(*(x.double() for x in inputs[:5]), cache_seqlens=indices(0, 15), **place)


def test_heads_past_the_limit_warn_once(monkeypatch):
    monkeypatch.setattr(_shared, "WARNED", set())
    x = torch.randn(1, 3, 1, 1032) / 8
    with pytest.warns(UserWarning, match="heads of more than 1024 channels") as caught:
        results = [interface.flash_attn_func(x, x, x, softmax_scale=0.1) for _ in range(2)]
    assert len(caught) == 1
    rows = x[0, :, 0]
    torch.testing.assert_close(results[1][0, :, 0], (rows @ rows.T / 10).softmax(-1) @ rows)


@pytest.mark.parametrize("options", [{}, {"causal": True}, {"softcap": 2.0}])
@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
def test_empty_sequences_with_dropout(options, dtype):
    x = torch.randn(3, 2, 8, dtype=dtype)
    out = interface.flash_attn_varlen_func(x, x, x, indices(0, 0, 3), indices(0, 3, 3), 3, 3, 0.1, **options)
    assert out.equal(torch.zeros_like(x))


def test_devices_without_kernels_are_known():
    assert [has_kernels(torch.device(name)) for name in ("cpu", "mps", "xpu")] == [True, False, False]


def test_a_compiled_graph_knows_them_too():
    known = torch.compile(lambda x: x + has_kernels(torch.device("mps")), fullgraph=True, backend="eager")
    assert known(torch.zeros(())) == 0


def test_autocast_evens_out_dtypes():
    q, k, v = torch.randn(3, 1, 5, 2, 8).bfloat16()
    with torch.autocast("cpu"):
        out = interface.flash_attn_func(q.float(), k.float(), v)
    assert out.equal(interface.flash_attn_func(q, k, v))


@pytest.mark.parametrize("options", [{}, {"window_size": (9, 9)}, {"softcap": 3.0}])
def test_dropout_zeroes_its_share_of_the_probabilities_and_scales_the_others(options):
    (q, k), identity = torch.randn(2, 4, 32, 2, 32), torch.eye(32)[None, :, None].expand(4, 32, 2, 32)
    q, k, identity = q.double(), k.double(), identity.double()
    p, dropped = (interface.flash_attn_func(q, k, identity, rate, **options) for rate in (0.0, 0.25))
    torch.testing.assert_close(dropped, (p / 0.75).where(dropped != 0, 0))
    assert (dropped[p != 0] == 0).float().mean().item() == pytest.approx(0.25, abs=0.03)
    with pytest.raises(ValueError, match="dropout_p is 1"):
        interface.flash_attn_func(q, k, identity, 1.0, **options)


def test_the_separate_backward_pass_replays_dropout():
    (q, k, v), tail = (
        (x.requires_grad_() for x in torch.randn(3, 2, 5, 2, 8, dtype=torch.float64)),
        (0.5, 0.3, True, -1, -1, 0.0, None, False),
    )
    out, lse, _, state = interface._flash_attn_forward(q, k, v, *tail)
    dout, *gradients = torch.randn(4, *q.shape, dtype=q.dtype).unbind()
    interface._flash_attn_backward(dout, q, k, v, out, lse, *gradients, *tail, state)
    torch.testing.assert_close(tuple(gradients), torch.autograd.grad(out, (q, k, v), dout))
