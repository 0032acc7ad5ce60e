"""`torch.jit.trace` of modules that have parameters. The trace passes its own check, and serves other sizes."""

import io

import pytest
import torch
from torch.nn.attention.bias import causal_lower_right

import attnkit
from tests.support.accuracy import assert_identical
from tests.support.memory import map_tensors
from tests.support.samples import SAMPLES, inputs_of, with_fresh_targets
from tests.support.tracing import torchscript

pytestmark = pytest.mark.filterwarnings(
    "ignore:.*torch.jit.*deprecated", "ignore::torch.jit.TracerWarning", "error:Output nr"
)


class Scaled(torch.nn.Module):
    """Runs a sample on its tensors, after multiplying the first input by a parameter."""

    def __init__(self, sample, call):
        super().__init__()
        self.sample, self.call, self.gain = sample, call, torch.nn.Parameter(torch.tensor(1.5))

    def forward(self, *tensors):
        given = iter(tensors)
        call = map_tensors(lambda _: next(given), self.call)
        (name, _), first = next(iter(inputs_of(call).items()))
        call[name] = [first * self.gain, *call[name][1:]] if isinstance(call[name], list) else first * self.gain
        return self.sample.run(with_fresh_targets(call))


def tensors_of(call):
    found = []
    map_tensors(found.append, call)
    return tuple(found)


def make(sample, length):
    """With lengths in tensors, as lists are constants of a trace. The plan stays that of the first call."""
    call = sample.make(length)
    call |= {name: torch.tensor(x) for name, x in call.items() if name.endswith("_len")}
    return call | ({"return_softmax_lse": False} if "return_softmax_lse" in call else {})


def test_every_operator(sample):
    if sample is SAMPLES["flash_attn, backward"]:
        pytest.skip("the tracer takes no list of bools, and a trace runs its backward pass eagerly")
    call, other = make(sample, 5), make(sample, 37)
    module = Scaled(sample, call)
    traced = torchscript().trace(module, tensors_of(call))
    torch.testing.assert_close(traced(*tensors_of(other)), Scaled(sample, other)(*tensors_of(other)))


class Block(torch.nn.Module):
    """Gives a function the (B, S, 2, 16) heads of a projection."""

    def __init__(self, function):
        super().__init__()
        self.linear, self.function = torch.nn.Linear(32, 32), function

    def forward(self, x):
        return self.function(self.linear(x).unflatten(-1, (2, 16)))


def planned(x):
    batch, length = x.shape[:2]
    plan = attnkit.flash_attn_metadata(2, 2, x.shape[-1], batch_size=batch, max_seqlen_q=length, max_seqlen_kv=length)
    return attnkit.flash_attn(x, x, x, metadata=plan)


def sdpa(options):
    def function(x):
        q = x.transpose(1, 2)
        return attnkit.scaled_dot_product_attention(q, q[:1], q[:1], **options(q))

    return function


def lower_right(x):
    q, k = x[:, -1:].transpose(1, 2), x.transpose(1, 2)
    return attnkit.scaled_dot_product_attention(q, k, k, causal_lower_right(q.shape[2], k.shape[2]))


def in_place(x):
    hidden, residual = x * 2, x.sin()
    attnkit.rms_norm(hidden, residual=residual, out=hidden, sum_out=residual)
    return hidden + residual


DIFFERENTIABLE = {
    "flash_attn": lambda x: attnkit.flash_attn(x, x, x, mask_mode="causal"),
    "scale from a size": lambda x: attnkit.flash_attn(x, x, x, softmax_scale=x.shape[-1] ** -1.0),
    "out": lambda x: attnkit.flash_attn(x, x, x, out=torch.empty_like(x)),
    "plan from sizes": planned,
    "sdpa, causal": sdpa(lambda q: {"is_causal": True, "scale": q.shape[-1] ** -1.0}),
    "sdpa, boolean mask": sdpa(lambda q: {"attn_mask": (q[:, :1, None, :, 0] > 0).expand(-1, 2, q.shape[2], -1)}),
    "sdpa, bias": sdpa(lambda q: {"attn_mask": q[0, 0, :, :1] * q[0, 0, :, 1]}),
    "sdpa, lower right": lower_right,
    "sdpa, three axes": lambda x: attnkit.scaled_dot_product_attention(*[x[:, :, 0]] * 3),
    "sdpa, five axes": lambda x: attnkit.scaled_dot_product_attention(*[x.transpose(1, 2)[:, :, None]] * 3),
    "norm in place": in_place,
    "RMSNorm": attnkit.nn.RMSNorm(16),
    "LayerNorm": attnkit.nn.LayerNorm((2, 16)),
}


@pytest.mark.parametrize("first", [(1, 1), (2, 5)], ids=str)
@pytest.mark.parametrize("function", DIFFERENTIABLE.values(), ids=DIFFERENTIABLE)
def test_a_saved_trace_has_the_results_and_gradients_of_other_sizes(function, first):
    module, file = Block(function), io.BytesIO()
    torchscript().save(torchscript().trace(module, torch.randn(*first, 32)), file)
    traced = torchscript().load(io.BytesIO(file.getvalue()))
    for sizes in ((3, 9), (1, 4), (2, 1)):
        x = torch.randn(*sizes, 32, requires_grad=True)
        results = [(out := run(x), torch.autograd.grad(out.sin().sum(), x)) for run in (traced, module)]
        torch.testing.assert_close(*results)


def test_lengths_in_a_list_follow_the_sizes_that_they_came_from():
    module = Block(lambda x: attnkit.unpad_flash_attention(x[0], x[0], x[0], kv_seq_len=[2, x.shape[1] - 2]))
    x = torch.randn(1, 9, 32)
    assert_identical(torchscript().trace(module, torch.randn(1, 5, 32))(x), module(x))


def test_a_traced_write_still_refuses_a_gradient():
    def written(x):
        k_cache, v_cache = torch.zeros(1, 8, 2, 16), torch.zeros(1, 8, 2, 16)
        attnkit.write_kv_cache(x[0], x[0], k_cache, v_cache, slots=torch.arange(x.shape[1]))
        return k_cache + x.sum()

    with torch.no_grad():
        traced = torchscript().trace(Block(written), torch.randn(1, 5, 32))
    with pytest.raises(NotImplementedError, match="has no backward pass"):
        traced(torch.randn(1, 3, 32)).sum().backward()


class Latent(torch.nn.Module):
    """A whole layer, on a page for each sequence."""

    def __init__(self):
        super().__init__()
        shapes = {"w_down": (48, 32), "w_uq": (64, 32), "kv_norm_weight": (32,), "w_uk": (2, 16, 32)}
        weights = {name: torch.randn(shape) / 4 for name, shape in shapes.items()}
        preprocess = attnkit.nn.MLAPreprocess(**weights, cache_mode="combined")
        self.linear = torch.nn.Linear(32, 32)
        self.layer = attnkit.nn.MLAAttention(preprocess, torch.randn(2, 16, 32), torch.randn(32, 32), 0.2)

    def forward(self, x):
        pages, positions = torch.arange(x.shape[0])[:, None], torch.arange(x.shape[1])
        lengths = {"block_table": pages, "seqused_kv": pages[:, 0] * 0 + x.shape[1]}
        angles = x[:1, :, :16].cos(), x[:1, :, :16].sin()
        return self.layer(self.linear(x), angles, pages * 16 + positions, self.layer.new_cache(4, 16), **lengths)


def test_the_latent_attention_modules():
    module, x = Latent(), torch.randn(3, 9, 32)
    assert_identical(torchscript().trace(module, torch.randn(1, 5, 32))(x), module(x))
