"""The `python` blocks of each page run, in order. A fragment that cannot run alone is marked `py`."""

import importlib
import re
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[1]
PAGES = [path for path in (ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))) if path.exists()]


def blocks(page):
    return re.findall(r"^```python\n(.*?)^```", page.read_text(), re.DOTALL | re.MULTILINE)


def anchors(page):
    headings = re.findall(r"^#+ (.*)", page.read_text(), re.MULTILINE)
    return {re.sub(r"[^\w\- ]", "", heading.lower()).replace(" ", "-") for heading in headings}


@pytest.mark.filterwarnings("error::fuselet.errors.FallbackWarning")
@pytest.mark.parametrize("page", [page for page in PAGES if blocks(page)], ids=lambda page: page.name)
def test_the_examples_run(page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    namespace = {"__name__": "example"}
    for block in blocks(page):
        if "transformers" in block:
            pytest.importorskip("transformers")
        exec(compile(block, page.name, "exec"), namespace)
    assert "fuselet" in "".join(blocks(page))


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    for target, anchor in re.findall(r"\]\((?!https?:)([^)#\s]*)#?([^)\s]*)\)", page.read_text()):
        path = page.parent / target if target else page
        assert path.exists(), target
        assert not anchor or anchor in anchors(path), f"{target}#{anchor}"


@pytest.mark.parametrize("module", ["fuselet", "fuselet.nn", "fuselet.optim"])
def test_the_reference_has_every_public_name(module):
    reference, prefix = (ROOT / "docs" / "api.md").read_text(), module.removeprefix("fuselet").lstrip(".")
    for name in importlib.import_module(module).__all__:
        assert re.search(rf"`{prefix}\.?{name}[(`]", reference), name
