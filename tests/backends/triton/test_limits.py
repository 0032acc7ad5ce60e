"""What the backend refuses, and what it does about CUDA, with stand-ins for PyTorch's calls."""

import sys
from contextlib import nullcontext
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch

from attnkit.backends import Choice
from attnkit.backends.triton import gpu, tiles
from tests.support.process import run_python

CUDA = torch.device("cuda:1")


def stand_in(monkeypatch, major, minor):
    properties = SimpleNamespace(major=major, minor=minor, multi_processor_count=100)
    monkeypatch.setattr(torch.cuda, "get_device_properties", {CUDA: properties}.__getitem__)


def test_the_manual_lists_every_limit():
    manual = (Path(__file__).parents[3] / "docs" / "gpu.md").read_text("utf-8")
    assert [limit for limit in gpu.LIMITS.values() if f"- {limit}" not in manual] == []


def test_asking_for_a_missing_triton_names_the_extra(monkeypatch):
    monkeypatch.setitem(sys.modules, "triton", None)
    with pytest.raises(ImportError, match=r"attnkit\[gpu\]"):
        Choice("triton", None).load(CUDA)


def test_the_cpu_and_the_command_need_no_triton():
    run_python("""
        import sys
        sys.modules["triton"] = None
        import attnkit.cli, torch
        assert attnkit.flash_attn(*torch.ones(3, 1, 1, 1, 16)).sum() == 16
    """)


def test_host_tensors_need_the_interpreter(monkeypatch):
    monkeypatch.setattr(gpu, "_INTERPRETED", False)
    with pytest.raises(NotImplementedError, match="TRITON_INTERPRET=1"):
        Choice("triton", None).load(torch.device("cpu"))


def test_an_old_gpu_is_refused(monkeypatch):
    stand_in(monkeypatch, 7, 5)
    with pytest.raises(NotImplementedError, match=r"compute capability 8\.0"):
        Choice("triton", None).load(CUDA)


@pytest.mark.parametrize(("capability", "table"), [((8, 0), "AMPERE"), ((8, 6), "DEFAULT"), ((9, 0), "HOPPER")])
def test_a_gpu_gets_its_table_and_is_made_current_for_a_launch(monkeypatch, capability, table):
    stand_in(monkeypatch, *capability)
    monkeypatch.setattr(gpu, "_INTERPRETED", False)
    found = gpu.Gpu.of(CUDA)
    assert (found.tiles, found.is_host, found.selected().idx) == (getattr(tiles, table), False, 1)


def test_host_lengths_are_not_captured(monkeypatch):
    stand_in(monkeypatch, 9, 0)
    monkeypatch.setattr(torch.cuda, "device", nullcontext)
    monkeypatch.setattr(torch.cuda, "is_current_stream_capturing", lambda: True)
    with pytest.raises(NotImplementedError, match="CUDA graph"):
        gpu.Gpu.of(CUDA).upload({"lengths": torch.tensor([3])})


def test_one_copy_takes_all_the_hosts_vectors_and_aligns_each(monkeypatch):
    monkeypatch.setattr(torch.cuda, "device", nullcontext)
    monkeypatch.setattr(torch.cuda, "is_current_stream_capturing", lambda: False)
    monkeypatch.setattr(torch.Tensor, "pin_memory", lambda tensor: tensor)
    monkeypatch.setattr(torch.Tensor, "to", lambda tensor, device, non_blocking: tensor.clone())
    words = {"a": torch.tensor([1, 2, 3]), "b": torch.tensor([4, 5]), "c": torch.tensor([6])}
    copies = gpu.Gpu(CUDA, (9, 0), 100, tiles.HOPPER).upload(words)
    assert all(copies[name][: len(x)].equal(x) and copies[name].data_ptr() % 16 == 0 for name, x in words.items())
    assert len({copy.untyped_storage().data_ptr() for copy in copies.values()}) == 1
