"""`install`, which makes a private package of ours importable under the name of the library that it stands in for."""

import importlib
import importlib.util
import pkgutil
import sys
from importlib.machinery import ModuleSpec
from pathlib import Path
from types import ModuleType
from typing import Any, Literal, get_args

from attnkit.compat import _torch_sdpa
from attnkit.compat._device import ANSWERED, DEVICES, Device, answer_to
from attnkit.ops.checks import check_choice

DropIn = Literal["flash_attn", "torch_npu"]
DROP_INS: tuple[DropIn, ...] = get_args(DropIn)


def install(
    name: DropIn | Literal["sdpa"],
    *,
    force: bool = False,
    module: object = None,
    device: Device | None = None,
    **options: str,
) -> bool:
    """Make `import <name>` give attnkit's drop-in, or run PyTorch's own attention on attnkit, in this process.

    Args:
        name: "flash_attn", "torch_npu", or "sdpa" for PyTorch's `scaled_dot_product_attention` on the CPU.
        force: Replace a real flash_attn too, which still gets what attnkit cannot serve. Otherwise, and always for
            torch_npu, a real installation is left alone.
        module: A stub, which gets the drop-in's functions and keeps its other attributes. For "torch_npu", the default
            is a stub that is already in `sys.modules`.
        device: "npu" or "cuda" makes the CPU answer to that name for the rest of the process, unless the machine has
            such a device. With "cuda", a real flash_attn is replaced, as it has no GPU to run on.
        **options: For "flash_attn", `version` is the release of FlashAttention 2 to behave as, such as "2.6.3".

    Returns:
        True if the drop-in is now installed, and False if a real installation, or PyTorch's attention, was left alone.

    Raises:
        ValueError: If there is no such drop-in, device or version, or `module` is no module.

    Example:
        ```python
        attnkit.compat.install("flash_attn")
        from flash_attn import flash_attn_func
        ```
    """
    check_choice("name", name, (*DROP_INS, "sdpa"))
    if name == "sdpa" and (module is not None or options):
        raise ValueError(f"{next(iter(options), 'module')} is given, but 'sdpa' takes no such option")
    if module is not None and not hasattr(module, "__dict__"):
        raise ValueError(f"module is {module!r}, but must be a module or a mock of one")
    if device is not None:
        check_choice("device", device, DEVICES)
        answer_to(device)
    if name == "sdpa":
        return _torch_sdpa.install()
    force = force or "cuda" in ANSWERED
    package = importlib.import_module(f"{__package__}._{name}")
    if name == "torch_npu":  # a real one drives a device, and the tests of its users bring a stub
        force, loaded = False, sys.modules.get(name)
        if module is None and not getattr(loaded, "__file__", None):
            module = loaded
    if not force and (_is_taken(name, package) if module is None else _is_compiled(module)):
        return False
    modules = _stand_ins(package, name)
    importlib.import_module(f"{package.__name__}._setup").set_up(modules, **options)
    if module is not None:
        _attach(modules[name], module)
        return True
    for path in [path for path in sys.modules if path.partition(".")[0] == name]:
        del sys.modules[path]
    sys.modules.update(modules)
    return True


def uninstall(name: Literal["sdpa"]) -> bool:
    """Give PyTorch its own attention back. A backward pass that is still to come works all the same.

    Args:
        name: "sdpa". The other drop-ins stay, as code may have imported them.

    Returns:
        Whether it was installed.

    Example:
        ```python
        attnkit.compat.install("sdpa")
        attnkit.compat.uninstall("sdpa")
        ```
    """
    check_choice("name", name, ["sdpa"])
    return _torch_sdpa.uninstall()


def _is_compiled(module: Any) -> bool:
    """Tell a real torch_npu, which has an extension module, from a stub, which may be a file too."""
    return isinstance(getattr(getattr(module, "_C", None), "__file__", None), str)


def _attach(stand_in: ModuleType, stub: Any) -> None:
    """Replace a stub's functions with ours, and fill in what else it lacks, such as the `__spec__` that is probed."""
    for name, value in vars(stand_in).items():
        is_lacking = name not in ("__file__", "__getattr__") and getattr(stub, name, None) is None
        if is_lacking or name in stand_in.__attnkit__.__all__:
            setattr(stub, name, value)
        if isinstance(value, ModuleType) and value.__name__ == f"{stand_in.__name__}.{name}":
            _attach(value, getattr(stub, name))
    sys.modules.setdefault(stand_in.__name__, stub)


def _is_taken(name: str, package: ModuleType) -> bool:
    """Tell whether `import <name>` already gives something other than our `package` or a placeholder."""
    loaded = sys.modules.get(name)
    if loaded is not None and vars(loaded).get("__attnkit__") is package:
        return False
    spec = importlib.util.find_spec(name) if loaded is None else getattr(loaded, "__spec__", None)
    if not isinstance(spec, ModuleSpec) or not spec.submodule_search_locations:
        return loaded is not None or spec is not None
    return spec.origin is not None and not _is_empty(Path(spec.origin).parent)  # a bare folder is no installation


def _is_empty(folder: Path) -> bool:
    """Tell whether a package is only a placeholder, which someone made to quieten an import check."""
    files = (file for file in folder.rglob("*") if file.is_file() and file.parent.name != "__pycache__")
    return folder.is_dir() and not any(file.stat().st_size for file in files)


def _stand_ins(source: ModuleType, name: str) -> dict[str, ModuleType]:
    """Return, by name, a new module with only the public names of `source`, and of each public module under it."""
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
