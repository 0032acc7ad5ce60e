"""What the four inference attention operators do alike."""

import torch
from torch import Tensor

from attnkit.compat._torch_npu._arguments import wrong_shape
from attnkit.compat._torch_npu._layouts import Layout
from attnkit.compat._torch_npu._storage import Call
from attnkit.ops.flash_attn import flash_attn


def attend(call: Call, layout: Layout, with_lse: bool) -> tuple[Tensor, Tensor]:
    if not with_lse:
        out = flash_attn(**call)
        return layout.output.result(out), out.new_empty(0, dtype=torch.float32)
    out, lse = flash_attn(**call, return_softmax_lse=with_lse)
    lse = lse.unsqueeze(-1)
    return layout.output.result(out), torch.permute_copy(lse, (1, 0, 2)) if lse.dim() == 3 else lse


def add_scales(call: Call, side: str, scale: Tensor | None, offset: Tensor | None, mode: int) -> None:
    """For quantised keys or values. The modes have the same numbers in `flash_attn`."""
    if scale is not None or offset is not None or mode:
        call |= {f"{side}_scale": scale, f"{side}_offset": offset, f"{side}_quant_mode": mode}


def add_joint_scales(call: Call, scale: Tensor | None, offset: Tensor | None, mode: int = 0) -> None:
    """The older way: those of the keys and of the values in one tensor."""
    for name, both in (("antiquant_scale", scale), ("antiquant_offset", offset)):
        if both is not None and both.shape[:1] != (2,):
            raise wrong_shape(name, both, "(2, ...): for the keys, and for the values")
    for index, side in enumerate("kv"):
        add_scales(call, side, None if scale is None else scale[index], None if offset is None else offset[index], mode)
