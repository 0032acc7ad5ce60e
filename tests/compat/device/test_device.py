"""The set-up of a device cannot be undone, so its tests are in `program.py`, for a process of its own."""

import pytest
import torch

import attnkit
from attnkit.compat._device import arguments
from tests.support.process import attnkit_run


@pytest.mark.parametrize("device", ["npu", pytest.param("cuda", marks=pytest.mark.large)])
def test_programs_for_a_device(device):
    if torch.cuda.is_available():
        pytest.skip("a real GPU keeps its name")
    result = attnkit_run("--device", device, "pytest", "-q", "--noconftest", "tests/compat/device/program.py")
    assert result.returncode == 0, result.stdout + result.stderr


def test_an_unknown_device_is_refused():
    with pytest.raises(ValueError, match="device is 'tpu'"):
        attnkit.compat.install("torch_npu", device="tpu")
    assert not hasattr(torch.Tensor, "npu")


@pytest.mark.parametrize("replace", [arguments._replace, arguments.replace_builtin])
def test_a_function_that_this_pytorch_lacks_is_passed_over(replace):
    replace(torch.jit, "dropped", lambda original: original)
    assert not hasattr(torch.jit, "dropped")
