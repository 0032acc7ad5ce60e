"""The `torch` backend, for devices without kernels: the reference's formulas in float32, which every device has."""

from collections.abc import Callable
from contextlib import nullcontext
from typing import Any

import torch

from attnkit.backends import Backend, Run
from attnkit.backends.reference import formulas_in
from attnkit.problem.view import Operands


def backend_for(device: torch.device, isa_name: str | None) -> Backend:
    return Backend._make(_without_autocast(prepare, device.type) for prepare in formulas_in(torch.float32))


def _without_autocast(prepare: Callable[[Any], Run], device_type: str) -> Callable[[Any], Run]:
    """Autocast would narrow the float32 GEMMs."""
    has_autocast = torch.amp.is_autocast_available(device_type)

    def prepared(problem: Any) -> Run:
        formula = prepare(problem)

        def run(operands: Operands) -> None:
            with torch.autocast(device_type, enabled=False) if has_autocast else nullcontext():
                formula(operands)

        return run

    return prepared
