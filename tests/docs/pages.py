"""The README and the manual."""

import re
from pathlib import Path

ROOT = Path(__file__).resolve().parents[2]
PAGES = {
    page: page.read_text("utf-8")
    for page in (ROOT / "README.md", ROOT / "CONTRIBUTING.md", *sorted(ROOT.glob("docs/*.md")))
}
_BLOCK = re.compile(r"^```(?P<language>\w*)\n(?P<code>.*?)^```", re.DOTALL | re.MULTILINE)


def blocks(page, language=None):
    return [block for block in _BLOCK.finditer(PAGES[page]) if language in (None, block["language"])]


def prose(page):
    return _BLOCK.sub("", PAGES[page])
