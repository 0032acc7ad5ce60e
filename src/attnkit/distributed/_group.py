"""The process group, and which devices it can carry tensors from."""

import torch
import torch.distributed as dist
from torch.distributed import ProcessGroup


def checked_group(group: ProcessGroup | None) -> ProcessGroup:
    if not dist.is_initialized():
        raise RuntimeError("there is no process group: call torch.distributed.init_process_group first")
    group = dist.group.WORLD if group is None else group
    if not isinstance(group, ProcessGroup):
        raise ValueError(f"group is {group!r}, but must be a process group that this rank belongs to")
    return group


def check_carried(name: str, device: torch.device, group: ProcessGroup) -> None:
    backend = _backends(group).get(device.type)
    if backend is None or (backend == "gloo" and device.type != "cpu"):  # whose sends take only host memory
        raise ValueError(f"{name} is on {device}, which the group cannot send: use Gloo for CPUs and NCCL for GPUs")


def control_device(group: ProcessGroup) -> torch.device:
    """Where the small messages go that the host reads. On the CPU they need not wait for a GPU's queue."""
    backends = _backends(group)
    return torch.device("cpu" if "cpu" in backends else next(iter(backends)))


def _backends(group: ProcessGroup) -> dict[str, str]:
    return dict(pair.split(":") for pair in dist.get_backend_config(group).split(","))
