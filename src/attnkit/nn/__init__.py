"""Modules that run on attnkit's operators."""

from attnkit.nn._mla_attention import MLAAttention
from attnkit.nn._mla_preprocess import MLAPreprocess
from attnkit.nn._norm import LayerNorm, RMSNorm

__all__ = ["LayerNorm", "MLAAttention", "MLAPreprocess", "RMSNorm"]
