"""Conformance vectors: one safetensors file per call, in a folder per operator under `ATTNKIT_VECTORS`."""

import json
import os
from collections import Counter
from pathlib import Path

import pytest
import torch
from safetensors import safe_open

import attnkit


def vector_files(folder):
    """Parameters for a test."""
    if not (root := os.environ.get("ATTNKIT_VECTORS")):
        return [pytest.param(None, marks=pytest.mark.skip(reason="ATTNKIT_VECTORS is not set"))]
    paths = sorted(Path(root, folder).glob("*.safetensors"))
    assert paths, f"ATTNKIT_VECTORS is {root}, which has no vectors in {folder}/"
    return [pytest.param(path, id=path.stem) for path in paths]


def _with_lists(inputs):
    """The items of a list are stored as name.0, name.1 and so on."""
    lists = Counter(name.partition(".")[0] for name in inputs if "." in name)
    single = {name: x for name, x in inputs.items() if "." not in name}
    return single | {name: [inputs[f"{name}.{index}"] for index in range(count)] for name, count in lists.items()}


def check_vector(path, operator=None):
    """Calls the operator that the file names, or `operator`. Inputs must stay as they are unless the file says not."""
    with safe_open(path, "pt") as file:
        metadata = file.metadata()
        stored = {key: file.get_tensor(key) for key in file.keys()}  # noqa: SIM118 (a file is not iterable)
    before, after, expected = (
        {key.removeprefix(prefix): x for key, x in stored.items() if key.startswith(prefix)}
        for prefix in ("in.", "after.", "out.")
    )
    inputs = {name: x.clone() for name, x in before.items()}
    results = (operator or getattr(attnkit, metadata["op"]))(**_with_lists(inputs), **json.loads(metadata["args"]))
    results = {str(n): x for n, x in enumerate(results if isinstance(results, tuple) else [results])}

    tolerance = {"atol": float(metadata["atol"]), "rtol": float(metadata["rtol"])}
    if "int_tol" in metadata:
        for actual, wanted in ((results, expected), (inputs, after)):
            for key in [key for key, x in wanted.items() if not x.is_floating_point()]:
                torch.testing.assert_close(actual.pop(key), wanted.pop(key), atol=float(metadata["int_tol"]), rtol=0)
    torch.testing.assert_close(results, expected, **tolerance)
    torch.testing.assert_close({name: inputs.pop(name) for name in after}, after, **tolerance)
    torch.testing.assert_close(inputs, {name: before[name] for name in inputs}, atol=0, rtol=0, equal_nan=True)
