"""Attention over sequences that are spread across the ranks of a `torch.distributed` group."""

from attnkit.distributed._decode import decode_attention
from attnkit.distributed._head_parallel import head_parallel_attention
from attnkit.distributed._ring import ring_attention
from attnkit.distributed._sharding import Sharding

__all__ = ["Sharding", "decode_attention", "head_parallel_attention", "ring_attention"]

for _name in __all__:  # so that a pickle names the public path
    globals()[_name].__module__ = __name__
