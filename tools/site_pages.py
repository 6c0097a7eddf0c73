"""Gathers the pages of the site in `build/pages`, laid out as the repository is.

A link that works on GitHub then works in the site. The README becomes the home
page, and its table of pages the navigation.
"""

import json
import re
import shutil
from pathlib import Path

import griffe

ROOT = Path(__file__).resolve().parents[1]
PAGES = ROOT / "build" / "pages"
PACKAGE = "keras_tfdata_patch"
REFERENCE = "docs/docstrings.md"


class FenceExamples(griffe.Extension):
    """Markdown would take the `>>>` of a docstring's example for a quotation."""

    def on_instance(self, *, obj, **kwargs):
        if docstring := obj.docstring:
            fenced = r"```pycon\n\g<0>\n```"
            docstring.value = re.sub(r"(?m)^>>> .*(\n.+)*", fenced, docstring.value)


def _write(path, text):
    (PAGES / path).parent.mkdir(parents=True, exist_ok=True)
    (PAGES / path).write_text(text, encoding="utf-8")


def _copy_page(page):
    """A source file that it links to becomes a page too."""

    def link_to_listing(match):
        source = (page.parent / match[1]).resolve()
        if not source.is_file() or source.suffix in (".md", ".png"):
            return match[0]
        path = source.relative_to(ROOT).as_posix()
        listing = f"source/{path.lstrip('.')}.md"  # Hidden folders are left out.
        language = "python" if source.suffix == ".py" else "text"
        text = source.read_text(encoding="utf-8")
        _write(listing, f"# {path}\n\n````{language}\n{text}````\n")
        return f"]({'../' * (page.parent != ROOT)}{listing})"

    text = page.read_text(encoding="utf-8")
    _write(page.relative_to(ROOT), re.sub(r"\]\(([\w./-]+)\)", link_to_listing, text))


def _reference():
    package = griffe.load(PACKAGE, search_paths=[ROOT], allow_inspection=False)
    entries = [f"::: {PACKAGE}.{name}" for name in package.exports]
    return "\n\n".join(
        ["# Docstrings", "The docstrings of the [API](api.md).", *entries]
    )


def _navigation():
    readme = (ROOT / "README.md").read_text(encoding="utf-8")
    table = readme.partition("## Documentation")[2]
    manual = list(dict.fromkeys(re.findall(r"\((docs/[\w-]+\.md)\)", table)))
    manual.insert(manual.index("docs/api.md") + 1, REFERENCE)
    return [{"Home": "README.md"}, *manual, "CHANGELOG.md", "CONTRIBUTING.md"]


def main():
    shutil.rmtree(PAGES, ignore_errors=True)
    shutil.copytree(ROOT / "docs", PAGES / "docs")
    for page in (*ROOT.glob("*.md"), *ROOT.glob("docs/*.md")):
        _copy_page(page)
    _write(REFERENCE, _reference())
    settings = (ROOT / "tools" / "site.yml").read_text(encoding="utf-8")
    _write("../site.yml", f"{settings}\nnav: {json.dumps(_navigation())}\n")


if __name__ == "__main__":
    main()
