"""Keep the private paths that a release wrote into pickles loadable, after the code has moved."""

import sys
from types import ModuleType
from typing import Any


def keep_loadable(paths: dict[str, Any]) -> None:
    """Make each dotted path lead to its object. A module that is gone becomes one that holds only such names.

    pickle imports a path's packages from the top, so the `__init__` of any of them may call this.
    """
    for path, value in paths.items():
        module, _, name = path.rpartition(".")
        vars(_module(module))[name] = value


def _module(name: str) -> ModuleType:
    if name not in sys.modules:
        _module(name.rpartition(".")[0])
        sys.modules[name] = ModuleType(name)
    return sys.modules[name]
