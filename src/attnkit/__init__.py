"""Fused attention operators for PyTorch, with the semantics of Ascend's."""

from attnkit.backends import backend
from attnkit.ops.flash_attn import flash_attn

__version__ = "0.1.0"
__all__ = ["backend", "flash_attn"]
