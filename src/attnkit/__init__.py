"""Fused attention operators for PyTorch, with the semantics of Ascend's."""

from attnkit.backends import backend
from attnkit.ops.flash_attn import flash_attn
from attnkit.ops.merge_attention_states import merge_attention_states
from attnkit.ops.plan import flash_attn_metadata, plan
from attnkit.ops.write_kv_cache import write_kv_cache
from attnkit.planner.plan import Plan

__version__ = "0.1.0"
__all__ = ["Plan", "backend", "flash_attn", "flash_attn_metadata", "merge_attention_states", "plan", "write_kv_cache"]
