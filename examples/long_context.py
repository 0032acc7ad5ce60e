"""Prefill of a prompt that is spread over several processes, then decode from the cache that it leaves in each.

torchrun --standalone --nproc-per-node 2 examples/long_context.py
"""

import torch
import torch.distributed as dist
from torch import Tensor

import attnkit
from attnkit.distributed import Sharding, decode_attention, head_parallel_attention, ring_attention

PROMPT, NEW_TOKENS = 2001, 5
Q_HEADS, KV_HEADS, HEAD_SIZE = 8, 2, 64


def project(positions: Tensor) -> tuple[Tensor, ...]:
    """Stand in for a model's layer: return q, k and v of these tokens, which need nothing from any other token."""
    frequencies = torch.rand(Q_HEADS + 2 * KV_HEADS, HEAD_SIZE, generator=torch.Generator().manual_seed(0))
    return (positions[None, :, None, None] * frequencies).cos().split([Q_HEADS, KV_HEADS, KV_HEADS], dim=2)


def compare(name: str, result: Tensor, expected: Tensor) -> None:
    torch.testing.assert_close(result, expected)
    if dist.get_rank() == 0:
        print(f"{name}: within {(result - expected).abs().max():.1e} of one process")


def main() -> None:
    dist.init_process_group("gloo")
    rank, ranks = dist.get_rank(), dist.get_world_size()
    options = {"mask_mode": "causal", "sinks": torch.linspace(0, 4, Q_HEADS)}
    expected = attnkit.flash_attn(*project(torch.arange(PROMPT + NEW_TOKENS)), **options)  # only for the comparison

    sharding = Sharding(PROMPT)
    q, k, v = project(sharding.positions)
    for attend in (ring_attention, head_parallel_attention):
        compare(attend.__name__, sharding.gather(attend(q, k, v, sharding, **options)), expected[:, :PROMPT])

    # The prompt's keys stay where they are, and the ranks take turns to keep a new one.
    key_positions = torch.cat([sharding.positions, torch.arange(PROMPT, PROMPT + NEW_TOKENS)[rank::ranks]])
    k_cache, v_cache = torch.empty(2, 1, len(key_positions), KV_HEADS, HEAD_SIZE)
    k_cache[:, : k.shape[1]], v_cache[:, : v.shape[1]] = k, v
    outs = []
    for position in torch.arange(PROMPT, PROMPT + NEW_TOKENS).split(1):
        q, k, v = project(position)
        slot = key_positions == position  # none on the other ranks
        k_cache[:, slot], v_cache[:, slot] = k, v
        outs.append(decode_attention(q, k_cache, v_cache, key_positions, seqused_kv=position + 1, **options))
    compare("decode_attention", torch.cat(outs, dim=1), expected[:, PROMPT:])
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
