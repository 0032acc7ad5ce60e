"""Runs a function on a module as soon as that is imported."""

import sys
from collections.abc import Callable
from dataclasses import dataclass
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any

from attnkit.compat._errors import warn_once


def after_import(name: str, action: Callable[[ModuleType], None]) -> None:
    """An action that misses a name in the module is given up, with a warning: the import must not fail for us."""
    if sys.modules.get(name) is not None:
        _act(action, sys.modules[name])
    elif _Watch(name, action) not in sys.meta_path:
        sys.meta_path.insert(0, _Watch(name, action))


def _act(action: Callable[[ModuleType], None], module: ModuleType) -> None:
    try:
        action(module)
    except (AttributeError, LookupError, TypeError) as error:
        warn_once(f"attnkit leaves this release of {module.__name__} as it is, so it may refuse the drop-in: {error!r}")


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
                _act(self.action, module)

            spec.loader.exec_module = execute_and_act
        return spec
