"""`out` and `sum_out`, the results that the caller provides."""

from collections.abc import Mapping

from torch import Tensor

from attnkit.ops.dispatch import have_addresses
from attnkit.ops.overlap import Targets
from attnkit.problem.view import Spec

TARGETS = ("out", "sum_out")
IN_PLACE = ("x", "residual")
"""The inputs that a target may be."""


def targets_among(specs: Mapping[str, Spec]) -> Targets | None:
    given = [name for name in TARGETS if name in specs]
    return Targets(given, specs, in_place=IN_PLACE) if given else None


def check_overlap(tensors: Mapping[str, Tensor]) -> None:
    """Refuse what a direct call would. A tracer's tensors have no addresses, which leaves only their identities."""
    if not have_addresses(tensors):
        if "out" in tensors and tensors["out"] is tensors.get("sum_out"):
            raise ValueError("out shares memory with sum_out, but must not overlap any other argument")
    elif targets := targets_among({name: Spec.of(name, tensor) for name, tensor in tensors.items()}):
        targets.check_disjoint(tensors)
