"""`torch_npu.contrib`. Its modules act when they are imported, so `install` does not load them."""

__all__: list[str] = []
