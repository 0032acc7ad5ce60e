"""`install` and `attnkit run`, each in a process of its own."""

import sys
import textwrap

import pytest

import attnkit
from tests.support.process import ROOT, attnkit_run, run_python, transformers_4


def test_transformers_imported_after_the_install():
    result = attnkit_run("-m", "tests.compat.flash_attn.models")
    assert result.returncode == 0, result.stderr


def test_transformers_imported_and_asked_before_the_install():
    run_python(f"""
        import sys
        sys.path.insert(0, {str(ROOT)!r})
        import attnkit, transformers.modeling_utils
        from transformers.utils import is_flash_attn_2_available, is_flash_attn_greater_or_equal
        assert not is_flash_attn_2_available() and not is_flash_attn_greater_or_equal("2.6.0")
        assert attnkit.compat.install("flash_attn")
        import tests.compat.flash_attn.models
    """)


def test_transformers_4_imported_after_the_install():
    result = attnkit_run("-m", "tests.compat.flash_attn.older_models", **transformers_4())
    assert result.returncode == 0, result.stderr


@pytest.mark.large
def test_transformers_4_imported_before_the_install():
    script = """
        import attnkit
        from transformers import DistilBertModel, ModernBertModel
        assert attnkit.compat.install("flash_attn")
        import tests.compat.flash_attn.older_models
    """
    run_python(script, **transformers_4())


def test_diffusers():
    result = attnkit_run("-m", "tests.compat.flash_attn.diffusion")
    assert result.returncode == 0, result.stderr


def test_placeholders_are_replaced_and_unknown_releases_of_transformers_are_left_alone(tmp_path):
    for file in ("bare/flash_attn/", "bare/torch_npu/", "blank/flash_attn/__init__.py", "blank/torch_npu/__init__.py"):
        (tmp_path / file.rpartition("/")[0]).mkdir(parents=True)
        (tmp_path / file).touch()
    (tmp_path / "transformers").mkdir()
    (tmp_path / "transformers/__init__.py").write_text("__version__ = '9.0.0'")
    (tmp_path / "transformers/modeling_flash_attention_utils.py").write_text("RENAMED = True")
    run_python(f"""
        import importlib, itertools, sys
        import attnkit, pytest
        sys.path[:0] = "", {str(tmp_path)!r}
        functions = {{"flash_attn": "flash_attn_func", "torch_npu": "npu_rms_norm"}}
        for folder, name, imported in itertools.product(("bare", "blank"), functions, (False, True)):
            sys.path[0] = f"{{sys.path[1]}}/{{folder}}"
            sys.modules.pop(name, None)
            assert not imported or not hasattr(importlib.import_module(name), functions[name])
            assert attnkit.compat.install(name) and hasattr(importlib.import_module(name), functions[name])
        with pytest.warns(UserWarning, match="leaves this release of transformers.modeling_flash_attention_utils"):
            from transformers.modeling_flash_attention_utils import RENAMED
    """)


REAL_INTERFACE = """
def flash_attn_func(q, k, v, dropout_p=0.0):
    assert q.dtype.itemsize < 8
    return "the real one"
BLOCK_SIZE = 128
"""


def test_a_real_installation_is_left_alone_unless_forced_and_then_gets_what_we_lack(tmp_path):
    (tmp_path / "flash_attn").mkdir()
    (tmp_path / "flash_attn/__init__.py").write_text("from flash_attn import models")
    (tmp_path / "flash_attn/models.py").write_text("GPT = 1")
    (tmp_path / "flash_attn/flash_attn_interface.py").write_text(REAL_INTERFACE)
    run_python(f"""
        import importlib.metadata, importlib.util, sys
        import attnkit, pytest, torch
        sys.path.insert(0, {str(tmp_path)!r})
        assert not attnkit.compat.install("flash_attn")
        import flash_attn
        assert flash_attn.models and not attnkit.compat.install("flash_attn")
        assert attnkit.compat.install("flash_attn", force=True) and attnkit.compat.install("flash_attn")

        import flash_attn.ops.triton.layer_norm
        from flash_attn import flash_attn_func
        from flash_attn.bert_padding import index_first_axis, pad_input, unpad_input
        from flash_attn.flash_attn_interface import flash_attn_unpadded_qkvpacked_func
        from flash_attn.layers.rotary import RotaryEmbedding, apply_rotary_emb, apply_rotary_emb_func
        from flash_attn.ops.layer_norm import dropout_add_layer_norm
        from flash_attn.ops.rms_norm import RMSNorm, dropout_add_rms_norm, rms_norm
        assert flash_attn.ops.triton.layer_norm.rms_norm_fn and importlib.util.find_spec("flash_attn.ops")
        assert flash_attn.__version__ == importlib.metadata.version("flash-attn") == "2.8.4"
        for lacking in ("utils", "modules.block", "_setup"):
            with pytest.raises(ImportError):
                importlib.import_module(f"flash_attn.{{lacking}}")
        assert "transformers" not in sys.modules

        from flash_attn.flash_attn_interface import BLOCK_SIZE
        from flash_attn.models import GPT
        x = torch.ones(1, 1, 1, 8)
        assert flash_attn_func(x, x, x).equal(x)
        assert flash_attn_func(x, x, x, 0.1).shape == x.shape
        with pytest.warns(UserWarning, match="1024 channels, so the real flash_attn runs it"):
            assert flash_attn_func(*[torch.ones(1, 1, 1, 1032)] * 3) == "the real one"
        with pytest.warns(UserWarning, match="float64, so its flash_attn uses plain PyTorch"):
            assert flash_attn_func(*[x.double()] * 3).equal(x.double())
    """)


def test_a_script_gets_its_arguments_its_folder_and_its_exit_status(tmp_path):
    (tmp_path / "neighbour.py").write_text("STATUS = 7")
    script = """
        import sys, neighbour, torch
        from flash_attn import __version__, bert_padding
        print(__name__, sys.argv[1:], __version__, len(bert_padding.unpad_input(torch.ones(1, 1), torch.ones(1, 1))))
        assert "torch_npu" not in sys.modules
        sys.exit(neighbour.STATUS)
    """
    (tmp_path / "script.py").write_text(textwrap.dedent(script))
    result = attnkit_run(
        "--without", "torch_npu", "--flash-attn-version", "2.6.3", tmp_path / "script.py", "--help", "-m", "x"
    )
    assert (result.returncode, result.stdout) == (7, "__main__ ['--help', '-m', 'x'] 2.6.3 4\n"), result.stderr


def test_an_unknown_name_or_version_is_refused():
    with pytest.raises(ValueError, match="name is 'xformers'"):
        attnkit.compat.install("xformers")
    with pytest.raises(ValueError, match="version is '3'"):
        attnkit.compat.install("flash_attn", version="3")
    assert "flash_attn" not in sys.modules
