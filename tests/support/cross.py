"""Run a module in an emulated Python, and let a native one compile its kernels, as Numba is very slow under qemu.

    qemu-aarch64 python -m tests.support.cross NATIVE_PYTHON MODULE [ARGUMENT ...]

The two need the same Numba and llvmlite. A variant names its target, so the code is the same whichever builds it.
"""

import pickle
import pkgutil
import runpy
import subprocess
import sys

from attnkit.runtime import kernel
from attnkit.runtime.language import Variant


def serve():
    from attnkit.runtime.compiler import object_code

    while sys.stdin.buffer.peek():
        step, rest = pickle.load(sys.stdin.buffer)
        send(object_code(Variant(pkgutil.resolve_name(step), *rest)), sys.stdout.buffer)


def send(message, pipe):
    pickle.dump(message, pipe)
    pipe.flush()


def run(native_python, module, *arguments):
    command = [native_python, "-m", __spec__.name]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as compiler:

        def compiled(variant):
            send((f"{variant.step.function.__module__}:{variant.name}", variant[1:]), compiler.stdin)
            return pickle.load(compiler.stdout)

        kernel._compiled_here, sys.argv[1:] = lambda *variants: list(map(compiled, variants)), arguments
        runpy.run_module(module, run_name="__main__")


if __name__ == "__main__":
    run(*sys.argv[1:]) if sys.argv[1:] else serve()
