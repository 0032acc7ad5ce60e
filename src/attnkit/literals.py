"""The values that the options of the public functions take, as types for a type checker and for your annotations.

The usual spellings of each name are listed, although some operators ignore its case. An option that has names
also takes upstream's number for each, as an `int` or an `IntEnum`.

Example:
    ```python
    from attnkit.literals import MaskMode

    mode: MaskMode = "causal"
    ```
"""

from enum import IntEnum
from typing import Literal, TypeAlias

import torch

BackendName: TypeAlias = Literal["cpu", "triton", "torch", "reference"]

# flash_attn, and the operators that share its arguments

MaskMode: TypeAlias = Literal["none", "causal", "band", "NONE", "CAUSAL", "BAND"] | int
PaddedLayout: TypeAlias = Literal["BSND", "BNSD", "bsnd", "bnsd"]
Layout: TypeAlias = Literal[PaddedLayout, "TND", "tnd"]
PagedLayout: TypeAlias = Literal["PA_BBND", "PA_BNBD", "PA_NZ", "pa_bbnd", "pa_bnbd", "pa_nz"]
KvLayout: TypeAlias = Literal[Layout, PagedLayout]
Precision: TypeAlias = Literal["int8"]
QueryQuantMode: TypeAlias = Literal[0, 3, 7] | IntEnum
KvQuantMode: TypeAlias = Literal[0, 1, 2, 3, 4, 5, 6, 7] | IntEnum
HalfDtype: TypeAlias = torch.dtype | Literal["float16", "bfloat16", "half", "torch.float16", "torch.bfloat16"]
OutDtype: TypeAlias = HalfDtype | Literal["float32", "float", "torch.float32"]

# plan

PlanLayout: TypeAlias = Literal[Layout, "BSH", "NBSD", "NTD", "bsh", "nbsd", "ntd"] | int
PlanDtype: TypeAlias = (
    Literal["float32", "float16", "bfloat16", "float8_e4m3fn", "float4", "int32", "int8", "int4"]
    | Literal["FLOAT32", "FLOAT16", "BFLOAT16", "FLOAT8_E4M3FN", "FLOAT4", "INT32", "INT8", "INT4"]
    | Literal["fp32", "fp16", "bf16", "fp8", "fp4", "FP32", "FP16", "BF16", "FP8", "FP4"]
    | Literal["torch.float32", "torch.float16", "torch.bfloat16", "torch.float8_e4m3fn", "torch.int32", "torch.int8"]
    | torch.dtype
    | int
)
SparseMode: TypeAlias = Literal[0, 1, 2, 3, 4] | IntEnum

# The norms

NormQuant: TypeAlias = Literal["static", "dynamic_symmetric", "dynamic_asymmetric"]
NormType: TypeAlias = (
    Literal["layer_norm", "rms_norm", "rms_norm_forward", "rms_norm_backward", "gather_pre_rms_norm"]
    | Literal["LAYER_NORM", "RMS_NORM", "RMS_NORM_FORWARD", "RMS_NORM_BACKWARD", "GATHER_PRE_RMS_NORM"]
    | int
)

# linear

WeightDtype: TypeAlias = Literal["int8", "int4"]

# patch

CacheDtype: TypeAlias = Literal["int8"]

# swiglu

GateActivation: TypeAlias = Literal["silu", "gelu", "gelu_tanh"]

# mla_preprocess

MlaQuantMode: TypeAlias = Literal["per_tensor_asymm", "per_token_symm", "per_token_asymm", "none"] | int
MlaCacheMode: TypeAlias = Literal["combined", "split", "int8_nz", "nz"] | int

# unpad_flash_attention: our names, and then those of upstream's enums

UnpadType: TypeAlias = (
    Literal["nd", "dynamic_batch", "encoder", "alibi", "decoder", "dynamic_batch_decoder", "relay", "fp32", "mla"]
    | Literal["mla_high_precision", "prefix_cache", "razor_fusion"]
    | Literal["UNPAD_FLASH_ATTENTION_ND", "UNPAD_DYNAMIC_BATCH_FLASH_ATTENTION", "UNPAD_FLASH_ATTENTION_ENCODER_ND"]
    | Literal["UNPAD_ALIBI_FLASH_ATTENTION_ND", "UNPAD_FLASH_ATTENTION_DECODER_ND", "UNPAD_FLASH_ATTENTION_FP32_ND"]
    | Literal["UNPAD_DYNAMIC_BATCH_FLASH_ATTENTION_DECODER", "RELAY_ATTENTION_DECODER_ND"]
    | Literal["MULTI_LATENT_ATTENTION_COMBINE_CACHE", "MULTI_LATENT_ATTENTION_HIGH_PRECISION_COMBINE_CACHE"]
    | Literal["UNPAD_FLASH_ATTENTION_ENCODER_PREFIX_CACHE_ND", "UNPAD_FLASH_ATTENTION_RAZOR_FUSION"]
    | int
)
UnpadMaskType: TypeAlias = (
    Literal["none", "norm", "alibi", "look_ahead", "swa_norm", "swa_compress", "causal_mask"]
    | Literal["alibi_compress", "alibi_compress_sqrt", "alibi_compress_left_align", "alibi_compress_128"]
    | Literal["MASK_TYPE_NONE", "MASK_TYPE_NORM", "MASK_TYPE_ALIBI", "MASK_TYPE_LOOK_AHEAD", "MASK_TYPE_SWA_NORM"]
    | Literal["MASK_TYPE_SWA_COMPRESS", "MASK_TYPE_CAUSAL_MASK", "MASK_TYPE_ALIBI_COMPRESS"]
    | Literal["MASK_TYPE_ALIBI_COMPRESS_SQRT", "MASK_TYPE_ALIBI_COMPRESS_LEFT_ALIGN", "MASK_TYPE_ALIBI_COMPRESS_128"]
    | int
)
UnpadScaleType: TypeAlias = Literal["tor", "logn", "logn_fp32", "SCALE_TOR", "SCALE_LOGN", "SCALE_LOGN_FP32"] | int
UnpadQuantType: TypeAlias = (
    Literal["undefined", "dequant_fusion", "qkv_offline", "qkv_online"]
    | Literal["TYPE_QUANT_UNDEFINED", "TYPE_DEQUANT_FUSION", "TYPE_QUANT_QKV_OFFLINE", "TYPE_QUANT_QKV_ONLINE"]
    | int
)
UnpadCacheType: TypeAlias = Literal["norm", "cycle", "CACHE_TYPE_NORM", "CACHE_TYPE_CYCLE"] | int
UnpadShapeType: TypeAlias = Literal[PaddedLayout, "TYPE_BSND", "TYPE_BNSD"] | int
