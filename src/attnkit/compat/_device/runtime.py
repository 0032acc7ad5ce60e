"""What scripts call in `torch.cuda` and `torch.npu`, for a device that has done its work when a call returns."""

import os
import sys
import time
from collections import defaultdict
from collections.abc import Callable, Container, Iterable
from contextlib import nullcontext
from functools import partial
from types import SimpleNamespace
from typing import Any

import torch
from torch import Tensor

_NAMES = {"cuda": "CPU (attnkit)", "npu": "Ascend910B (CPU, attnkit)"}  # Ascend's scripts choose operators by the name
_CAPABILITY = 8, 0  # the least for bfloat16 and FlashAttention 2
_MEMORY = 64 << 30
_INTERNAL = ("torch", "attnkit", "triton", "kernels")


def is_asked_by(packages: Container[str]) -> bool:
    """Tell whether the caller's caller is in one of these packages."""
    return sys._getframe(2).f_globals.get("__name__", "").partition(".")[0] in packages


def is_available() -> bool:
    """PyTorch itself gets the truth, or its compiler, optimisers and data loaders would call the driver."""
    return not is_asked_by(_INTERNAL)


def device_count() -> int:
    """Each of torchrun's workers has a device of its own."""
    return 0 if is_asked_by(_INTERNAL) else int(os.environ.get("LOCAL_WORLD_SIZE", 1))


def nothing(*_: object, **__: object) -> None:
    return None


def _constant(value: object) -> Callable[..., Any]:
    return lambda *_, **__: value


def description_of(device: str) -> dict[str, object]:
    (major, minor), cores = _CAPABILITY, torch.get_num_threads()
    sizes = {"total_memory": _MEMORY, "multi_processor_count": cores, "cube_core_num": cores, "vector_core_num": cores}
    properties = SimpleNamespace(name=_NAMES[device], major=major, minor=minor, **sizes)
    properties.gcnArchName = properties.name  # for the key of Inductor's cache
    return {"get_device_name": _constant(properties.name), "get_device_properties": _constant(properties)}


class Event(torch.Event):
    """An event that holds the time at which it was recorded."""

    _seconds: float | None = None

    def __new__(cls, *_: object, **__: object) -> "Event":
        return super().__new__(cls, "cpu")

    def record(self, stream: object = None) -> None:
        self._seconds = time.perf_counter()

    def elapsed_time(self, end_event: Any) -> float:
        if self._seconds is None or end_event._seconds is None:
            raise RuntimeError("Both events must be recorded before calculating elapsed time.")
        return 1000 * (end_event._seconds - self._seconds)

    __init__ = wait = synchronize = nothing
    query = _constant(True)


class Stream(torch.Stream):
    """A stream that is always idle."""

    cuda_stream = npu_stream = 0

    def __new__(cls, *_: object, **__: object) -> "Stream":
        return super().__new__(cls, "cpu")

    def __enter__(self) -> "Stream":
        return self

    def record_event(self, event: Any = None) -> Any:
        (event := event or Event()).record()
        return event

    __init__ = __exit__ = wait_event = wait_stream = synchronize = nothing
    query = _constant(True)


class Scope(nullcontext[None]):
    """A `with` block that would choose a device or a stream."""

    def __init__(self, *_: object, **__: object) -> None:
        super().__init__()


def _manual_seed(seed: int) -> None:
    torch.default_generator.manual_seed(int(seed))


def _set_rng_state(new_state: Tensor, device: object = None) -> None:
    torch.set_rng_state(new_state)


def _set_rng_state_all(new_states: Iterable[Tensor]) -> None:
    for state in new_states:
        torch.set_rng_state(state)


RANDOM: dict[str, object] = {
    "manual_seed": _manual_seed,
    "manual_seed_all": _manual_seed,
    "seed": nothing,
    "seed_all": nothing,
    "initial_seed": torch.initial_seed,
    "get_rng_state": lambda device=None: torch.get_rng_state(),
    "get_rng_state_all": lambda: [torch.get_rng_state()],
    "set_rng_state": _set_rng_state,
    "set_rng_state_all": _set_rng_state_all,
}
"""The device's generator is the CPU's."""

_COUNTERS = "memory_allocated max_memory_allocated memory_reserved max_memory_reserved memory_cached max_memory_cached"
_COMMANDS = """init set_device set_stream synchronize empty_cache ipc_collect reset_peak_memory_stats
    reset_accumulated_memory_stats reset_max_memory_allocated reset_max_memory_cached set_per_process_memory_fraction
    graph_pool_handle"""

SHARED: dict[str, object] = {
    "is_available": is_available,
    "device_count": device_count,
    "current_device": _constant(0),
    "get_device_capability": _constant(_CAPABILITY),
    "is_bf16_supported": _constant(True),
    "is_current_stream_capturing": _constant(False),
    "mem_get_info": _constant((_MEMORY, _MEMORY)),
    "memory_stats": lambda device=None: defaultdict(int),
    "memory_summary": _constant(""),
    "default_generators": (torch.default_generator,),
    "Event": Event,
    "Stream": Stream,
    **dict.fromkeys(("current_stream", "default_stream"), _constant(Stream())),
    **dict.fromkeys(("device", "device_of", "stream"), Scope),
    **dict.fromkeys(_COUNTERS.split(), _constant(0)),
    **dict.fromkeys(_COMMANDS.split(), nothing),
}

NPU: dict[str, object] = {
    "set_compile_mode": nothing,
    "set_option": nothing,
    "get_soc_version": _constant(220),  # Ascend 910B1
    "is_initialized": is_available,
    "config": SimpleNamespace(allow_internal_format=False),
    "matmul": SimpleNamespace(allow_hf32=False),
    "conv": SimpleNamespace(allow_hf32=False),
    "get_amp_supported_dtype": lambda: [torch.float16, torch.bfloat16],
}


class _Autocast(torch.autocast):
    def __init__(self, enabled: bool = True, dtype: torch.dtype = torch.float16, cache_enabled: bool = True) -> None:
        super().__init__("cpu", dtype, enabled, cache_enabled)


class _GradScaler(torch.amp.GradScaler):
    def __init__(self, *arguments: Any, dynamic: bool = True, **keywords: Any) -> None:
        super().__init__("cpu", *arguments, **keywords)


NPU_AMP: dict[str, object] = {
    "autocast": _Autocast,
    "GradScaler": _GradScaler,
    "custom_fwd": partial(torch.amp.custom_fwd, device_type="cpu"),
    "custom_bwd": partial(torch.amp.custom_bwd, device_type="cpu"),
}
