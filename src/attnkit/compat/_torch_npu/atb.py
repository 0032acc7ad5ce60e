"""The MLA operators of `torch_npu.atb`."""

from attnkit.compat._torch_npu._mla_preprocess import npu_mla_preprocess
from attnkit.compat._torch_npu._ring_mla import npu_ring_mla

__all__ = ["npu_mla_preprocess", "npu_ring_mla"]
