"""When a result counts as wrong.

The error rule compares two maxima, which says little about the handful of numbers in most of these calls. The inputs
are about 1, so the bound is two roundings of the largest result, or of 1, plus the operator's own slack.
"""

import torch

from tests.fuzz.arena import bits
from tests.support import quantisation


def assert_close(results, references, slack):
    """Each row of each result is near that of one of the references: pairs of results and a further slack."""
    wrong, faults = dict.fromkeys(range(len(results)), True), {}
    for expected, further in references:
        assert len(expected) == len(results), f"wrong result: there are {len(results)}, not {len(expected)}"
        for index in list(wrong):
            far, fault = _far(f"wrong result: number {index}", results[index], expected[index], slack + further)
            wrong[index] = far & wrong[index]
            faults.setdefault(index, fault)
            if not wrong[index].any():
                del wrong[index]
        if not wrong:
            return
    raise AssertionError(faults[min(wrong)])


def _far(name, actual, wanted, slack):
    """Which rows are beyond the bound, and the first such number in words."""
    assert actual.shape == wanted.shape, f"{name} has shape {actual.shape}, not {wanted.shape}"
    if actual.is_meta or actual.numel() == 0:
        return torch.tensor(False), None
    if actual.is_floating_point() and actual.itemsize > 1:
        rounding, wanted = torch.finfo(actual.dtype).eps, wanted.to(actual.dtype).double()
        largest = float(wanted.nan_to_num(0, 0, 0).abs().max())
        actual, allowed = actual.double(), (2 * rounding + slack) * max(largest, 1)
    else:  # a number near a tie may take either value
        actual, wanted, allowed = _ranks(actual), _ranks(wanted) if wanted.dtype == actual.dtype else wanted, 1
        allowed += 128 * slack
    far = ~torch.isclose(actual, wanted.double(), rtol=0, atol=allowed, equal_nan=True)
    fault = far.any() and f"{name} holds {actual[far][0]:.6g} for {wanted[far][0]:.6g}, beyond {allowed:.3g}"
    return far.any(-1), fault


def _ranks(stored):
    """Neighbouring quantised values differ by 1."""
    if stored.dtype == torch.float8_e4m3fn:
        return torch.where(bits(stored) < 128, bits(stored).double(), 128 - bits(stored).double())
    values = quantisation.values(stored).double()
    return (
        torch.bucketize(values.contiguous(), quantisation.FLOAT4.unique()).double()
        if stored.dtype == torch.uint8
        else values
    )
