"""`rope` and `swiglu` as models write them, in any precision."""

import torch
from torch.nn import functional


def rope(q, k, cos, sin, *, interleaved=False, layout="BSND", positions=None, half_tables=False, precision=None):
    def table(x):
        x = x.to(precision or torch.float64)
        x = x if positions is None else x[positions.long()]
        if half_tables:
            x = x.repeat_interleave(2, -1) if interleaved else torch.cat([x, x], -1)
        return x if x.ndim == q.ndim else x.unsqueeze(-3 if layout.upper() == "BNSD" else -2)

    def rotated(x):
        x, rest = x.to(cos.dtype).split([cos.shape[-1], x.shape[-1] - cos.shape[-1]], -1)
        if interleaved:
            turned = torch.stack([-x[..., 1::2], x[..., ::2]], -1).flatten(-2)
        else:
            turned = torch.cat([-x[..., x.shape[-1] // 2 :], x[..., : x.shape[-1] // 2]], -1)
        return torch.cat([x * cos + turned * sin, rest], -1)

    cos, sin = table(cos), table(sin)
    return rotated(q), None if k is None else rotated(k)


def swiglu(gate, up, *, activation="silu", precision=torch.float64):
    gate, up = gate.to(precision), up.to(precision)
    if activation == "silu":
        return functional.silu(gate) * up
    return functional.gelu(gate, approximate="tanh" if activation == "gelu_tanh" else "none") * up
