import os
import subprocess
import sys
import zipfile

from tests.support.process import ROOT, run_python

CALL = """
import sys, attnkit, torch
attnkit.compat.install("torch_npu")
assert not {"torch._dynamo", "triton"} & sys.modules.keys(), "they are slow to import"
x = torch.ones(1, 1, 1, 16)
print(attnkit.__file__, attnkit.flash_attn(x, x, x).sum().item())
"""


def test_the_wheel_is_pure_python_and_works_outside_the_checkout(tmp_path):
    subprocess.run([sys.executable, "-m", "hatchling", "build", "-t", "wheel", "-d", tmp_path], cwd=ROOT, check=True)
    assert run_from_wheel(tmp_path, CALL) == [str(tmp_path / "site" / "attnkit" / "__init__.py"), "16.0"]
    assert (tmp_path / "site" / "attnkit" / "py.typed").exists()


def test_a_wheel_with_kernels_compiles_none_of_them(tmp_path):
    script = f"""
        from pathlib import Path
        from attnkit.backends.cpu.isa import select
        from tools import build_wheel
        needed = build_wheel.variants_of(select(None))
        build_wheel.build({{x for x in needed if x.name in ("run_swiglu", "play")}}, Path({str(tmp_path)!r}))
    """
    run_python(script)
    call = "import sys, attnkit, torch; x = torch.ones(3); print(attnkit.swiglu(30 * x, x).sum().item())"
    call += "; print('numba' in sys.modules)"
    assert run_from_wheel(tmp_path, call, ATTNKIT_CACHE_DIR=str(tmp_path / "empty")) == ["90.0", "False"]


def run_from_wheel(folder, script, **environment):
    (wheel,) = folder.glob("attnkit-*-py3-none-any.whl")
    zipfile.ZipFile(wheel).extractall(folder / "site")
    environment = os.environ | {"PYTHONPATH": str(folder / "site"), "PATH": ""} | environment
    return subprocess.check_output([sys.executable, "-c", script], cwd=folder, env=environment, text=True).split()
