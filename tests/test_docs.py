"""The Python examples in the README and the manual run. Those of one page share their variables."""

import re
from pathlib import Path

import pytest

from tests.support.process import run_python

ROOT = Path(__file__).parent.parent
EXAMPLE = re.compile(r"^```python\n(.*?)^```", re.DOTALL | re.MULTILINE)
PAGES = [
    page for page in (ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))) if EXAMPLE.search(page.read_text("utf-8"))
]


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_examples_run(page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    text, variables = page.read_text("utf-8"), {"__name__": "__main__"}
    if any("compat.install(" in example for example in EXAMPLE.findall(text)):  # which changes the whole process
        return run_python("".join(EXAMPLE.findall(text)))
    for example in EXAMPLE.finditer(text):
        lines_before = "\n" * text.count("\n", 0, example.start(1))  # so that a traceback shows the page's own lines
        exec(compile(lines_before + example[1], str(page), "exec"), variables)
