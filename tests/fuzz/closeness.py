"""When a result counts as wrong.

The error rule compares two maxima, which says little about the handful of numbers in most of these calls. The inputs
are about 1, so the bound is two roundings of the largest result, or of 1, plus the operator's own slack.
"""

import torch

from tests.fuzz.arena import bits
from tests.support import codes


def assert_close(results, expected, slack):
    for index, (actual, wanted) in enumerate(zip(results, expected, strict=True)):
        name = f"wrong result: number {index}"
        assert actual.shape == wanted.shape, f"{name} has shape {actual.shape}, not {wanted.shape}"
        if actual.is_meta or actual.numel() == 0:
            continue
        if actual.is_floating_point() and actual.itemsize > 1:
            rounding, wanted = torch.finfo(actual.dtype).eps, wanted.to(actual.dtype).double()
            largest = float(wanted.nan_to_num(0, 0, 0).abs().max())
            actual, allowed = actual.double(), (2 * rounding + slack) * max(largest, 1)
        else:  # a number near a tie may take either code
            actual, wanted, allowed = _ranks(actual), _ranks(wanted) if wanted.dtype == actual.dtype else wanted, 1
            allowed += 128 * slack
        close = torch.isclose(actual, wanted.double(), rtol=0, atol=allowed, equal_nan=True)
        assert close.all(), f"{name} holds {actual[~close][0]:.6g} for {wanted[~close][0]:.6g}, beyond {allowed:.3g}"


def _ranks(stored):
    """Neighbouring codes differ by 1."""
    if stored.dtype == torch.float8_e4m3fn:
        return torch.where(bits(stored) < 128, bits(stored).double(), 128 - bits(stored).double())
    values = codes.values(stored).double()
    return (
        torch.bucketize(values.contiguous(), codes.FLOAT4.unique()).double() if stored.dtype == torch.uint8 else values
    )
