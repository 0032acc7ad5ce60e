"""The helpers that tests written for torch_npu import."""

__all__: list[str] = []
