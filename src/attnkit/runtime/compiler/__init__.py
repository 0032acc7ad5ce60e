"""From steps to an object file. Numba is only the front end, so any machine can build for any target.

This package alone uses Numba, and its internals: `numba.cfunc` also compiles for the host, where LLVM aborts the
process on an instruction that the host lacks, and `cache=True` misses changes to callees in other files.
"""

from attnkit.runtime.compiler.build import assembly, object_code

__all__ = ["assembly", "object_code"]
