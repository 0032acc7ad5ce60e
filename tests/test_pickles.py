"""What is saved names only public paths, and what a release could save still opens."""

import io
import pickle
import pkgutil

import pytest
import torch

import attnkit
import attnkit.distributed
from tests.support import mla
from tests.support.accuracy import assert_identical

PACKAGES = attnkit, attnkit.compat, attnkit.distributed, attnkit.nn
PUBLIC = {f"{package.__name__}.{name}" for package in PACKAGES for name in package.__all__}
RELEASED = {
    "attnkit.backends.backend": attnkit.backend,
    "attnkit.compat._sdpa.scaled_dot_product_attention": attnkit.scaled_dot_product_attention,
    "attnkit.nn._mla_attention.MLAAttention": attnkit.nn.MLAAttention,
    "attnkit.nn._mla_preprocess.MLAPreprocess": attnkit.nn.MLAPreprocess,
    "attnkit.nn._norm.LayerNorm": attnkit.nn.LayerNorm,
    "attnkit.nn._norm.RMSNorm": attnkit.nn.RMSNorm,
    "attnkit.ops.flash_attn.flash_attn": attnkit.flash_attn,
    "attnkit.ops.merge_attention_states.merge_attention_states": attnkit.merge_attention_states,
    "attnkit.ops.mla_preprocess.mla_preprocess": attnkit.mla_preprocess,
    "attnkit.ops.norm.flags.norm": attnkit.norm,
    "attnkit.ops.norm.functions.ada_layer_norm": attnkit.ada_layer_norm,
    "attnkit.ops.norm.functions.gather_pre_rms_norm": attnkit.gather_pre_rms_norm,
    "attnkit.ops.norm.functions.layer_norm": attnkit.layer_norm,
    "attnkit.ops.norm.functions.rms_norm": attnkit.rms_norm,
    "attnkit.ops.norm.functions.rms_norm_backward": attnkit.rms_norm_backward,
    "attnkit.ops.plan.balance.plan": attnkit.plan,
    "attnkit.ops.plan.metadata.flash_attn_metadata": attnkit.flash_attn_metadata,
    "attnkit.ops.unpad_flash_attention.unpad_flash_attention": attnkit.unpad_flash_attention,
    "attnkit.ops.write_kv_cache.write_kv_cache": attnkit.write_kv_cache,
    "attnkit.planner.plan.Plan": attnkit.Plan,
}
"""The private paths in pickles of 0.1.0, and what each means. A file that moves must leave its names behind."""
RELEASED_TUPLES = {"attnkit.ops.mla_preprocess.options.Options": 4, "attnkit.planner.plan.Piece": 7}
"""With the number of fields that were saved."""
RELEASED_ELSEWHERE = [
    *(f"attnkit.compat.transformers.norms.{kind}Norm" for kind in ("Llama", "T5", "Gemma", "Plain")),
    *(f"attnkit.compat.transformers.norms.{kind}Norm" for kind in ("Cohere", "Olmo", "Torch")),
    "attnkit.compat.transformers.attention.WarnsOfWeights",
    "attnkit.compat.transformers.cache.GrowingLayer",
    "attnkit.compat.transformers.cache.GrowsItsCaches",
    "attnkit.compat.transformers.latent.AbsorbsLatents",
    "attnkit.compat.transformers.mixins._empty",
    "attnkit.compat.transformers.patching._Setting",
    "attnkit.compat.transformers.patching.patch",
    "attnkit.compat.transformers.patching.unpatch",
    "attnkit.compat.transformers.report.Report",
    "attnkit.compat._install.install",
    "attnkit.distributed._decode.decode_attention",
    "attnkit.distributed._head_parallel.head_parallel_attention",
    "attnkit.distributed._ring.ring_attention",
    "attnkit.distributed._sharding.Sharding",
]
RELEASED_DROP_INS = {
    "_flash_attn._kvcache": ["flash_attn_with_kvcache"],
    "_flash_attn.ops._fused_norm": ["dropout_add_norm"],
    "_torch_npu._atb_attention": [
        *("_npu_flash_attention", "_npu_flash_attention_unpad"),
        *("_npu_paged_attention", "_npu_paged_attention_mla", "_npu_paged_attention_splitfuse"),
    ],
    "_torch_npu._cache": ["_npu_reshape_and_cache", "npu_format_cast", "npu_scatter_pa_kv_cache"],
    "_torch_npu._fused_infer": ["npu_fused_infer_attention_score", "npu_fused_infer_attention_score_v2"],
    "_torch_npu._fusion": ["npu_fusion_attention"],
    "_torch_npu._gather": ["npu_gather_pa_kv_cache"],
    "_torch_npu._latent_cache": ["npu_kv_rmsnorm_rope_cache"],
    "_torch_npu._merge": ["npu_attention_update"],
    "_torch_npu._mla_preprocess": ["npu_mla_preprocess"],
    "_torch_npu._norms": ["npu_add_rms_norm", "npu_gemma_rms_norm", "npu_rms_norm"],
    "_torch_npu._older_infer": ["npu_incre_flash_attention", "npu_prompt_flash_attention"],
    "_torch_npu._quantise": ["npu_dynamic_quant"],
    "_torch_npu._quantised_norms": ["npu_add_rms_norm_dynamic_quant", "npu_add_rms_norm_quant"],
    "_torch_npu._ring_mla": ["npu_ring_mla"],
    "_torch_npu._rotary": ["npu_interleave_rope", "npu_rotary_mul"],
    "_torch_npu._unfilled": [f"_npu_fused_infer_attention_score{version}_infer_output" for version in ("", "_v2")],
}
"""By their private modules under `attnkit.compat`. The modules that mirror FlashAttention's never move."""


def preprocess():
    call = mla.without_ignored(mla.make_call(cache_mode="combined", dtype=torch.float32)) | {"return_q_latent": False}
    arguments = [call.pop(name, None) for name in mla.CALL_ARGUMENTS]
    return attnkit.nn.MLAPreprocess(**call), arguments


SAVED = {
    "norms": lambda: [attnkit.nn.RMSNorm(8), attnkit.nn.LayerNorm(8)],
    "MLA": lambda: attnkit.nn.MLAAttention(preprocess()[0], torch.randn(3, 8, 64), torch.randn(128, 24), 0.1),
    "plan": lambda: attnkit.plan(1, [5, 9], num_heads=2),
    "metadata": lambda: attnkit.flash_attn_metadata(2, 2, 8, batch_size=1, max_seqlen_q=3, max_seqlen_kv=3),
    "functions": lambda: list(RELEASED.values()),
    "distributed": lambda: [getattr(attnkit.distributed, name) for name in attnkit.distributed.__all__],
    "install": lambda: attnkit.compat.install,
}


@pytest.mark.parametrize("make", SAVED.values(), ids=SAVED)
def test_a_pickle_names_only_public_paths(make):
    class Recorder(pickle.Unpickler):
        def find_class(self, module, name):
            named.add(f"{module}.{name}")
            return super().find_class(module, name)

    named, saved, file = set(), make(), io.BytesIO()
    repr(saved)  # which fills a plan's cache
    Recorder(io.BytesIO(pickle.dumps(saved))).load()
    torch.save(saved, file)
    named.update(torch.serialization.get_unsafe_globals_in_checkpoint(io.BytesIO(file.getvalue())))
    assert set() < {path for path in named if path.startswith("attnkit")} <= PUBLIC


def test_a_module_loads_where_only_its_class_is_allowed():
    (module, arguments), file = preprocess(), io.BytesIO()
    torch.save(module, file)
    with torch.serialization.safe_globals([attnkit.nn.MLAPreprocess, set]):
        loaded = torch.load(io.BytesIO(file.getvalue()))
    assert_identical(loaded(*arguments), module(*arguments))


def test_every_released_path_still_leads_to_its_object():
    assert {path: pkgutil.resolve_name(":".join(path.rsplit(".", 1))) for path in RELEASED} == RELEASED
    for path, fields in RELEASED_TUPLES.items():
        assert pkgutil.resolve_name(":".join(path.rsplit(".", 1)))(*range(fields))[:fields] == tuple(range(fields))
    assert all(callable(pkgutil.resolve_name(":".join(path.rsplit(".", 1)))) for path in RELEASED_ELSEWHERE)


@pytest.mark.parametrize(("module", "names"), RELEASED_DROP_INS.items(), ids=RELEASED_DROP_INS)
def test_a_released_pickle_of_a_drop_ins_function_loads(module, names):
    assert [pickle.loads(f"cattnkit.compat.{module}\n{name}\n.".encode()).__name__ for name in names] == names


def test_a_released_file_loads_where_only_its_class_is_allowed(monkeypatch):
    file = io.BytesIO()
    with monkeypatch.context() as released:
        released.setattr(attnkit.nn.RMSNorm, "__module__", "attnkit.nn._norm")
        torch.save(attnkit.nn.RMSNorm(8), file)
    with torch.serialization.safe_globals([attnkit.nn.RMSNorm, set]):
        assert type(torch.load(io.BytesIO(file.getvalue()))) is attnkit.nn.RMSNorm
