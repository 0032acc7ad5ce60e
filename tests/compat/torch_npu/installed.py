"""Checks that need the drop-in installed. `attnkit run` runs them, in a process of their own."""

import importlib.util
from contextlib import redirect_stdout
from functools import reduce
from io import StringIO

import torch
import torch_npu
import torch_npu.atb
from transformers import AutoModelForCausalLM, AutoTokenizer
from transformers.utils import is_torch_npu_available

from attnkit.compat._torch_npu._operator import OPERATORS
from examples import ascend
from tests.compat.torch_npu.samples import outcome, samples
from tests.support.accuracy import assert_identical


def no_npu_is_claimed():
    assert all(map(importlib.util.find_spec, ("torch_npu", "torch_npu.atb", "torch_npu.testing.testcase")))
    assert not any([torch.npu.is_available(), torch_npu.npu.device_count(), is_torch_npu_available()])


def torch_ops_has_every_operator():
    for name, call in samples().items():
        if name.startswith("_C_ascend"):
            namespace, adapter = "_C_ascend", OPERATORS[tuple(name.split("."))]
        else:
            in_atb = name.startswith(("atb.", "_npu")) and "fused_infer" not in name
            namespace, adapter = "atb" if in_atb else "npu", reduce(getattr, name.split("."), torch_npu)
        registered = getattr(getattr(torch.ops, namespace), name.split(".")[-1])
        assert_identical(outcome(registered, call), outcome(adapter, call))


def torch_ops_takes_each_form_of_a_dtype():
    x = torch.randn(2, 16)
    for given in (torch.quint4x2, 16, torch_npu.int4):
        wanted = torch_npu.npu_dynamic_quant(x, dst_type=torch.quint4x2)
        assert_identical(torch.ops.npu.npu_dynamic_quant(x, dst_type=given), wanted)


def formats_have_names():
    assert torch_npu.get_npu_format(torch.ones(2)) is torch_npu.Format.ND
    assert torch_npu.Format.FRACTAL_NZ == 29


def the_operators_of_a_whole_model_compile():
    for name in ("npu_swiglu", "npu_mrope", "npu_quant_matmul", "npu_weight_quant_batchmatmul", "npu_mla_prolog_v3"):
        adapter, call = getattr(torch_npu, name), samples()[name]
        torch.compiler.reset()
        compiled = torch.compile(adapter, fullgraph=True, backend="aot_eager")
        assert_identical(outcome(compiled, call), outcome(adapter, call))


def out_forms_write_their_targets():
    for name, flag in (("", "softmax_lse_flag"), ("_v2", "return_softmax_lse")):
        name = f"npu_fused_infer_attention_score{name}"
        call, out, lse = samples()[name] | {flag: True}, torch.zeros(4, 2, 16), torch.zeros(4, 2, 1)
        getattr(torch.ops.npu, name).out(**call, workspace=torch.empty(9), attention_out=out, softmax_lse=lse)
        assert_identical((out, lse), getattr(torch_npu, name)(**call))


def a_step_compiles_into_one_graph():
    def step(npu, x, gamma, caches):
        y = npu.npu_rms_norm(x, gamma)[0]
        npu.npu_scatter_pa_kv_cache(y, x, *caches, torch.arange(3), cache_mode="Norm")
        lengths = {"actual_seq_lengths": [3], "actual_seq_lengths_kv": [3], "block_table": torch.zeros(1, 1).int()}
        flat = [cache.flatten(2) for cache in caches]
        return npu.npu_fused_infer_attention_score(y, *flat, input_layout="TND", num_heads=2, **lengths)[0], caches

    x, gamma, results = torch.randn(3, 2, 16), torch.randn(16), []
    compiled = torch.compile(step, fullgraph=True, backend="aot_eager")
    for run, npu in ((step, torch_npu), (compiled, torch_npu), (compiled, torch.ops.npu)):
        results.append(run(npu, x, gamma, [torch.zeros(1, 4, 2, 16) for _ in range(2)]))
        assert_identical(results[-1], results[0])


@torch.inference_mode()
def a_paged_loop_gives_the_greedy_tokens_of_smollm2():
    model = AutoModelForCausalLM.from_pretrained(ascend.MODEL, dtype=torch.float32)
    tokenizer = AutoTokenizer.from_pretrained(ascend.MODEL, padding_side="left")
    prompts = tokenizer(ascend.PROMPTS).input_ids
    assert any(len(prompt) // ascend.PAGE_SIZE < (len(prompt) + 6) // ascend.PAGE_SIZE for prompt in prompts)
    batch = tokenizer(ascend.PROMPTS, padding=True, return_tensors="pt")
    expected = model.generate(**batch, max_new_tokens=8, do_sample=False, eos_token_id=None)[:, -8:]
    assert_identical(ascend.generate(model, prompts, 8), expected)
    with redirect_stdout(StringIO()) as said:
        ascend.main(new_tokens=1)
    assert "France is Paris" in said.getvalue()


no_npu_is_claimed()
torch_ops_has_every_operator()
torch_ops_takes_each_form_of_a_dtype()
formats_have_names()
the_operators_of_a_whole_model_compile()
out_forms_write_their_targets()
a_step_compiles_into_one_graph()
a_paged_loop_gives_the_greedy_tokens_of_smollm2()
