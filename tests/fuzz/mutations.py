"""Ways to spoil a valid call. Some leave it valid, and then its result must still be right."""

import math

import numpy as np
import torch

_INTEGERS = (0, 1, -1, 2, 3, 4, 7, 128, 1025, 2**31 - 1, -(2**31))
_BEYOND_32_BITS = (2**31, 2**32, 2**32 + 1, 2**62, 2**63 - 1, -(2**63))
_NUMBERS = (*_INTEGERS, *_BEYOND_32_BITS, 2**63, 10**400, 0.5, 1.0, -0.0, 1e-45, 1e-300, 1e15, 3e38, -3e38, 1e39)
_NOT_FINITE = (math.nan, math.inf, -math.inf)
_OTHERS = (None, None, True, False, "", "causal", "TND", b"1", 1j, [], [1], (1, 2), [[1]], {}, ..., torch.float16)
_ARRAYS = (np.int64(1), np.float32(0.5), np.True_, np.array(1), np.array([1, 2]), np.array([0.5]))
_DTYPES = (
    *(torch.float16, torch.bfloat16, torch.float32, torch.float64, torch.float8_e4m3fn, torch.float8_e5m2),
    *(torch.bool, torch.uint8, torch.int8, torch.int16, torch.uint16, torch.int32, torch.int64, torch.complex64),
)


class Mutator:
    def __init__(self, random, arena, parameters, another_call):
        self._random, self._arena, self._parameters, self._another_call = random, arena, parameters, another_call
        self.log, self.comparable = [], True

    def mutated(self, call):
        """Lengths, tables and slots are picked most often: kernels index with them."""
        indices = [name for name, x in call.items() if isinstance(x, list) or _is_index(x)]
        tensors = [name for name, x in call.items() if torch.is_tensor(x)]
        name = self._random.choice(self._random.choice([x for x in (indices, tensors, [*call], self._parameters) if x]))
        self.log.append(f"{name}:")
        if self._random.random() < 0.1:
            self.log.append("from another call")
            value = self._another_call().get(name)
            return call | {name: value}
        return call | {name: self._changed(call.get(name))}

    def _changed(self, value):
        lengths = isinstance(value, list) and all(type(n) is int and abs(n) < 2**31 for n in value)
        if lengths and self._random.random() < 0.3:
            value = self._arena.placed(torch.tensor(value, dtype=torch.int32), awkward=True)
        if isinstance(value, list) and value and self._random.random() < 0.9:
            index = self._random.randrange(len(value))
            items = self._random.choice([[], [value[index]] * 2, *[[self._changed(value[index])]] * 4])
            return value[:index] + items + value[index + 1 :]
        if _is_plain(value) and self._random.random() < 0.9:
            changes = [self._resized, self._reshaped, self._retyped, self._broadcast, self._exotic, self._overwritten]
            change = self._random.choice(changes + [self._overwritten] * 5 * _is_index(value))
            self.log.append(change.__name__)
            return change(value)
        if type(value) is int and self._random.random() < 0.5:
            return value + self._random.choice([-1, 1, 2, 16])
        tensors = (torch.tensor(1), torch.tensor([1, 2]), torch.ones(1), torch.ones(0), torch.ones(2, 2))
        return self._random.choice(self._random.choice([_NUMBERS, _NUMBERS, _NOT_FINITE + _ARRAYS, _OTHERS, tensors]))

    def _resized(self, x):
        if x.ndim == 0:
            return x[None]
        axis = self._random.randrange(x.ndim)
        size = self._random.choice([0, 1, max(x.shape[axis] - 1, 0), x.shape[axis] + 1, 2 * x.shape[axis]])
        doubled = torch.cat([x, x], axis)
        return self._arena.placed(doubled.narrow(axis, 0, min(size, doubled.shape[axis])))

    def _reshaped(self, x):
        a, b = (self._random.randrange(max(x.ndim, 1)) for _ in range(2))
        shapes = [x.unsqueeze(a), x.squeeze(), x.transpose(a, b), x.flatten(min(a, b), max(a, b))]
        return self._arena.placed(self._random.choice(shapes + ([x.flatten()[0]] if x.numel() else [])))

    def _retyped(self, x):
        dtype = self._random.choice(_DTYPES)
        return self._arena.placed(x.double().clamp(-448, 448).to(dtype) if x.is_floating_point() else x.to(dtype))

    def _broadcast(self, x):
        strides = [self._random.choice([stride, stride, 0]) for stride in x.stride()]
        return x.as_strided(x.shape, strides)

    def _exotic(self, x):
        kinds = {
            "meta": lambda: x.to("meta"),
            "array": lambda: x.double().numpy(force=True),
            "list": lambda: x.flatten()[:9].tolist(),
        }
        kinds |= {"sparse": lambda: torch.zeros(x.shape).to_sparse(), "freed": lambda: _freed(x)}
        if x.dtype in _DTYPES[:4]:
            kinds |= {"negated": lambda: torch._neg_view(x), "parameter": lambda: torch.nn.Parameter(x)}
        self.log.append(kind := self._random.choice([*kinds]))
        self.comparable &= kind != "negated" or not x.isinf().any()  # a bias of +inf
        return kinds[kind]()

    def _overwritten(self, x):
        """In place, as callers change lengths between calls."""
        if x.numel() == 0:
            return x
        place = tuple(self._random.randrange(size) for size in x.shape)
        if _is_index(x):
            near = [int(x[place]) + step for step in (-1, 1, 16)] + [int(x.max()) + 1, int(x.max())]
            value = self._random.choice(self._random.choice([near, near, _INTEGERS, _BEYOND_32_BITS]))
            x[place] = min(max(value, torch.iinfo(x.dtype).min), torch.iinfo(x.dtype).max)
        elif x.is_floating_point():  # where these may spread is left open
            x[place], self.comparable = self._random.choice([*_NOT_FINITE, 0.0, torch.finfo(x.dtype).max]), False
        return x


def overlapping(random, call, targets):
    """The call, with a target that shares its first byte with another tensor and so must be refused; or None."""
    tensors = {name: x for name, x in call.items() if torch.is_tensor(x) and x.numel()}
    names = [name for name in targets if name in tensors]
    if not names:
        return None
    name = random.choice(names)
    others = [other for other in tensors if other != name and tensors[other] is not tensors[name]]
    if not others:
        return None
    other = random.choice(others)
    (_, small), (_, large) = pair = sorted(((key, tensors[key]) for key in (name, other)), key=lambda x: x[1].nbytes)
    moved = torch.empty(0, dtype=small.dtype).set_(large.untyped_storage(), 0, small.shape)
    in_place = other in ("x", "residual") and (moved.dtype, moved.shape) == (large.dtype, large.shape)
    return None if in_place else call | {pair[0][0]: moved}


def _is_plain(x):
    ordinary = type(x) is torch.Tensor and x.is_cpu and x.layout is torch.strided and not x.is_complex()
    return ordinary and (x.numel() == 0 or x.untyped_storage().nbytes() > 0)


def _is_index(x):
    return torch.is_tensor(x) and x.dtype in (torch.int32, torch.int64) and (x.ndim <= 3 or _are_lists(x))


def _are_lists(x):
    """Of the integer tensors with four axes, `key_indices` differ from packed int4 by their small entries."""
    return _is_plain(x) and x.ndim == 4 and x.numel() > 0 and -1 <= x.flatten()[0] < 1 << 16


def _freed(x):
    """As sharded training leaves its parameters."""
    copy = x.clone()
    copy.untyped_storage().resize_(0)
    return copy
