"""The machine that native code is built for."""

from dataclasses import dataclass

import llvmlite.binding as llvm


@dataclass(frozen=True)
class Target:
    """The default is any CPU of the host's architecture."""

    cpu: str = "generic"
    features: str = ""
    triple: str = llvm.get_process_triple()
