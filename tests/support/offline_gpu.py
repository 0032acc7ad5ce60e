"""A GPU that is not there: Triton binds, specialises, compiles and checks each launch as usual, and nothing runs.

For a process of its own, without `TRITON_INTERPRET`.
"""

import re
import subprocess
from contextlib import nullcontext
from pathlib import Path
from typing import NamedTuple

import torch
import triton
from triton.backends.compiler import GPUTarget

from attnkit.backends.triton import tiles
from attnkit.backends.triton.gpu import Gpu


class Model(NamedTuple):
    processors: int
    shared_bytes: int


MODELS = {
    80: Model(108, 163 << 10),  # A100
    86: Model(82, 99 << 10),  # RTX 3090
    89: Model(128, 99 << 10),  # RTX 4090
    90: Model(132, 227 << 10),  # H100
    100: Model(148, 227 << 10),  # B200
    120: Model(170, 99 << 10),  # RTX 5090
}


class Launched(NamedTuple):
    name: str
    shared_bytes: int
    ptx: str
    cubin: str
    """Both are paths in Triton's cache."""

    def dump(self, option):
        return subprocess.check_output([triton.knobs.nvidia.cuobjdump.path, option, self.cubin], text=True)

    def summary(self):
        usage = dict(re.findall(r"(\w+):(\d+)", self.dump("--dump-resource-usage")))
        return {
            "name": self.name,
            "target": re.search(r"\.target (\w+)", Path(self.ptx).read_text())[1],
            "registers": int(usage["REG"]),
            "spilled_bytes": int(usage["STACK"]),
            "shared_bytes": self.shared_bytes,
            "instructions": sorted(
                set(re.findall(r"\b(?:ld|st|cp|mma|wgmma|atom|red)\.[\w.:]+", Path(self.ptx).read_text()))
            ),
        }


class _Driver:
    def __init__(self, capability):
        self.capability, self.launched, self.utils = capability, [], self
        triton.knobs.runtime.kernel_load_start_hook.add(self._remember_files)

    def _remember_files(self, module, function, name, files, digest):
        self._files = files[f"{name}.ptx"], files[f"{name}.cubin"]

    def get_current_device(self):
        return self.capability  # Triton keeps its kernels and limits by device

    def get_current_stream(self, device):
        return 0

    def get_current_target(self):
        return GPUTarget("cuda", self.capability, 32)

    def get_device_properties(self, device):
        return {"max_shared_mem": MODELS[self.capability].shared_bytes}

    def load_binary(self, name, cubin, shared_bytes, device):
        return None, Launched(name, shared_bytes, *self._files), 0, 0, 1024

    def launcher_cls(self, source, metadata):
        return lambda x, y, z, stream, function, *arguments: self.launched.append(function)


class _Gpu(Gpu):
    is_host = False

    def selected(self):
        return nullcontext()


def install(capability):
    """Returns the list to which launches are added."""
    driver, pair = _Driver(capability), divmod(capability, 10)
    triton.runtime.driver.set_active(driver)
    Gpu.of = lambda device: _Gpu(torch.device("cpu"), pair, MODELS[capability].processors, tiles.table_for(pair))
    return driver.launched
