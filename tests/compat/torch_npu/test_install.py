"""`install` and `attnkit run`, each in a process of its own."""

import sys

import pytest

import attnkit
from tests.support.process import attnkit_run, run_python


def test_torch_ops_compilation_and_smollm2_under_attnkit_run():
    result = attnkit_run("-m", "tests.compat.torch_npu.installed")
    assert result.returncode == 0, result.stderr


def test_a_real_installation_is_never_shadowed_and_stubs_keep_their_mocks(tmp_path):
    (tmp_path / "torch_npu").mkdir()
    (tmp_path / "torch_npu/__init__.py").write_text("from torch_npu import _C")
    (tmp_path / "torch_npu/_C.py").touch()
    run_python(f"""
        import importlib.util, sys, types
        from unittest.mock import MagicMock
        import torch
        from attnkit.compat import install
        sys.path.insert(0, {str(tmp_path)!r})
        assert not install("torch_npu", force=True)
        import torch_npu as real
        assert not install("torch_npu") and not install("torch_npu", module=real)
        assert not hasattr(real, "npu_rms_norm") and not hasattr(torch.ops.npu, "npu_rms_norm")

        for stub in (types.ModuleType("torch_npu"), MagicMock()):
            stub.npu_rms_norm = stub.unrelated = stub.npu = mock = MagicMock()
            sys.modules["torch_npu"] = stub
            sys.modules.pop("torch_npu.atb", None)
            assert install("torch_npu") and install("torch_npu") and importlib.util.find_spec("torch_npu")
            import torch_npu
            from torch_npu.atb import npu_ring_mla
            assert torch_npu is stub and stub.unrelated is stub.npu is mock and stub.atb.npu_ring_mla is npu_ring_mla
            assert stub.npu_rms_norm(torch.full((4,), 2.0), torch.ones(4), 12.0)[1].item() == 0.25

        other = types.SimpleNamespace()
        assert install("torch_npu", module=other) and other.npu_rms_norm is stub.npu_rms_norm
        assert sys.modules["torch_npu"] is stub and not other.npu.is_available()
    """)


def test_what_is_no_module_is_refused():
    with pytest.raises(ValueError, match="module is 'torch_npu'"):
        attnkit.compat.install("torch_npu", module="torch_npu")
    assert "torch_npu" not in sys.modules
