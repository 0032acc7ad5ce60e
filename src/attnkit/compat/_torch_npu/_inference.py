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
    return layout.output.result(out), (lse.T.contiguous() if lse.dim() == 2 else lse).unsqueeze(-1)


def joint_scales(scale: Tensor | None, offset: Tensor | None, mode: int = 0) -> Call:
    """The older way to give a quantised cache's scales: those of the keys and of the values in one tensor."""
    call: Call = {"k_quant_mode": mode, "v_quant_mode": mode}
    for kind, both in (("scale", scale), ("offset", offset)):
        if both is not None:
            if both.shape[:1] != (2,):
                raise wrong_shape(f"antiquant_{kind}", both, "(2, ...): for the keys, and for the values")
            call[f"k_{kind}"], call[f"v_{kind}"] = both.unbind()
    return call
