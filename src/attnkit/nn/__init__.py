"""Modules that run on attnkit's operators."""

from attnkit.nn._mla import MLAAttention, MLAPreprocess
from attnkit.nn._norm import LayerNorm, RMSNorm
from attnkit.nn._quantised import QuantisedWeight
from attnkit.runtime.pickles import keep_loadable as _keep_loadable

__all__ = ["LayerNorm", "MLAAttention", "MLAPreprocess", "QuantisedWeight", "RMSNorm"]

_keep_loadable(
    {"attnkit.nn._mla_attention.MLAAttention": MLAAttention, "attnkit.nn._mla_preprocess.MLAPreprocess": MLAPreprocess}
)
