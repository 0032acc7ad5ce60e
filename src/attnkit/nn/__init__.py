"""Modules that run on attnkit's operators."""

from attnkit.nn._norm import LayerNorm, RMSNorm

__all__ = ["LayerNorm", "RMSNorm"]
