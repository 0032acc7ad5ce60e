"""Makes a private package of ours importable under the name of the library that it stands in for."""

import importlib
import importlib.util
import pkgutil
import sys
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any

from attnkit.ops.checks import one_of

DROP_INS = ("flash_attn",)


def install(name: str, *, force: bool = False, **options: Any) -> bool:
    """Make `import <name>` give attnkit's drop-in, in this process. Returns whether it now does.

    Args:
        name: "flash_attn".
        force: Replace a real installation too. Without it one is left alone, and the result is False.
        options: For "flash_attn", `version` is the release of FlashAttention 2 to behave as.

    Example:
        attnkit.compat.install("flash_attn")
        from flash_attn import flash_attn_func
    """
    if name not in DROP_INS:
        raise ValueError(f"name is {name!r}, but must be {one_of(map(repr, DROP_INS))}")
    package = importlib.import_module(f"{__package__}._{name}")
    if _is_taken(name, package) and not force:
        return False
    modules = _stand_ins(package, name)
    importlib.import_module(f"{package.__name__}._setup").set_up(modules, **options)
    for loaded in [loaded for loaded in sys.modules if loaded.partition(".")[0] == name]:
        del sys.modules[loaded]
    sys.modules.update(modules)
    return True


def _is_taken(name: str, package: ModuleType) -> bool:
    if (loaded := sys.modules.get(name)) is not None:
        return vars(loaded).get("__attnkit__") is not package
    spec = importlib.util.find_spec(name)
    return spec is not None and spec.origin is not None  # a bare folder of that name is no installation


def _stand_ins(source: ModuleType, name: str) -> dict[str, ModuleType]:
    """A module for `source` and for each public one under it, with its public names. Others raise `ImportError`."""
    folders = getattr(source, "__path__", None)
    module = importlib.util.module_from_spec(ModuleSpec(name, None, origin=source.__file__, is_package=bool(folders)))
    vars(module).update({public: getattr(source, public) for public in source.__all__})
    vars(module).update(__doc__=source.__doc__, __file__=source.__file__, __attnkit__=source)
    modules = {name: module}
    for child in pkgutil.iter_modules(folders or ()):
        if not child.name.startswith("_"):
            modules |= _stand_ins(importlib.import_module(f"{source.__name__}.{child.name}"), f"{name}.{child.name}")
            setattr(module, child.name, modules[f"{name}.{child.name}"])
    return modules
