"""The Python examples in the README and the manual run. Those of one page share their variables."""

import re

import pytest

from tests.docs.pages import PAGES, blocks
from tests.support.process import run_python

CHANGES_THE_PROCESS = re.compile(r"compat\.install\(|^torch\.[\w.]+ = ", re.MULTILINE)


@pytest.mark.parametrize("page", [page for page in PAGES if blocks(page, "python")], ids=lambda page: page.name)
def test_examples_run(page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    examples, variables = blocks(page, "python"), {"__name__": "__main__"}
    if CHANGES_THE_PROCESS.search(script := "".join(example["code"] for example in examples)):
        return run_python(script)
    for example in examples:
        lines_before = "\n" * PAGES[page].count("\n", 0, example.start("code"))  # for a traceback's line numbers
        exec(compile(lines_before + example["code"], str(page), "exec"), variables)


def test_no_example_hides_in_a_block_that_is_not_run():
    for page in PAGES:
        for block in blocks(page):
            assert block["language"] in ("python", "sh") or "attnkit" not in block["code"], page.name
