"""The Python examples in the README, the manual and the docstrings run. Those of one page share their variables."""

import ast
import inspect
import pkgutil
import re
import textwrap

import pytest
import torch
import torch.distributed as dist

import attnkit
from tests.docs.pages import PAGES, ROOT, blocks, prose
from tests.support.process import run_python

CHANGES_THE_PROCESS = re.compile(r"compat\.install\(|^torch\.[\w.]+ = ", re.MULTILINE)
IN_DOCSTRINGS = {
    f"{path.relative_to(ROOT / 'src/attnkit').as_posix()}-{number}": textwrap.dedent(code)
    for path in sorted(ROOT.glob("src/attnkit/**/*.py"))
    for number, code in enumerate(re.findall(r"```python\n(.*?) *```", path.read_text("utf-8"), re.DOTALL))
}


@pytest.mark.parametrize("page", [page for page in PAGES if blocks(page, "python")], ids=lambda page: page.name)
def test_examples_run(page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    examples, variables = blocks(page, "python"), {"__name__": "__main__"}
    if CHANGES_THE_PROCESS.search(script := "".join(example["code"] for example in examples)):
        return run_python(script)
    for example in examples:
        lines_before = "\n" * PAGES[page].count("\n", 0, example.start("code"))  # for a traceback's line numbers
        exec(compile(lines_before + example["code"], str(page), "exec"), variables)


@pytest.mark.parametrize("name", [name for name, code in IN_DOCSTRINGS.items() if not CHANGES_THE_PROCESS.search(code)])
def test_a_docstrings_example_needs_only_torch_and_attnkit(name, request):
    if name.startswith("distributed"):
        dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
        request.addfinalizer(dist.destroy_process_group)
    exec(IN_DOCSTRINGS[name], {"torch": torch, "attnkit": attnkit})


def test_the_docstrings_examples_that_change_the_process():
    run_python("import attnkit, torch\n" + "".join(filter(CHANGES_THE_PROCESS.search, IN_DOCSTRINGS.values())))


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_quoted_names_exist_and_take_their_arguments(page):
    for name, arguments in re.findall(r"`(attnkit(?:\.\w+)+)(\([^`]*\))?`", prose(page)):
        found = pkgutil.resolve_name(name)
        if arguments:
            call = ast.parse(name + arguments, mode="eval").body
            inspect.signature(found).bind(*call.args, **{keyword.arg: None for keyword in call.keywords})


def test_no_example_hides_in_a_block_that_is_not_run():
    for page in PAGES:
        assert "```" not in prose(page), f"{page.name} has an indented block"
        for block in blocks(page):
            assert block["language"] in ("python", "sh") or "attnkit" not in block["code"], page.name
