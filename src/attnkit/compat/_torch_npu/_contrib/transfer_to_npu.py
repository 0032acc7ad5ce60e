"""Importing this sends a script's "cuda" to the NPU, if the CPU stands in for one."""

from attnkit.compat import _device

if "npu" in _device.ANSWERED:
    _device.answer_to("cuda")
