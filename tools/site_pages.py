"""MkDocs hooks that lay the site out as the repository is laid out.

Each file keeps its path from the root, so a link that works on GitHub works in the
site, and none has to be rewritten. The README becomes the home page.
"""

import re
from pathlib import Path

import griffe
from mkdocs.structure.files import File, Files, InclusionLevel

ROOT = Path(__file__).resolve().parents[1]
PACKAGE = "keras_tfdata_patch"
REFERENCE = "docs/reference.md"


class Listing(File):
    """A file that is not Markdown, shown as a page under its own name."""

    def is_documentation_page(self):
        return True


class FenceExamples(griffe.Extension):
    """Markdown would take the `>>>` of a docstring's example for a quotation."""

    def on_instance(self, *, obj, **kwargs):
        if docstring := obj.docstring:
            fenced = r"```pycon\n\g<0>\n```"
            docstring.value = re.sub(r"(?m)^>>> .*(\n.+)*", fenced, docstring.value)


def _paths(pattern):
    return sorted(path.relative_to(ROOT).as_posix() for path in ROOT.glob(pattern))


def _linked_sources():
    """The files that a page links to, other than pages and pictures."""
    found = set()
    for page in (ROOT / path for path in _paths("*.md") + _paths("docs/*.md")):
        for link in re.findall(r"\]\(([\w./-]+)\)", page.read_text(encoding="utf-8")):
            target = (page.parent / link).resolve()
            if target.is_file() and target.suffix not in (".md", ".png", ".svg"):
                found.add(target.relative_to(ROOT).as_posix())
    return sorted(found)


def _listing(config, path):
    language = "python" if path.endswith(".py") else "text"
    text = (ROOT / path).read_text(encoding="utf-8")
    content = f"# {path}\n\n````{language}\n{text}````\n"
    included = InclusionLevel.INCLUDED  # Else MkDocs leaves out `.github`.
    return Listing.generated(config, path, content=content, inclusion=included)


def _reference(config):
    package = griffe.load(PACKAGE, search_paths=[ROOT], allow_inspection=False)
    entries = [f"::: {PACKAGE}.{name}" for name in package.exports]
    content = "\n\n".join(
        ["# Reference", "The docstrings of the [API](api.md).", *entries]
    )
    return File.generated(config, REFERENCE, content=content)


def on_config(config):
    readme = (ROOT / "README.md").read_text(encoding="utf-8")
    table = "".join(re.findall(r"^\| \[.*", readme, re.M))
    manual = list(dict.fromkeys(re.findall(r"\((docs/[\w-]+\.md)\)", table)))
    manual.insert(manual.index("docs/api.md") + 1, REFERENCE)
    config.nav = [
        {"Home": "README.md"},
        *manual,
        *(path for path in _paths("*.md") if path != "README.md"),
        {"Source files": _linked_sources()},
    ]


def on_files(files, config):
    theme = [file for file in files if file.src_dir != config.docs_dir]
    pages = [
        File(path, str(ROOT), config.site_dir, config.use_directory_urls)
        for path in _paths("*.md") + _paths("docs/*.*")
    ]
    listings = [_listing(config, path) for path in _linked_sources()]
    return Files([*theme, *pages, *listings, _reference(config)])
