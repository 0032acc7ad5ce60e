"""What only CUDA tensors show: graphs, streams, threads, the compiler and the adapters."""

from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from torch.nn.functional import scaled_dot_product_attention

import attnkit
from attnkit.compat._flash_attn import flash_attn_func, flash_attn_varlen_func, flash_attn_with_kvcache
from attnkit.samples import moved
from tests.support.accuracy import assert_accurate, assert_identical
from tests.support.samples import SAMPLES, with_fresh_targets

CUDA, HOST = torch.device("cuda"), torch.device("cpu")
WAITING = ("flash_attn_metadata",)
WITH_HOST_LENGTHS = ("unpad_flash_attention", "unpad_flash_attention, relay")
pytestmark = pytest.mark.gpu


def on_both(function, **call):
    """The results on the GPU, and the reference's."""
    found = function(**moved(call, CUDA))
    with attnkit.backend("reference"):
        return moved(found, HOST), function(**call)


def assert_near(found, expected):
    for x, y in zip(found, expected, strict=True):
        assert (x.double() - y).norm() <= 2 * max(torch.finfo(y.dtype).eps, 1e-5) * y.double().norm()


@pytest.mark.parametrize("name", [name for name, sample in SAMPLES.items() if not sample.takes_functions])
def test_streams_threads_graphs_and_the_compiler_change_no_bit(name):
    sample, call = SAMPLES[name], moved(SAMPLES[name].make(37), CUDA)
    expected = sample.run(with_fresh_targets(call))
    torch.cuda.synchronize()

    def on_a_stream(_):
        with torch.cuda.stream(stream := torch.cuda.Stream()):
            results = sample.run(with_fresh_targets(call))
        stream.synchronize()
        return results

    with ThreadPoolExecutor(4) as threads:
        assert_identical(list(threads.map(on_a_stream, range(8))), [expected] * 8)

    if name not in WAITING + WITH_HOST_LENGTHS:
        with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
            results = sample.run(with_fresh_targets(call))
        graph.replay()
        assert_identical(results, expected)

    torch.compiler.reset()
    assert_identical(torch.compile(sample.run, fullgraph=True, backend="aot_eager")(with_fresh_targets(call)), expected)


@pytest.mark.parametrize("mode", ["default", "reduce-overhead"])
@torch.no_grad()
def test_inductor_compiles_a_decode_step(mode):
    def step(x, weight, cache, slots, table, lengths):
        q = attnkit.rms_norm(2 * x, weight)
        attnkit.write_kv_cache(q[:, 0, :2], None, cache, None, slots)
        return attnkit.flash_attn(q, cache, cache, block_table=table, seqused_kv=lengths) * 2

    x, weight, cache = (torch.randn(shape, device=CUDA).bfloat16() for shape in ((2, 1, 8, 64), (64,), (4, 16, 2, 64)))
    table, compiled = torch.tensor([[0, 1], [2, 3]], device=CUDA), torch.compile(step, fullgraph=True, mode=mode)
    torch._dynamo.mark_static_address(twin := cache.clone())
    for length in range(14, 19):
        lengths = torch.full((2,), length, device=CUDA)
        places = table[:, 0] * 16 + length - 1, table, lengths
        assert_identical((compiled(x, weight, twin, *places), twin), (step(x, weight, cache, *places), cache))


@pytest.mark.parametrize("causal", [False, True])
def test_sdpa_and_its_gradients(causal):
    def run(function, dtype):
        leaves = [x.to(dtype).requires_grad_() for x in inputs]
        out = function(*leaves, is_causal=causal, enable_gqa=True)
        return out, *torch.autograd.grad(out, leaves, inputs[0].to(dtype))

    inputs = [torch.randn(2, heads, 700, 128, device=CUDA).bfloat16() for heads in (4, 2, 2)]
    exact, plain = (run(scaled_dot_product_attention, dtype) for dtype in (torch.float64, torch.bfloat16))
    for results in zip(run(attnkit.scaled_dot_product_attention, torch.bfloat16), exact, plain, strict=True):
        assert_accurate(*results)


def test_the_flash_attn_functions():
    def calls(q, k, v, starts, lengths):
        k_cache, v_cache, packed = k.clone(), v.clone(), (x.flatten(0, 1) for x in (q, k, v))
        return (
            flash_attn_func(q, k, v, causal=True, window_size=(100, 0)),
            flash_attn_varlen_func(*packed, starts, starts, 330, 330, causal=True),
            flash_attn_with_kvcache(q[:, :1], k_cache, v_cache, v[:, :1], k[:, :1], cache_seqlens=lengths),
            k_cache,
        )

    q, k, v = (torch.randn(2, 200, heads, 64).half() for heads in (4, 2, 2))
    integers = {"starts": torch.tensor([0, 70, 400]).int(), "lengths": torch.tensor([150, 3]).int()}
    assert_near(*on_both(calls, q=q, k=k, v=v, **integers))


@pytest.mark.parametrize("family", ["llama", "gemma2", "gpt_oss", "deepseek_v3"])
def test_a_patched_model_generates_like_the_stock_one(family):
    from tests.compat import tiny_models

    models = [model.to(CUDA) for model in tiny_models.new_decoder(family)]
    ids, mask = tiny_models.tokens().to(CUDA), tiny_models.padding("left").to(CUDA)
    tiny_models.assert_agree(models, lambda model: tiny_models.generated_logits(model, ids, mask))
