"""The operators of torch_npu, on attnkit."""

from attnkit.compat._torch_npu import (
    _activations,
    _atb_attention,
    _cache,
    _fusion,
    _inference,
    _latent_cache,
    _matmul,
    _mla_prolog,
    _norms,
    _preallocated,
    _quantisation,
    _rotary,
    _sampling,
    _sparse,
    atb,
)
from attnkit.compat._torch_npu._operator import OPERATORS
from attnkit.runtime.pickles import keep_loadable

_MODULES = (
    _activations, _atb_attention, _cache, _fusion, _inference, _latent_cache, _matmul, _mla_prolog, _norms,
    _preallocated, _quantisation, _rotary, _sampling, _sparse, atb,
)  # fmt: skip
"""Importing one registers its `@operator`s. Those of vllm-ascend, and the `.out` forms, are only in `torch.ops`."""
_ADAPTERS = {name: f for (namespace, name), f in OPERATORS.items() if namespace != "_C_ascend" and "." not in name}

__all__ = sorted(_ADAPTERS.keys() - atb.__all__)
globals().update({name: _ADAPTERS[name] for name in __all__})

# Pickles from 0.1.0 name the modules that these functions were in.
_MOVED = {
    "_fused_infer": ["npu_fused_infer_attention_score", "npu_fused_infer_attention_score_v2"],
    "_gather": ["npu_gather_pa_kv_cache"],
    "_merge": ["npu_attention_update"],
    "_mla_preprocess": ["npu_mla_preprocess"],
    "_older_infer": ["npu_incre_flash_attention", "npu_prompt_flash_attention"],
    "_quantise": ["npu_dynamic_quant"],
    "_quantised_norms": ["npu_add_rms_norm_dynamic_quant", "npu_add_rms_norm_quant"],
    "_ring_mla": ["npu_ring_mla"],
    "_unfilled": ["_npu_fused_infer_attention_score_infer_output", "_npu_fused_infer_attention_score_v2_infer_output"],
}
keep_loadable({f"{__name__}.{module}.{name}": _ADAPTERS[name] for module, names in _MOVED.items() for name in names})
