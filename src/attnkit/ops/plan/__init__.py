"""The two ways to ask for a `Plan`."""

from attnkit.ops.plan.balance import plan
from attnkit.ops.plan.metadata import flash_attn_metadata

__all__ = ["flash_attn_metadata", "plan"]
