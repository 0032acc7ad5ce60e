import sys

import pytest
import torch
from transformers import AutoConfig

from attnkit.cli.warmup import HeadShape, read_model
from tests.support.process import run_python

# In a new process, which has loaded no kernel. Its cache starts empty, and "compiling" borrows from the usual one.
WARMED = """
import itertools
import os
from unittest import mock

import torch
from typer.testing import CliRunner

import attnkit
from attnkit.cli import app
from attnkit.compat.transformers import patch
from attnkit.runtime import cache, kernel
from tests.compat import tiny_models as tiny
from tests.support import flex

usual, really_compile, compiled = str(cache.directory()), kernel._compiled_here, []
os.environ["ATTNKIT_CACHE_DIR"] = str(folder / "cache")

def borrow(variant):
    compiled.append(variant.describe())
    with mock.patch.dict(os.environ, ATTNKIT_CACHE_DIR=usual):
        code = cache.read(variant) or really_compile(variant)[0]
    return code

def warm_up(family, *flags, **options):
    model = tiny.stock(family, **tiny.SIZES | tiny.DECODERS[family] | options, dtype="bfloat16")
    model.config.save_pretrained(folder / family)
    said = CliRunner().invoke(app, ["warmup", str(folder / family), *flags], catch_exceptions=False).output
    assert f"Compiled {len(compiled)} kernels" in said, said
    compiled.clear()
    return model

def generate(model):
    patch(model)
    for length, padding in ((3, "none"), (150, "left"), (19, "holes")):
        tiny.generated_logits(model, tiny.tokens(length), tiny.padding(padding, length))
    assert not compiled, compiled

kernel._compiled_here = lambda *variants: list(map(borrow, variants))
generate(warm_up("llama", head_dim=16))
assert any(cache.directory().glob("*.kernel"))

x = torch.randn(2, 1100, 4, 16, dtype=torch.bfloat16)
attnkit.flash_attn(x, x[:, :, :2], x[:, :, :2], mask_mode="causal", softcap=9.0, return_softmax_lse=True)
attnkit.flash_attn(x[:, :1], x, x, block_table=torch.tensor([[1], [0]]), seqused_kv=torch.tensor([1100, 5]))
attnkit.flash_attn(x[:, :1], x, x, attn_mask=torch.ones(1, 1100).char(), attn_bias=torch.ones(1, 1, 1, 1100).double())
attnkit.flash_attn(x, x, x, attn_mask=torch.eye(1100).bool(), attn_bias=torch.ones(1, 1, 1, 1100).half())
attnkit.write_kv_cache(x[0, :1], x[1, :1], x.clone(), x.clone(), torch.tensor([7]))
attnkit.rms_norm(x, x[0, 0, 0], residual=x)
attnkit.rope(x, x, *torch.ones(2, 9, 8), positions=torch.ones(1100).int(), interleaved=True, half_tables=True)
attnkit.swiglu(x, x, activation="gelu")
attnkit.layer_norm(x, x[0, 0, 0], x[0, 0, 1])
assert not compiled, compiled

for family in ("gemma2", "gpt_oss", "falcon", "deepseek_v3"):
    generate(warm_up(family))

warm_up("llama", head_dim=16, index_topk=4)
attnkit.lightning_indexer(x, x[:, :, :1], x[..., 0].float(), topk=9, mask_mode="causal", return_scores=True)
for topk in (3, 500):
    attnkit.flash_attn(x, x, x, key_indices=torch.arange(topk).expand(2, 1100, 1, -1))
assert not compiled, compiled

model = warm_up("llama", "--training", head_dim=16, attention_dropout=0.1).train()
patch(model)
for length, padding in ((3, "none"), (150, "holes")):
    model(tiny.tokens(length), tiny.padding(padding, length), labels=tiny.tokens(length)).loss.backward()
slopes = torch.ones(4, requires_grad=True)
attnkit.flash_attn(x, x, x, softcap=9.0, alibi_slopes=slopes, sinks=slopes, dropout_p=0.1).sum().backward()
attnkit.layer_norm(x.requires_grad_(), x[0, 0, 0], x[0, 0, 1]).sum().backward()
attnkit.swiglu(*attnkit.rope(x, x, *torch.ones(2, 1100, 16))).sum().backward()
assert not compiled, compiled

warm_up("llama", "--quantised", head_dim=16)
for rows, channels, outputs in itertools.product((1, 3, 6, 13, 39, 700), (64, 896), (5, 384)):
    tokens, weight = torch.ones(rows, channels).bfloat16(), torch.ones(outputs, channels).bfloat16()
    attnkit.linear(tokens, weight, weight[:, 0])
    attnkit.linear(tokens, weight.T.contiguous().T)
    attnkit.linear(tokens[:, 1:], weight[:, 1:])
    for values, scale in (attnkit.quantise_weight(weight, stored) for stored in ("int8", "int4")):
        attnkit.linear(tokens, values, weight[:, 0], weight_scale=scale)
assert not compiled, compiled

heads, window = x.transpose(1, 2), flex.block_mask(flex.sliding_window(40), 1, 1, 1100, 1100)
attnkit.flex_attention(heads, heads, heads, flex.softcap(9.0), window).sum().backward()
assert len(compiled) == 3, f"more than the two functions and the derivative: {compiled}"
compiled.clear()

attnkit.rms_norm(x.half(), x[0, 0, 0].half())
assert compiled, "a dtype that was not warmed up goes unnoticed"
"""


def test_nothing_compiles_after_a_warm_up(tmp_path):
    run_python(f"from pathlib import Path\nfolder = Path({str(tmp_path)!r})\n{WARMED}")


@pytest.mark.parametrize(
    ("family", "options", "dtype", "heads"),
    [
        ("llama", {"num_key_value_heads": 8, "dtype": "float16"}, torch.float16, [HeadShape(32, 8, 128)]),
        ("gpt2", {}, torch.float32, [HeadShape(12, 12, 64)]),
        ("deepseek_v3", {"dtype": "bfloat16"}, torch.bfloat16, [HeadShape(128, 1, 512, 64), HeadShape(128, 128, 128)]),
        (
            "gemma3",
            {"text_config": {"dtype": "bfloat16"}},
            torch.bfloat16,
            [HeadShape(8, 4, 256), HeadShape(12, 12, 64)],
        ),
    ],
)
def test_the_config_gives_the_dtype_and_the_heads(tmp_path, family, options, dtype, heads):
    AutoConfig.for_model(family, **options).save_pretrained(tmp_path)
    model = read_model(str(tmp_path))
    assert model.dtypes == (dtype,)
    assert set(heads) <= set(model.heads)


@pytest.mark.parametrize("family", ["deepseek_v32", "qwen4_text", "minimax_m3_vl_text", "llama"])
def test_the_config_tells_a_sparse_model(tmp_path, family):
    AutoConfig.for_model(family).save_pretrained(tmp_path)
    assert read_model(str(tmp_path)).has_indexer == (family != "llama")


def test_only_a_model_needs_transformers(command, monkeypatch, tmp_path):
    monkeypatch.setitem(sys.modules, "transformers", None)
    assert "needs transformers" in command("warmup", tmp_path).output
    assert command("warmup", "--dtype", "float32").exit_code == 0
    monkeypatch.setenv("ATTNKIT_CACHE_DIR", str(tmp_path))  # which no other test writes to
    again = command("warmup", "--dtype", "float32").output
    assert "10/10" in again
    assert "Compiled 0 kernels" in again


def test_bad_arguments_are_refused(command, monkeypatch, tmp_path):
    (tmp_path / "config.json").write_text("{")
    monkeypatch.setenv("ATTNKIT_CACHE_DIR", str(tmp_path / "config.json" / "cache"))
    complaints = {
        ("--dtype", "int8"): "'int8' is not float16, bfloat16 or float32",
        (tmp_path,): "cannot read the config",
        (): "cannot write to",
    }
    for words, complaint in complaints.items():
        result = command("warmup", *words)
        assert (result.exit_code, complaint in result.output) == (2, True), result.output
