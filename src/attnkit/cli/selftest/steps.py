"""The self-test of short sequences of calls, such as a decode step, which cover all the other operators.

Each case compares its results with the reference backend's.
"""

from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple, get_args

import torch
from torch import Tensor

import attnkit
from attnkit.backends import checks_contents
from attnkit.cli.options import Target, run_on
from attnkit.literals import GateActivation
from attnkit.samples import ShuffledPages, distance, int32

_BF16 = torch.bfloat16
_ALLOWED = {
    _BF16: 2 * torch.finfo(_BF16).eps,  # a rounding of the probabilities, and one of each side's result
    torch.float32: 4 * torch.finfo(torch.float32).eps,  # a merged lse went through two logarithms on each side
}


class StepCase(NamedTuple):
    """A function that makes a few calls, such as a decode step, and one that draws its arguments."""

    title: str
    function: Callable[..., tuple[Tensor, ...]]
    arguments: Callable[[], dict[str, Any]]

    @property
    def name(self) -> str:
        return f"{'bfloat16':8}  {self.title}"

    def share_of_allowed_error(self, target: Target) -> float:
        """Return the worst relative L2 error among the step's results, as a share of the error allowed."""
        with torch.random.fork_rng([]):
            torch.default_generator.manual_seed(0)
            arguments = self.arguments()
        results = run_on(target, self.function, arguments)
        with attnkit.backend("reference"):
            expected = self.function(**arguments)
        shares = [distance(x.double(), y.double()) / _ALLOWED[x.dtype] for x, y in zip(results, expected, strict=True)]
        return torch.tensor(shares, dtype=torch.float64).max().item()  # which, unlike Python's max, keeps a NaN


def _normal(*shape: int) -> Tensor:
    return torch.randn(shape).to(_BF16)


def _serving(heads: int, kv_heads: int, size: int, stored: torch.dtype = _BF16) -> dict[str, Any]:
    """Return the arguments of `_decode` for two sequences in a paged cache."""
    lengths = (1500, 45)
    pages = ShuffledPages.allocate(lengths, 128)
    arguments = {"q": _normal(2, 1, heads, size), "new": _normal(2, kv_heads, size), "lengths": int32(lengths)}
    arguments |= {"table": pages.table, "slots": pages.slots[[lengths[0] - 1, -1]]}
    cache = pages.cache(_normal(sum(lengths), kv_heads, size) * (1 if stored == _BF16 else 16)).to(stored)
    return arguments | {"cache": cache, "scale": None if stored == _BF16 else torch.full(cache.shape[:2], 1 / 16)}


def _decode(
    q: Tensor, new: Tensor, lengths: Tensor, table: Tensor, slots: Tensor, cache: Tensor, scale: Tensor | None
) -> tuple[Tensor, ...]:
    """Write a token and attend. A GPU captures that while the lengths are 0, and replays it once they are set."""
    cache, used, scale = cache.clone(), lengths.clone(), None if scale is None else scale.clone()
    k_scales: dict[str, Any] = {} if scale is None else {"k_scale": scale, "k_quant_mode": 4}
    scales = k_scales | {name.replace("k", "v"): value for name, value in k_scales.items()}

    def step() -> Tensor:
        attnkit.write_kv_cache(new, None, cache, None, slots, **k_scales)
        return attnkit.flash_attn(q, cache, cache[..., :512], block_table=table, seqused_kv=used, **scales)

    out = step()
    if not checks_contents(q):  # a backend that reads the lengths cannot be captured
        used.zero_()
        with torch.cuda.device(q.device):
            with torch.cuda.graph(graph := torch.cuda.CUDAGraph(), stream=torch.cuda.Stream()):
                out = step()
            used.copy_(lengths)
            cache.view(torch.uint8)[slots // 128, slots % 128] = 0  # for the replay to write again
            graph.replay()
            torch.cuda.synchronize()
    return out, cache[slots[0] // 128, slots[0] % 128].to(_BF16)


def _merged(q: Tensor, k: Tensor) -> tuple[Tensor, ...]:
    outs, lses = zip(*(attnkit.flash_attn(q, x, x, return_softmax_lse=True) for x in k.chunk(3, 1)), strict=True)
    return attnkit.merge_attention_states(outs, lses)


def _huge_scores(v: Tensor) -> tuple[Tensor, ...]:
    x = torch.full_like(v, 30000)
    return (attnkit.flash_attn(x, x, v),)


def _unpad(**arguments: Any) -> tuple[Tensor, ...]:
    return (attnkit.unpad_flash_attention(**arguments),)


def _cascade() -> dict[str, Any]:
    own = {f"{side}_tensor_list": [_normal(n, 2, 64) for n in (70, 5, 300)] for side in "kv"}
    shared = {f"{side}_share_tensor_list": [_normal(333, 2, 64)] for side in "kv"}
    lengths = {"kv_seq_len": [400, 5, 600], "kv_share_map": [0, -1, 0], "kv_share_len": [333]}
    return {"q": _normal(3, 8, 64), "type": "relay", **own, **shared, **lengths}


def _razor() -> dict[str, Any]:
    sizes = {"razor_len": 300, "tile_q": 2, "tile_kv": 2, "text_q_len": 40, "text_kv_len": 40}
    reaches = {"pre_tokens": 128, "next_tokens": 256}
    return {name: _normal(640, 1, 128) for name in "qkv"} | {"type": "razor_fusion", **sizes, **reaches}


def _int8_prefill() -> dict[str, Any]:
    quantised = {name: (_normal(50, 2, 64) * 32).clamp(-127, 127).to(torch.int8) for name in "qkv"}
    steps = {"qk_descale": 32**-2, "pv_descale": 1 / 32, "p_scale": 1 / 127}
    scales = {name: torch.full((2,), step) for name, step in steps.items()}
    return {**quantised, **scales, "kv_seq_len": [32, 18], "quant_type": "qkv_offline", "out_data_type": _BF16}


def _rotary(table_width: int) -> dict[str, Any]:
    tables = {name: torch.randn(50, table_width) for name in ("cos", "sin")}
    return {
        "q": _normal(2, 131, 5, 77),
        "k": _normal(2, 131, 2, 77),
        "positions": torch.randint(50, (2, 131)),
        **tables,
    }


def _rotated(q: Tensor, k: Tensor, **arguments: Any) -> tuple[Tensor, ...]:
    """Return the rotated q and k, and the gradient of q."""
    leaf = q.detach().requires_grad_()
    q_out, k_out = attnkit.rope(leaf, k, **arguments)
    return q_out.detach(), k_out.detach(), *torch.autograd.grad(q_out, leaf, q)


def _gated(x: Tensor, dout: Tensor) -> tuple[Tensor, ...]:
    """Return each activation's result on the halves of x, and then their gradients."""
    gate, up = x.detach().requires_grad_().chunk(2, -1)
    outs = [attnkit.swiglu(gate, up, activation=name) for name in get_args(GateActivation)]
    gradients = [gradient for out in outs for gradient in torch.autograd.grad(out, (gate, up), dout)]
    return *(out.detach() for out in outs), *gradients


def _to_index(queries: int, keys: int, heads: int) -> dict[str, Any]:
    """Small integers, so that no rounding swaps two keys."""
    shapes = {"q": (1, queries, heads, 72), "k": (1, keys, 1, 72), "weights": (1, queries, heads)}
    return {name: _normal(*shape).round() for name, shape in shapes.items()}


def _indexed(**tensors: Any) -> tuple[Tensor, ...]:
    indices, scores = attnkit.lightning_indexer(**tensors, topk=50, mask_mode="causal", return_scores=True)
    return indices.float(), scores.masked_fill(indices < 0, 0)


STEP_CASES = (
    StepCase("cache write and decode", _decode, partial(_serving, 8, 2, 128)),
    StepCase("the same with int8", _decode, partial(_serving, 8, 2, 128, torch.int8)),
    StepCase("the same with fp8", _decode, partial(_serving, 8, 2, 128, torch.float8_e4m3fn)),
    StepCase("the same with MLA's latent cache", _decode, partial(_serving, 16, 1, 576)),
    StepCase("merge_attention_states", _merged, lambda: {"q": _normal(2, 5, 4, 64), "k": _normal(2, 96, 2, 64)}),
    StepCase("scores of 10 billion", _huge_scores, lambda: {"v": _normal(1, 40, 1, 128)}),
    StepCase("unpad_flash_attention, relay over tensor lists", _unpad, _cascade),
    StepCase("unpad_flash_attention, razor_fusion", _unpad, _razor),
    StepCase("unpad_flash_attention, int8 prefill", _unpad, _int8_prefill),
    StepCase("lightning_indexer, prefill", _indexed, partial(_to_index, 37, 77, 5)),
    StepCase("the same, decode", _indexed, partial(_to_index, 1, 1500, 20)),
    StepCase("rope, with gradients", _rotated, partial(_rotary, 70)),
    StepCase("the same, interleaved", partial(_rotated, interleaved=True, half_tables=True), partial(_rotary, 35)),
    StepCase("swiglu, with gradients", _gated, lambda: {"x": 2 * _normal(67, 2 * 1029), "dout": _normal(67, 1029)}),
)
