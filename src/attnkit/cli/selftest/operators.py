"""The self-test of the norms, `linear` and `mla_preprocess`, and of short sequences of calls that cover the rest.

Each case compares its results with the reference backend's. Widths are odd, so that every loop has a tail.
"""

from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial
from typing import Any, NamedTuple, get_args

import torch
from torch import Tensor

import attnkit
from attnkit.backends import checks_contents
from attnkit.cli.options import Target, run_on
from attnkit.literals import GateActivation, WeightDtype
from attnkit.samples import MlaSizes, ShuffledPages, distance, dtype_name, int32

_FLOAT32_ARITHMETIC = 2**-19  # of a result's largest value: what sums in float32 may add to its own rounding
_INT8_OFF_BY_ONE = 0.01  # the share of int8 values that may be so near a tie that they round the other way


@dataclass(frozen=True)
class NormCase:
    """One call of the norm that `function` names."""

    function: str
    dtype: torch.dtype
    shape: tuple[int, ...]
    tensors: tuple[str, ...]
    """The names of the tensor arguments besides x."""
    options: dict[str, Any] = field(default_factory=dict)

    @property
    def name(self) -> str:
        dtype, sizes = dtype_name(self.dtype), "x".join(map(str, self.shape))
        features = filter(None, (self.options.get("quant"), "residual" * ("residual" in self.tensors)))
        return f"{dtype:8}  {'norm':12}  {sizes:12}  {', '.join((self.function, *features))}"

    def arguments(self) -> dict[str, Tensor]:
        generator = torch.Generator().manual_seed(0)
        normal = partial(torch.randn, generator=generator)
        rows, width = self.shape[0], self.shape[-1]
        shapes = dict.fromkeys(("x", "residual", "grad_out"), self.shape)
        shapes |= dict.fromkeys(("weight", "bias"), (width,)) | dict.fromkeys(("scale", "shift"), (rows, width))
        tensors = {name: (2 * normal(shape) + 1).to(self.dtype) for name, shape in shapes.items()}
        tensors["indices"] = torch.randint(rows, (rows,), generator=generator)
        tensors["rstd"] = tensors["x"].float().square().mean(-1).rsqrt()
        tensors["quant_scale"] = torch.tensor(0.05)  # small enough for some int8 values to saturate
        return {name: tensors[name] for name in ("x", *self.tensors)}

    def share_of_allowed_error(self, target: Target) -> float:
        """Return the worst error among the norm's results, as a share of the error allowed."""
        function, arguments = partial(getattr(attnkit, self.function), **self.options), self.arguments()
        results = run_on(target, function, arguments)
        with attnkit.backend("reference"):  # it rounds to the inputs' dtype, so they are upcast
            exact = function(**{name: t.float() if t.is_floating_point() else t for name, t in arguments.items()})
        pairs = zip(results, exact, strict=True) if isinstance(exact, tuple) else [(results, exact)]
        return torch.stack([_share(*pair) for pair in pairs]).max().item()


_STATISTICS = {"return_mean": True, "return_variance": True, "return_rstd": True}
_ADDED = ("weight", "residual")

NORM_CASES = (
    NormCase("rms_norm", torch.bfloat16, (67, 1029), _ADDED, {"return_sum": True, "return_rstd": True}),
    NormCase("rms_norm", torch.bfloat16, (67, 1029), _ADDED, {"quant": "dynamic_symmetric", "return_sum": True}),
    NormCase("rms_norm", torch.float16, (131, 77), ("weight", "quant_scale"), {"quant": "static", "gemma": True}),
    NormCase("layer_norm", torch.float32, (3, 70001), ("weight", "bias"), _STATISTICS),
    NormCase("layer_norm", torch.float16, (67, 333), (*_ADDED, "bias"), {"quant": "dynamic_asymmetric"}),
    NormCase("ada_layer_norm", torch.bfloat16, (3, 11, 333), ("scale", "shift")),
    NormCase("gather_pre_rms_norm", torch.float16, (67, 333), (*_ADDED, "indices")),
    NormCase("rms_norm_backward", torch.bfloat16, (67, 1029), ("weight", "grad_out", "rstd")),
)


def _share(result: Tensor, expected: Tensor) -> Tensor:
    errors = (result.double() - expected).abs()
    if result.dtype == torch.int8:
        return errors.max() if errors.max() > 1 else errors.mean() / _INT8_OFF_BY_ONE
    return errors.max() / ((torch.finfo(result.dtype).eps + _FLOAT32_ARITHMETIC) * expected.abs().max())


class LinearCase(NamedTuple):
    """One call of `linear`."""

    dtype: torch.dtype
    tokens: int
    outputs: int
    channels: int
    quantised: WeightDtype | None = None
    transposed: bool = False

    @property
    def name(self) -> str:
        shape, features = f"{self.tokens}x{self.channels}", (self.quantised, "transposed" * self.transposed)
        return f"{dtype_name(self.dtype):8}  {'linear':12}  {shape:12}  {', '.join(filter(None, ('bias', *features)))}"

    def share_of_allowed_error(self, target: Target) -> float:
        generator = torch.Generator().manual_seed(0)
        shapes = {"x": (self.tokens, self.channels), "weight": (self.outputs, self.channels), "bias": (self.outputs,)}
        call = {name: torch.randn(shape, generator=generator).to(self.dtype) for name, shape in shapes.items()}
        if self.quantised:
            call["weight"], call["weight_scale"] = attnkit.quantise_weight(call["weight"], self.quantised)
        if self.transposed:
            call["weight"] = call["weight"].T.contiguous().T
        result = run_on(target, attnkit.linear, call)
        with attnkit.backend("reference"):
            exact = attnkit.linear(**{name: t.float() if t.is_floating_point() else t for name, t in call.items()})
        return _share(result, exact).item()


LINEAR_CASES = (
    LinearCase(torch.bfloat16, 1, 131, 1024),
    LinearCase(torch.bfloat16, 67, 131, 1102),
    LinearCase(torch.float16, 7, 67, 333),
    LinearCase(torch.float32, 3, 256, 334, transposed=True),
    LinearCase(torch.float32, 67, 131, 333, transposed=True),
    LinearCase(torch.bfloat16, 1, 131, 1024, "int8"),
    LinearCase(torch.float16, 67, 131, 333, "int8"),
    LinearCase(torch.bfloat16, 1, 131, 896, "int4"),
    LinearCase(torch.float32, 5, 131, 896, "int4"),
    LinearCase(torch.bfloat16, 67, 131, 352, "int4"),
)

_EVEN, _ODD = MlaSizes(1664, 3, 64, 32, 128, 32), MlaSizes(333, 5, 45, 21, 77, 10)
_ROUNDINGS = 2  # a result and the reference round alike, but for numbers so near a tie that they go either way
_FLIPPED_ACTIVATION = 2**-7  # so may a quantised activation, which then moves a whole row


class MlaCase(NamedTuple):
    """One call of `mla_preprocess`."""

    dtype: torch.dtype
    quant_mode: str
    tokens: int
    sizes: MlaSizes

    @property
    def name(self) -> str:
        shape = f"{self.tokens}x{self.sizes.hidden}"
        return f"{dtype_name(self.dtype):8}  {'MLA':12}  {shape:12}  mla_preprocess, {self.quant_mode}"

    def share_of_allowed_error(self, target: Target) -> float:
        """Return the worst error among the queries and both caches, as a share of the error allowed."""
        arguments = partial(self.sizes.arguments, self.tokens, self.dtype, self.quant_mode)
        results = run_on(target, _queries_and_caches, arguments())
        with attnkit.backend("reference"):
            expected = _queries_and_caches(**arguments())
        arithmetic = _FLOAT32_ARITHMETIC if self.quant_mode == "none" else _FLIPPED_ACTIVATION
        allowed = _ROUNDINGS * torch.finfo(self.dtype).eps + arithmetic
        errors = [
            (x.double() - exact).norm() / exact.double().norm() for x, exact in zip(results, expected, strict=True)
        ]
        return torch.stack(errors).max().item() / allowed


MLA_CASES = (
    MlaCase(torch.bfloat16, "per_token_symm", 23, _EVEN),
    MlaCase(torch.float16, "per_token_asymm", 3, _ODD),
    MlaCase(torch.bfloat16, "none", 1, _EVEN),
    MlaCase(torch.float32, "none", 23, _ODD),
)


def _queries_and_caches(**call: Any) -> list[Tensor]:
    return [x.float() for x in (*attnkit.mla_preprocess(**call), call["kv_cache"], call["rope_cache"])]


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
