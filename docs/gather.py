"""Gather the site's pages in build/pages: these, the README, the changelog and the examples."""

import re
import shutil
from pathlib import Path

import griffe

ROOT = Path(__file__).parent.parent
PAGES = ROOT / "build" / "pages"
RESULTS = ("BatchPlan", "Result", "Row")  # users get these from us, and need no constructor


class UnpackOptions(griffe.UnpackTypedDictExtension):
    """Show each key of `**options: Unpack[...]` as an argument, inherited keys too."""

    def on_class(self, **_):
        """Leave a `TypedDict` as it is. Griffe would delete the keys that its subclasses need."""


def gather():
    shutil.rmtree(PAGES, ignore_errors=True)
    shutil.copytree(ROOT / "docs", PAGES, ignore=shutil.ignore_patterns("*.py", "__pycache__"))
    shutil.copy(ROOT / "README.md", PAGES / "index.md")
    shutil.copy(ROOT / "CHANGELOG.md", PAGES)
    for page in PAGES.glob("*.md"):
        page.write_text(for_the_site(page.read_text("utf-8"), page.name), "utf-8")
    examples = PAGES / "examples"
    examples.mkdir()
    links = ""
    for script in sorted((ROOT / "examples").glob("*.py")):
        code = script.read_text("utf-8")
        text = f"# {script.name}\n\n```python\n{code}```\n"
        (examples / f"{script.stem}.md").write_text(text, "utf-8")
        links += f"- [{script.name}]({script.stem}.md)\n"
    (examples / "index.md").write_text(f"# Examples\n\n{links}", "utf-8")


def for_the_site(markdown, name):
    """The pages' links are written for a clone, in which the README is beside `docs`."""
    markdown = re.sub(r"\]\((?:\.\./)?(examples/\w+)\.py\)", r"](\1.md)", markdown)
    markdown = markdown.replace("](../CHANGELOG.md", "](CHANGELOG.md")
    if name in ("index.md", "CHANGELOG.md"):
        return markdown.replace("](docs/", "](").replace("](examples)", "](examples/index.md)")
    if name == "api.md":
        return "".join(map(with_docstrings, re.split(r"(?m)^(?=## )", markdown)))
    return markdown


def with_docstrings(section):
    """Follow a section's table of names with each one's docstring, and link the names to those."""
    heading = re.match(r"## `(seqbatch\.\w+)`", section)
    module = heading[1] if heading else "seqbatch"
    row = re.compile(r"(?m)^\| `(\w+)` \|")
    docstrings = ""
    for name in row.findall(section):
        docstrings += f"::: {module}.{name}\n"
        if name in RESULTS:
            docstrings += "    options: {merge_init_into_class: false}\n"
        docstrings += "\n"
    return row.sub(rf"| [`\1`][{module}.\1] |", section) + "\n" + docstrings


if __name__ == "__main__":
    gather()
