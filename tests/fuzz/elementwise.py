"""Valid calls of `rope` and `swiglu`, and their results by the formulas."""

import torch

from tests.support import rope_formula

_FLOATS = (torch.float16, torch.bfloat16, torch.float32)
_WIDTHS = (1, 2, 7, 16, 17, 32, 34, 64, 100, 130)


def rope(random, large):
    layout, dtype = random.choice(["BSND", "BNSD", "TND"]), random.choice(_FLOATS)
    axes, half_tables = layout.replace("T", "S"), random.random() < 0.5
    sizes = {"B": random.randint(1, 3), "S": random.randint(0, 5), "N": random.randint(1, 4)}
    sizes |= {"S": 300, "D": 130} if large else {"D": random.choice(_WIDTHS)}
    width = random.choice([sizes["D"] // 2, random.randint(0, sizes["D"] // 2)]) * (1 if half_tables else 2)
    tokens = [*random.choice([(), (1,), (sizes["B"],)] if "B" in axes else [()]), sizes["S"]]

    def heads(count):
        return torch.randn([count if axis == "N" else sizes[axis] for axis in axes]).to(dtype)

    call = {"q": heads(sizes["N"]), "k": heads(random.randint(0, 2)) if random.random() < 0.7 else None}
    form = random.choice(["positions", "tokens", "like q"])
    if form == "positions":
        rows = [random.randint(1, 9)]
        call["positions"] = torch.randint(rows[0], tokens, dtype=random.choice([torch.int32, torch.int64]))
    elif form == "like q":
        rows = [random.choice([1, sizes[axis]]) if axis != "N" or call["k"] is None else 1 for axis in axes[:-1]]
    else:
        rows = tokens
    call |= {name: torch.randn(*rows, width).to(random.choice(_FLOATS)) for name in ("cos", "sin")}
    return call | {"layout": layout, "interleaved": random.random() < 0.5, "half_tables": half_tables}


def rotated(call):
    return [x for x in rope_formula.rope(**call) if x is not None]


def swiglu(random, large):
    shape = [random.randint(0, 4) for _ in range(random.randint(0, 3))] + [random.choice(_WIDTHS)]
    gate, up = torch.randn(2, *((70, 1001) if large else shape)).to(random.choice(_FLOATS))
    return {"gate": 3 * gate, "up": up, "activation": random.choice(["silu", "gelu", "gelu_tanh"])}


def gated(call):
    return [rope_formula.swiglu(**call)]
