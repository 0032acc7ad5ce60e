"""A script: diffusers' flash backends on the drop-in give the results of its native one, and it sees no NPU."""

import torch
from diffusers import FluxTransformer2DModel
from diffusers.utils import is_torch_npu_available

torch.manual_seed(0)
sizes = {"attention_head_dim": 16, "num_attention_heads": 2, "joint_attention_dim": 8, "pooled_projection_dim": 8}
model = FluxTransformer2DModel(in_channels=4, num_layers=1, num_single_layers=1, axes_dims_rope=(4, 4, 8), **sizes)
inputs = torch.randn(2, 12, 4), torch.randn(2, 5, 8), torch.randn(2, 8), torch.rand(2)
positions = {"img_ids": torch.randn(12, 3), "txt_ids": torch.randn(5, 3)}


def step(backend):
    model.set_attention_backend(backend)
    with torch.profiler.profile() as profile:
        out = model(*inputs, **positions).sample
    assert any(event.name == "DirectAutograd" for event in profile.events()) == (backend != "native")
    return out, torch.autograd.grad(out.square().sum(), list(model.parameters()), materialize_grads=True)


assert not is_torch_npu_available()
native = step("native")
for name in ("flash", "flash_varlen"):
    torch.testing.assert_close(step(name), native, atol=1e-4, rtol=1e-4)
