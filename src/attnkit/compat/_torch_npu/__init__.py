"""The attention, cache and norm operators of torch_npu, on attnkit."""

from attnkit.compat._torch_npu import atb
from attnkit.compat._torch_npu._atb_attention import (
    _npu_flash_attention,
    _npu_flash_attention_unpad,
    _npu_paged_attention,
    _npu_paged_attention_mla,
    _npu_paged_attention_splitfuse,
)
from attnkit.compat._torch_npu._cache import (
    _npu_reshape_and_cache,
    npu_format_cast,
    npu_gather_pa_kv_cache,
    npu_scatter_pa_kv_cache,
)
from attnkit.compat._torch_npu._fusion import npu_fusion_attention
from attnkit.compat._torch_npu._inference import (
    npu_attention_update,
    npu_fused_infer_attention_score,
    npu_fused_infer_attention_score_v2,
    npu_incre_flash_attention,
    npu_prompt_flash_attention,
)
from attnkit.compat._torch_npu._norms import (
    npu_add_rms_norm,
    npu_add_rms_norm_dynamic_quant,
    npu_add_rms_norm_quant,
    npu_dynamic_quant,
    npu_gemma_rms_norm,
    npu_rms_norm,
)
from attnkit.compat._torch_npu._preallocated import (
    _npu_fused_infer_attention_score_get_max_workspace,
    _npu_fused_infer_attention_score_infer_output,
    _npu_fused_infer_attention_score_v2_get_max_workspace,
    _npu_fused_infer_attention_score_v2_infer_output,
    _npu_paged_attention_get_workspace,
)
from attnkit.compat._torch_npu._rotary import npu_interleave_rope, npu_kv_rmsnorm_rope_cache, npu_rotary_mul
from attnkit.runtime.pickles import keep_loadable

__all__ = [
    "_npu_flash_attention",
    "_npu_flash_attention_unpad",
    "_npu_fused_infer_attention_score_get_max_workspace",
    "_npu_fused_infer_attention_score_infer_output",
    "_npu_fused_infer_attention_score_v2_get_max_workspace",
    "_npu_fused_infer_attention_score_v2_infer_output",
    "_npu_paged_attention",
    "_npu_paged_attention_get_workspace",
    "_npu_paged_attention_mla",
    "_npu_paged_attention_splitfuse",
    "_npu_reshape_and_cache",
    "npu_add_rms_norm",
    "npu_add_rms_norm_dynamic_quant",
    "npu_add_rms_norm_quant",
    "npu_attention_update",
    "npu_dynamic_quant",
    "npu_format_cast",
    "npu_fused_infer_attention_score",
    "npu_fused_infer_attention_score_v2",
    "npu_fusion_attention",
    "npu_gather_pa_kv_cache",
    "npu_gemma_rms_norm",
    "npu_incre_flash_attention",
    "npu_interleave_rope",
    "npu_kv_rmsnorm_rope_cache",
    "npu_prompt_flash_attention",
    "npu_rms_norm",
    "npu_rotary_mul",
    "npu_scatter_pa_kv_cache",
]

# Pickles from 0.1.0 name the modules that these functions were in.
_MOVED: dict[str, list] = {
    "_fused_infer": [npu_fused_infer_attention_score, npu_fused_infer_attention_score_v2],
    "_gather": [npu_gather_pa_kv_cache],
    "_latent_cache": [npu_kv_rmsnorm_rope_cache],
    "_merge": [npu_attention_update],
    "_mla_preprocess": [atb.npu_mla_preprocess],
    "_older_infer": [npu_incre_flash_attention, npu_prompt_flash_attention],
    "_quantise": [npu_dynamic_quant],
    "_quantised_norms": [npu_add_rms_norm_dynamic_quant, npu_add_rms_norm_quant],
    "_ring_mla": [atb.npu_ring_mla],
    "_unfilled": [_npu_fused_infer_attention_score_infer_output, _npu_fused_infer_attention_score_v2_infer_output],
}
keep_loadable({f"{__name__}.{module}.{f.__name__}": f for module, functions in _MOVED.items() for f in functions})
