"""A fuzzer for every public operator, on the CPU backend: `python -m tests.fuzz --help`."""
