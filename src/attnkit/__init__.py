"""Fused attention operators for PyTorch, with the semantics of Ascend's."""

from torch.serialization import add_safe_globals as _add_safe_globals

from attnkit import compat, nn
from attnkit.backends import backend
from attnkit.compat._sdpa import scaled_dot_product_attention
from attnkit.compat.modules.patching import patch, unpatch
from attnkit.compat.modules.report import Report
from attnkit.ops.flash_attn import flash_attn
from attnkit.ops.flex_attention import flex_attention
from attnkit.ops.lightning_indexer import lightning_indexer
from attnkit.ops.linear import linear
from attnkit.ops.linear.quantise import quantise_weight
from attnkit.ops.merge_attention_states import merge_attention_states
from attnkit.ops.mla_preprocess import mla_preprocess
from attnkit.ops.mla_preprocess.lower import MlaPreprocessOptions as _MlaPreprocessOptions
from attnkit.ops.norm import ada_layer_norm, gather_pre_rms_norm, layer_norm, rms_norm, rms_norm_backward
from attnkit.ops.norm.flags import norm
from attnkit.ops.plan import flash_attn_metadata, plan
from attnkit.ops.plan.result import Piece as _Piece
from attnkit.ops.plan.result import Plan
from attnkit.ops.rope import rope
from attnkit.ops.swiglu import swiglu
from attnkit.ops.unpad_flash_attention import unpad_flash_attention
from attnkit.ops.write_kv_cache import write_kv_cache
from attnkit.runtime.pickles import keep_loadable as _keep_loadable

__version__ = "0.1.0"
__all__ = [
    "Plan",
    "Report",
    "ada_layer_norm",
    "backend",
    "compat",
    "flash_attn",
    "flash_attn_metadata",
    "flex_attention",
    "gather_pre_rms_norm",
    "layer_norm",
    "lightning_indexer",
    "linear",
    "merge_attention_states",
    "mla_preprocess",
    "nn",
    "norm",
    "patch",
    "plan",
    "quantise_weight",
    "rms_norm",
    "rms_norm_backward",
    "rope",
    "scaled_dot_product_attention",
    "swiglu",
    "unpad_flash_attention",
    "unpatch",
    "write_kv_cache",
]

# pickle stores a class or a function by its module's name, and only the public names are here to stay.
for _value in filter(callable, map(globals().get, __all__)):
    _value.__module__ = __name__
for _name in nn.__all__:
    getattr(nn, _name).__module__ = nn.__name__

_keep_loadable(
    {
        "attnkit.ops.mla_preprocess.options.Options": _MlaPreprocessOptions,
        "attnkit.ops.norm.functions.ada_layer_norm": ada_layer_norm,
        "attnkit.ops.norm.functions.gather_pre_rms_norm": gather_pre_rms_norm,
        "attnkit.ops.norm.functions.layer_norm": layer_norm,
        "attnkit.ops.norm.functions.rms_norm": rms_norm,
        "attnkit.ops.norm.functions.rms_norm_backward": rms_norm_backward,
        "attnkit.ops.plan.balance.plan": plan,
        "attnkit.ops.plan.metadata.flash_attn_metadata": flash_attn_metadata,
        "attnkit.planner.plan.Piece": _Piece,
        "attnkit.planner.plan.Plan": Plan,
    }
)

# Files from 0.1.0 name private modules, so allowing a class for `torch.load` no longer covers them.
_add_safe_globals(
    [
        (Plan, "attnkit.planner.plan.Plan"),
        (nn.LayerNorm, "attnkit.nn._norm.LayerNorm"),
        (nn.MLAAttention, "attnkit.nn._mla_attention.MLAAttention"),
        (nn.MLAPreprocess, "attnkit.nn._mla_preprocess.MLAPreprocess"),
        (nn.RMSNorm, "attnkit.nn._norm.RMSNorm"),
    ]
)
