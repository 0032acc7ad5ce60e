"""The API reference and the site leave nothing out."""

import pkgutil
import re

import attnkit.compat.transformers
import attnkit.distributed
from tests.docs.pages import PAGES, ROOT

PACKAGES = attnkit, attnkit.nn, attnkit.compat, attnkit.compat.cann, attnkit.compat.transformers, attnkit.distributed


def test_the_reference_has_every_public_function_and_class():
    listed = map(pkgutil.resolve_name, re.findall(r"^::: (\S+)", PAGES[ROOT / "docs/api.md"], re.MULTILINE))
    public = (getattr(package, name) for package in PACKAGES for name in package.__all__)
    assert set(listed) == set(filter(callable, public))


def test_the_site_has_every_page():
    listed = re.findall(r"\w+\.md", (ROOT / "mkdocs.yml").read_text("utf-8"))
    assert sorted(listed) == sorted(page.name for page in ROOT.glob("docs/*.md"))
