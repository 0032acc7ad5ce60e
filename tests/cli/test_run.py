"""`attnkit run` on commands and children. A process that imports PyTorch takes seconds, so each checks much."""

import json
import os
import signal
import subprocess
import sys
import textwrap
from pathlib import Path
from unittest.mock import Mock

import pytest
import torch

from attnkit.cli import run
from tests.support.process import attnkit_run

posix = pytest.mark.skipif(os.name != "posix", reason="needs a shell and signals")


def write(path, text):
    path.parent.mkdir(exist_ok=True)
    path.write_text(textwrap.dedent(text))
    return path


def path_with(*folders):
    return os.pathsep.join(filter(None, [*map(str, folders), os.environ.get("PYTHONPATH")]))


def child(code, *folders):
    """Runs code in a Python that has the environment of a child."""
    settings = json.dumps({"installs": {"flash_attn": {"version": "2.6.3"}}, "patch": False})
    environment = os.environ | {"ATTNKIT_RUN": settings, "PYTHONPATH": path_with(run._CHILD_SITE, *folders)}
    result = subprocess.run([sys.executable, "-c", code], env=environment, capture_output=True, text=True)
    assert result.returncode == 0, result.stderr
    return result


def test_a_console_script_runs_with_its_arguments_and_gives_its_status(tmp_path):
    write(tmp_path / "tool-1.dist-info/METADATA", "Name: tool\nVersion: 1")
    write(tmp_path / "tool-1.dist-info/entry_points.txt", "[console_scripts]\nsome-tool = tool:main")
    write(tmp_path / "tool.py", "import sys, flash_attn\ndef main(): print(sys.argv); return 5")
    result = attnkit_run("some-tool", "--patch", "x", PYTHONPATH=path_with(tmp_path))
    assert (result.returncode, result.stdout) == (5, "['some-tool', '--patch', 'x']\n"), result.stderr


@posix
def test_a_spawned_worker_is_set_up_and_an_interrupt_ends_the_script_by_its_signal(tmp_path):
    script = """
        import multiprocessing, signal, torch, flash_attn

        class Version(str):
            pass

        def work():
            return Version(flash_attn.__version__)

        if __name__ == "__main__":
            with multiprocessing.get_context("spawn").Pool(1) as pool:
                print(pool.apply_async(work).get(200))
            signal.signal(signal.SIGINT, signal.default_int_handler)
            signal.raise_signal(signal.SIGINT)
    """
    result = attnkit_run("--flash-attn-version", "2.6.3", write(tmp_path / "script.py", script))
    assert (result.returncode, result.stdout) == (-signal.SIGINT, "2.6.3\n"), result.stderr
    assert result.stderr.count("Traceback") == 1


@posix
@pytest.mark.large
def test_another_program_takes_over_the_process(tmp_path):
    code = "import flash_attn, os; print(flash_attn.__version__)"
    script = write(tmp_path / "launch", f"#!/bin/sh\necho $PPID $1; '{sys.executable}' -c '{code}'; kill -PIPE $$")
    script.chmod(0o755)
    result = attnkit_run("--flash-attn-version", "2.6.3", script, "-x")
    assert (result.returncode, result.stdout) == (-signal.SIGPIPE, f"{os.getpid()} -x\n2.6.3\n"), result.stderr


@pytest.mark.large
def test_torchrun_workers_get_patched_models(tmp_path):
    script = """
        import sys, torch, transformers
        config = transformers.LlamaConfig(
            vocab_size=32, hidden_size=32, intermediate_size=32, num_hidden_layers=1, num_attention_heads=2
        )
        transformers.LlamaForCausalLM(config).save_pretrained(sys.argv[1])
        model, _ = transformers.AutoModelForCausalLM.from_pretrained(sys.argv[1], output_loading_info=True)
        print(model.config._attn_implementation)
    """
    result = attnkit_run("--patch", "torchrun", write(tmp_path / "script.py", script), tmp_path)
    assert (result.returncode, result.stdout) == (0, "attnkit\n"), result.stderr


def test_patch_reaches_a_loader_and_survives_a_failure(monkeypatch, tmp_path):
    transformers = pytest.importorskip("transformers")
    from attnkit.compat import _program

    base = transformers.PreTrainedModel
    monkeypatch.setattr(base, "from_pretrained", vars(base)["from_pretrained"])
    _program._wrap_loader("PreTrainedModel", transformers.modeling_utils)
    config = transformers.BertConfig(vocab_size=8, hidden_size=32, num_hidden_layers=1, num_attention_heads=2)
    transformers.BertModel(config).save_pretrained(tmp_path)
    assert transformers.AutoModel.from_pretrained(tmp_path).config._attn_implementation == "attnkit"
    _program.patching.patch(model := transformers.BertModel(config), skip_padding=True)
    _program._patch(model)  # as PEFT's loader does with a model that it is given
    assert not model(torch.ones(1, 2, dtype=torch.long), torch.tensor([[1, 0]]))[0][0, 1].any()
    monkeypatch.setattr("attnkit.compat.transformers.fusions.fuse", lambda *_: 1 / 0)
    with pytest.warns(UserWarning, match="leaves BertModel as it is: ZeroDivisionError"):
        assert transformers.AutoModel.from_pretrained(tmp_path).config._attn_implementation == "sdpa"


@pytest.mark.parametrize(
    "first",
    [
        "import flash_attn.bert_padding",
        pytest.param("import attnkit", marks=pytest.mark.large),
        pytest.param("from importlib.metadata import version; version('flash-attn')", marks=pytest.mark.large),
    ],
)
def test_a_child_is_set_up_whatever_it_asks_for_first(first):
    code = "import sys; print(sys.modules['flash_attn'].__version__, 'torch_npu' in sys.modules)"
    assert child(f"{first}; {code}").stdout == "2.6.3 False\n"


def test_a_child_without_pytorch_imports_nothing_and_runs_its_own_sitecustomize(tmp_path):
    write(tmp_path / "sitecustomize.py", "print('mine')")
    code = "import sys; print(sys.path, sys.modules['sitecustomize'], sorted(set(sys.modules) - {'_attnkit_child'}))"
    plain = subprocess.check_output([sys.executable, "-c", code], env=os.environ | {"PYTHONPATH": path_with(tmp_path)})
    assert child(code, tmp_path).stdout.splitlines() == plain.decode().splitlines()


def test_a_child_that_lacks_attnkit_or_has_another_runs_as_before(tmp_path):
    write(tmp_path / "torch.py", "")
    hide = f"import sys; sys.path[:] = {[str(tmp_path), str(Path(os.__file__).parent)]} + "
    hide += "[path for path in sys.path if path.endswith(('lib-dynload', 'DLLs'))]; import torch, importlib.util; "
    code = hide + "print(importlib.util.find_spec('flash_attn'))"
    result = child(code)
    assert (result.stdout, result.stderr) == ("None\n", "")
    write(tmp_path / "attnkit/__init__.py", "")
    result = child(code)
    assert result.stdout == "None\n"
    assert "runs without attnkit" in result.stderr


@pytest.mark.parametrize(("name", "complaint"), [("no-such-tool", "does not exist"), ("tests", "has no __main__.py")])
def test_an_unknown_command_is_refused(command, name, complaint):
    result = command("run", name)
    assert result.exit_code == 2
    assert complaint in result.output


@posix
@pytest.mark.parametrize("platform", ["linux", "win32"])
def test_a_program_that_the_system_cannot_run_is_refused(command, monkeypatch, tmp_path, platform):
    (program := tmp_path / "program").write_bytes(bytes(64))
    program.chmod(0o755)
    for name, stand_in in {"sys": Mock(platform=platform, path=[""]), "signal": Mock(), "set_up": Mock()}.items():
        monkeypatch.setattr(run, name, stand_in)
    monkeypatch.setattr(run, "_pass_to_children", Mock())
    result = command("run", program)
    assert result.exit_code == 2
    assert "cannot be run" in " ".join(result.output.replace("│", " ").split())
