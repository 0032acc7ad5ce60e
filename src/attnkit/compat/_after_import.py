"""Runs a function on a module as soon as that is imported."""

import sys
from collections.abc import Callable
from dataclasses import dataclass
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any


def after_import(name: str, action: Callable[[ModuleType], None]) -> None:
    if name in sys.modules:
        action(sys.modules[name])
    elif _Watch(name, action) not in sys.meta_path:
        sys.meta_path.insert(0, _Watch(name, action))


@dataclass(frozen=True)
class _Watch:
    name: str
    action: Callable[[ModuleType], None]

    def find_spec(self, name: str, *_: Any) -> ModuleSpec | None:
        if name != self.name:
            return None
        found = (finder.find_spec(name, *_) for finder in sys.meta_path if not isinstance(finder, _Watch))
        spec: Any = next(filter(None, found), None)
        if spec:
            execute = spec.loader.exec_module

            def execute_and_act(module: ModuleType) -> None:
                execute(module)
                self.action(module)

            spec.loader.exec_module = execute_and_act
        return spec
