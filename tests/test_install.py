import os
import subprocess
import sys
import zipfile
from pathlib import Path

ROOT = Path(__file__).parents[1]
CALL = """
import sys, attnkit, torch
attnkit.compat.install("torch_npu")
assert not {"torch._dynamo", "triton"} & sys.modules.keys(), "they are slow to import"
x = torch.ones(1, 1, 1, 16)
print(attnkit.__file__, attnkit.flash_attn(x, x, x).sum().item())
"""


def test_the_wheel_is_pure_python_and_works_outside_the_checkout(tmp_path):
    subprocess.run([sys.executable, "-m", "hatchling", "build", "-t", "wheel", "-d", tmp_path], cwd=ROOT, check=True)
    (wheel,) = tmp_path.glob("attnkit-*-py3-none-any.whl")
    site = tmp_path / "site"
    zipfile.ZipFile(wheel).extractall(site)
    assert (site / "attnkit" / "py.typed").exists()
    environment = os.environ | {"PYTHONPATH": str(site), "PATH": ""}
    said = subprocess.check_output([sys.executable, "-c", CALL], cwd=tmp_path, env=environment, text=True)
    assert said.split() == [str(site / "attnkit" / "__init__.py"), "16.0"]
