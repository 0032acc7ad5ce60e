"""All that this backend refuses. The manual repeats the table, and a test holds it to that."""

LIMITS = {
    "host tensors": "CPU tensors, unless `TRITON_INTERPRET=1` was set before Triton was imported",
    "other GPUs": "GPUs other than NVIDIA's with compute capability 8.0 or later",
    "shared memory": "a head size whose smallest tiles exceed the GPU's shared memory",
    "captured host lengths": "capturing, in a CUDA graph, a call whose lengths or tensor lists are held on the host",
}


def lacks(limit: str) -> NotImplementedError:
    return NotImplementedError(f"the triton backend does not support {LIMITS[limit]}")
