"""Calls of `write_kv_cache`, and what a cache holds, in plain PyTorch."""

import torch

PAGES, PAGE_SIZE, SEQUENCES, POSITIONS = 5, 4, 2, 300
INT8, INT4, FP8, FP4 = torch.int8, torch.int32, torch.float8_e4m3fn, torch.uint8
PER_ITEM = {INT4: 8, FP4: 2}
FP4_VALUES = torch.tensor([0, 0.5, 1, 1.5, 2, 3, 4, 6], dtype=torch.float64)


def in_layout(cache, layout):
    """A PA_BBND cache, as a view in another layout."""
    if layout == "PA_NZ":
        return cache.unflatten(-1, (-1, 32 if cache.element_size() == 1 else 16)).permute(0, 2, 3, 1, 4)
    return cache.transpose(1, 2) if layout == "PA_BNBD" else cache


def by_slot(cache, layout="PA_BBND"):
    """(slots, heads, items)"""
    order = {"PA_BBND": (0, 1, 2, 3), "PA_BNBD": (0, 2, 1, 3), "PA_NZ": (0, 3, 1, 2, 4)}[layout]
    return cache.permute(order).flatten(3).flatten(0, 1)


def codes_of(stored):
    if stored.dtype not in PER_ITEM:
        return stored.double()
    octets = stored.contiguous().view(torch.uint8).long()
    nibbles = torch.stack([octets % 16, octets // 16], -1).flatten(-2)
    return (torch.cat([FP4_VALUES, -FP4_VALUES])[nibbles] if stored.dtype == FP4 else (nibbles + 8) % 16 - 8).double()


def make_call(stored, mode=0, *, layout="PA_BBND", offsets=False, heads=3, size=64, slots=(5, -1, 19, 0), pages=PAGES):
    """bfloat16 tokens, and caches and scales that hold something already."""
    call = {"slots": torch.as_tensor(slots), "layout_kv": layout}
    count = len(slots)
    scale_shape = [
        *((heads, size), (SEQUENCES, POSITIONS), (heads,), (SEQUENCES, heads, POSITIONS)),
        *((pages, PAGE_SIZE), (pages, heads, PAGE_SIZE)),
        *((1, SEQUENCES, heads, POSITIONS, size // 32), (SEQUENCES, heads, 2, 1)),
    ][mode]
    for side in "kv":
        call[side] = (torch.randn(count, heads, size) * torch.rand(count, heads, 1) * 4).bfloat16()
        cache = torch.randint(1, 8, (pages, PAGE_SIZE, heads, size // PER_ITEM.get(stored, 1))).to(stored)
        call[f"{side}_cache"] = in_layout(cache, layout).contiguous()
        if stored in (INT8, INT4, FP8, FP4):
            scale = (torch.rand(scale_shape) + 1) / (4 if stored == INT4 else 64)
            call |= {f"{side}_scale": scale.to(torch.uint8) if mode == 6 else scale, f"{side}_quant_mode": mode}
            if offsets:
                call[f"{side}_offset"] = torch.randn(scale_shape)
    if mode in (1, 3, 6, 7):
        tokens = torch.arange(count)
        call["positions"] = torch.stack([tokens % SEQUENCES, (POSITIONS - 1 + 131 * tokens) % POSITIONS], 1)
    return call


def scale_of_token(call, name, token):
    """The token's entries of a scale or an offset, as a view: (heads or 1, channels or groups or 1)."""
    scale, (page, offset) = call[name], divmod(int(call["slots"][token]), PAGE_SIZE)
    b, j = call["positions"][token].tolist() if "positions" in call else (0, 0)
    every = slice(None)
    index = [
        *((), (b, j, None, None), (every, None), (b, every, j, None)),
        *((page, offset, None, None), (page, every, offset, None), (0, b, every, j), (b, every, j // 256)),
    ][call[f"{name[0]}_quant_mode"]]
    return scale[index]


def copied(call):
    return {name: x.clone() if isinstance(x, torch.Tensor) else x for name, x in call.items()}


def assert_same_bits(call, expected):
    for name, tensor in call.items():
        if isinstance(tensor, torch.Tensor):
            bits = (x.detach().flatten().clone(memory_format=torch.contiguous_format) for x in (tensor, expected[name]))
            assert torch.equal(*(x.view(torch.uint8) for x in bits)), f"{name} differs"
