"""`torch_npu.testing`."""

import math
import unittest
from types import SimpleNamespace

import numpy as np
import pytest
import torch

from attnkit.compat._torch_npu.testing import common_utils, testcase


def test_a_small_share_of_the_elements_may_be_off():
    compare, x = testcase.TestCase().assertRtolEqual, torch.ones(2000, dtype=torch.float16)

    def changed(count, to=2.0):
        return x.index_fill(0, torch.arange(count), to)

    compare([x, x.float() * 1e6], (changed(2).numpy(), x.float() * 1e6 + 9))
    compare(x, x.float(), auto_trans_dtype=True)
    for other in (changed(3), changed(3, math.inf), changed(1, math.nan), x.float(), x[None]):
        with pytest.raises(AssertionError):
            compare(x, other)
    with pytest.raises(AssertionError):
        compare(x.bfloat16(), changed(1).bfloat16())


def test_the_device_gets_a_copy():
    here, there = common_utils.create_common_tensor([np.float16, -1, (3, 50)], 2, 4, "cpu")
    assert (here.dtype, here.shape) == (torch.float16, (3, 50))
    assert 2 <= here.min() < here.max() <= 4
    assert here.equal(there)
    assert here.data_ptr() != there.data_ptr()


def test_other_devices_are_skipped(monkeypatch):
    npu = SimpleNamespace(is_available=lambda: True, get_device_name=lambda index: "Ascend910B3")
    monkeypatch.setattr(torch, "npu", npu, raising=False)
    assert common_utils.SupportedDevices(["Ascend910B"])(abs)(-1) == 1
    with pytest.raises(unittest.SkipTest):
        common_utils.SupportedDevices(["Ascend310P"])(abs)(-1)
