"""Changing another library's module without importing it, as it may read variables that a script has yet to set."""

import sys
from collections.abc import Callable
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any

from attnkit.compat._shared import warn_once

Action = Callable[[ModuleType], None]


def after_import(name: str, action: Action) -> None:
    """Run `action` on a module once it is imported. If it misses a name there, warn and let the import go on."""
    if sys.modules.get(name) is not None:
        _act(action, sys.modules[name])
        return
    _HOOK.actions.setdefault(name, {})[action] = None
    if _HOOK not in sys.meta_path:
        sys.meta_path.insert(0, _HOOK)


def _act(action: Action, module: ModuleType) -> None:
    try:
        action(module)
    except (AttributeError, LookupError, TypeError) as error:
        warn_once(f"attnkit leaves this release of {module.__name__} as it is, so it may refuse the drop-in: {error!r}")


class _ImportHook:
    """This finder asks the others for a module, and runs its actions after that module's code."""

    def __init__(self) -> None:
        self.actions: dict[str, dict[Action, None]] = {}

    def find_spec(self, name: str, *_: Any) -> ModuleSpec | None:
        if name not in self.actions:
            return None
        finders = (finder for finder in sys.meta_path if finder is not self and hasattr(finder, "find_spec"))
        found = (finder.find_spec(name, *_) for finder in finders)
        spec: Any = next(filter(None, found), None)
        if spec:
            execute = spec.loader.exec_module

            def execute_and_act(module: ModuleType) -> None:
                execute(module)
                for action in self.actions[name] if module.__name__ == name else ():  # a zip file has one loader
                    _act(action, module)

            spec.loader.exec_module = execute_and_act
        return spec


_HOOK = _ImportHook()
