"""The CPU backend: Numba kernels with explicit SIMD."""

from collections.abc import Callable
from functools import partial
from typing import Any, cast

import torch

from attnkit.backends import Backend, Run
from attnkit.runtime.process import imported
from attnkit.runtime.replay import Replayer
from attnkit.runtime.threads import reentrant
from attnkit.runtime.torch_internals import tensor_abi


def backend_for(device: torch.device, isa_name: str | None) -> Backend:
    """Return the backend. It imports each kernel on demand, to keep `import attnkit` and a first call short."""
    isa = imported(f"{__name__}.isa").select(isa_name)

    def launching(module: str, launcher: str) -> Callable[[Any], Run]:
        def prepare(problem: Any) -> Run:
            make = getattr(imported(f"{__name__}.{module}"), launcher)
            replays = tensor_abi and hasattr(make, "script")
            return reentrant(partial(Replayer, make) if replays else make, problem, isa)

        return prepare

    def attending(prepare: Callable[[Any], Run]) -> Callable[[Any], Run]:
        def choose(problem: Any) -> Run:
            if not getattr(problem, "forward", problem).visibility.key_indices:
                return prepare(problem)
            return cast(Run, imported(f"{__name__}.attention.dense_lists").gathered_or_masked(prepare, problem))

        return choose

    return Backend(
        attention=attending(launching("attention.launch", "AttentionLauncher")),
        attention_gradient=attending(launching("attention.backward.launch", "GradientLauncher")),
        indexer=launching("indexer.launch", "IndexerLauncher"),
        norm=launching("norm.launch", "NormLauncher"),
        norm_gradient=launching("norm.launch", "NormGradientLauncher"),
        linear=launching("linear.launch", "LinearLauncher"),
        rope=launching("rope", "RopeLauncher"),
        swiglu=launching("swiglu", "SwigluLauncher"),
        merge=launching("merge", "MergeLauncher"),
        cache_write=launching("cache_write", "CacheWriteLauncher"),
        mla_preprocess=launching("mla_preprocess.launch", "MlaPreprocessLauncher"),
    )
