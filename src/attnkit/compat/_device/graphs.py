"""`CUDAGraph` and `NPUGraph`: a capture notes each operator with its tensors, and a replay runs them again in place."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor

from attnkit.runtime.torch_internals import TorchDispatchMode, tree_leaves, tree_map_only, written_by


class _Recorder(TorchDispatchMode):
    def __init__(self) -> None:
        super().__init__()
        self.calls: list[tuple[Any, ...]] = []
        self.overwritten: dict[tuple[Any, ...], tuple[Tensor, Tensor]] = {}

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if func.is_view or torch.Tag.inplace_view in func.tags:  # the next operator's arguments hold the result
            return func(*args, **kwargs)
        for target in written_by(func, args, kwargs):
            if (place := (target.data_ptr(), target.dtype, target.shape, target.stride())) not in self.overwritten:
                self.overwritten[place] = target.detach(), target.clone()
        result = func(*args, **kwargs)
        self.calls.append((func, *tree_map_only(Tensor, Tensor.detach, (args, kwargs, result))))
        return result


class Graph:
    def __init__(self, *_: object, **__: object) -> None:
        self.reset()

    def reset(self) -> None:
        self._recorder: _Recorder | None = None

    def pool(self) -> None:
        return None

    def capture_begin(self, *_: object, **__: object) -> None:
        self._recorder = _Recorder().__enter__()

    def capture_end(self) -> None:
        """Undo what the operators wrote, as a device runs none of them during a capture."""
        recorder = self._captured()
        recorder.__exit__(None, None, None)
        with torch.inference_mode():
            while recorder.overwritten:
                _, (target, before) = recorder.overwritten.popitem()  # the latest first
                target.data.copy_(before)

    def replay(self) -> None:
        with torch.inference_mode(), torch.autocast("cpu", enabled=False):
            for func, args, kwargs, result in self._captured().calls:
                for old, new in zip(tree_leaves(result), tree_leaves(func(*args, **kwargs)), strict=True):
                    if isinstance(old, Tensor) and old.data_ptr() != new.data_ptr():
                        old.copy_(new)

    def _captured(self) -> _Recorder:
        if self._recorder is None:
            raise RuntimeError("The graph has captured nothing.")
        return self._recorder


@contextmanager
def capture(graph: Graph, *_: object, **__: object) -> Iterator[None]:
    graph.capture_begin()
    try:
        yield
    finally:
        graph.capture_end()
