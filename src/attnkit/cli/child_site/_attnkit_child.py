"""The set-up of a child of `attnkit run`. It waits for PyTorch or a drop-in, and until then imports nothing."""

import sys

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable, Iterable
    from importlib.machinery import ModuleSpec
    from types import ModuleType
    from typing import Any

PACKAGES = ("torch", "attnkit")
DROP_INS = ("flash_attn", "torch_npu")


class LazySetUp:
    """A finder that sets up after the first import of a package, or before that of a drop-in, and then leaves."""

    def __init__(self, settings: str) -> None:
        self._settings, self._searching, self._waiting = settings, False, True

    def find_spec(self, name: str, *_: object) -> "ModuleSpec | None":
        if name not in PACKAGES + DROP_INS or self._searching or not self._serves(name):
            return None
        from importlib.machinery import ModuleSpec

        spec = self._find(name)
        if name in DROP_INS:
            spec = spec or ModuleSpec(name, None, is_package=True)
            spec.loader = self
        elif spec and spec.loader:
            execute = spec.loader.exec_module
            spec.loader.exec_module = lambda module: self._set_up(lambda: execute(module))
        return spec

    def find_distributions(self, context: "Any" = None) -> "Iterable[Any]":
        """Answer a program that asks for flash_attn's version before it imports anything."""
        if getattr(context, "name", None) not in ("flash-attn", "flash_attn") or not self._serves("flash_attn"):
            return ()
        from importlib import metadata

        self._set_up()
        return metadata.distributions(context=context)

    def create_module(self, spec: "ModuleSpec") -> None:
        return None

    def exec_module(self, module: "ModuleType") -> None:
        """An import gives whatever this leaves in `sys.modules`: the drop-in, or a real package that stays."""
        sys.modules.pop(module.__name__, None)
        self._set_up()
        __import__(module.__name__)

    def _serves(self, name: str) -> bool:
        import json

        wanted = name in PACKAGES or name in json.loads(self._settings)["installs"]
        return self._waiting and wanted and all(map(self._find, PACKAGES))

    def _find(self, name: str) -> "Any":
        from importlib.util import find_spec

        self._searching = True
        try:
            return find_spec(name)
        finally:
            self._searching = False

    def _set_up(self, first: "Callable[[], None]" = lambda: None) -> None:
        """Run `first`, and set up if this is the outermost import: attnkit and PyTorch must be whole by then."""
        waiting, self._waiting = self._waiting, False
        first()
        if not waiting:
            return
        sys.meta_path = [finder for finder in sys.meta_path if finder is not self]
        try:
            import json

            from attnkit.compat._program import set_up

            set_up(**json.loads(self._settings))
        except Exception as error:  # such as another environment's attnkit, of another release
            print(f"attnkit run: {sys.executable} runs without attnkit: {error!r}", file=sys.stderr)
