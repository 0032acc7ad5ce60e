"""Times an unchanged diffusers UNet, with random weights, on PyTorch's attention and after `install("sdpa")`.

It is a narrow Stable Diffusion 1.5: a 64 x 64 latent is 4096 tokens, which attend to each other and to a prompt of 77.
The two sides take turns, so a busy machine slows both alike.
"""

import time
from collections.abc import Callable
from typing import Annotated, Any

import diffusers
import torch
import typer

from attnkit.compat import install, uninstall

PROMPT_TOKENS, PROMPT_WIDTH = 77, 768


def unet(width: int) -> Any:
    model: Any = diffusers.UNet2DConditionModel
    return model(
        block_out_channels=(width, 2 * width),
        down_block_types=("CrossAttnDownBlock2D", "DownBlock2D"),
        up_block_types=("UpBlock2D", "CrossAttnUpBlock2D"),
        layers_per_block=1,
        attention_head_dim=width // 40,  # diffusers' name for the number of heads
        cross_attention_dim=PROMPT_WIDTH,
    )


def compare(name: str, step: Callable[[], torch.Tensor], rounds: int) -> None:
    seconds: dict[object, list[float]] = {uninstall: [], install: []}
    results = {}
    for _ in range(rounds):
        for switch in (install, uninstall):
            switch("sdpa")
            start = time.perf_counter()
            results[switch] = step()
            seconds[switch].append(time.perf_counter() - start)
    stock, ours = (min(seconds[switch]) for switch in (uninstall, install))
    error = (results[install] - results[uninstall]).norm() / results[uninstall].norm()
    print(f"{name}: stock {stock:.2f} s, attnkit {ours:.2f} s, {stock / ours:.2f}x; results differ by {error:.0e}")


def main(
    latent: Annotated[int, typer.Option(min=2, help="The latent's height and width.")] = 64,
    width: Annotated[int, typer.Option(min=160, help="The first level's channels, a multiple of 160.")] = 160,
    rounds: Annotated[int, typer.Option(min=1, help="Each side's time is the least of so many.")] = 3,
) -> None:
    model = unet(width)
    inputs = torch.randn(1, 4, latent, latent), 500, torch.randn(1, PROMPT_TOKENS, PROMPT_WIDTH)

    @torch.no_grad()
    def denoise() -> torch.Tensor:
        return model(*inputs).sample

    def train() -> torch.Tensor:
        model.zero_grad()
        model(*inputs).sample.square().mean().backward()
        return model.conv_in.weight.grad

    compare("denoising step", denoise, rounds)
    compare("training step", train, rounds)


if __name__ == "__main__":
    typer.run(main)
