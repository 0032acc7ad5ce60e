"""The kernel language, and all that compiles, caches and launches the CPU's kernels.

Kernels are written with `language`, `values`, `record`, `instructions` and `strided`. `kernel` loads one from the
`cache` or has the `compiler` build it. `threads` runs it, and `replay` repeats a call's launches in native code.
`openmp`, `linking` and `permissions` hold what differs by system.
"""
