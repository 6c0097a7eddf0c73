"""The README and the manual run, and agree with the package."""

import re

import pages
import pytest
from helpers import ROOT

import keras_tfdata_patch

PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
RUN_BY_THEIR_OWN_TESTS = ("cookbook.md", "tutorial.md")
SOURCES = sorted((ROOT / "keras_tfdata_patch").rglob("*.py"))


def text_of(name):
    return (ROOT / "docs" / name).read_text()


def runs_here(page):
    return pages.code_of(page.read_text()) and page.name not in RUN_BY_THEIR_OWN_TESTS


@pytest.mark.parametrize("page", list(filter(runs_here, PAGES)), ids=lambda p: p.name)
def test_code_runs(page, tmp_path):
    pages.run(page.read_text(), tmp_path)


@pytest.mark.once
@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    for path, anchor in re.findall(
        r"\]\((?!https:)([^)#]*)#?([^)]*)\)", page.read_text()
    ):
        target = page.parent / path if path else page
        assert target.exists()
        if anchor:
            headings = re.findall(r"^#+ (.*)", target.read_text().lower(), re.M)
            assert anchor in [
                re.sub(r"[^\w -]", "", h).replace(" ", "-") for h in headings
            ]


@pytest.mark.once
def test_readme_lists_every_page():
    assert [p.name for p in PAGES[1:] if p.name not in PAGES[0].read_text()] == []


@pytest.mark.once
def test_every_public_name_and_subpackage_is_described():
    for name in keras_tfdata_patch.__all__:
        assert f"`{name}(" in text_of("api.md")
    for part in (ROOT / "keras_tfdata_patch").glob("_[a-z]*"):
        assert f"`{part.stem}`" in text_of("architecture.md")


@pytest.mark.once
def test_every_listed_error_is_one_that_the_package_raises():
    source = re.sub(r'"\s+f?"', "", "".join(path.read_text() for path in SOURCES))
    table = text_of("errors.md")
    messages = re.findall(r"^\| `(.*?)`", table, re.M)
    assert messages
    assert [message for message in messages if message not in source] == []
