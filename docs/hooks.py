"""MkDocs hooks: add the README, the changelog, the examples and the docstrings to these pages."""

import re
from pathlib import Path

import griffe
from mkdocs.structure.files import File

ROOT = Path(__file__).parent.parent
RESULTS = ("BatchPlan", "Result", "Row")  # users get these from us, and need no constructor


class UnpackOptions(griffe.UnpackTypedDictExtension):
    """Show each key of `**options: Unpack[...]` as an argument, inherited keys too."""

    def on_class(self, **_):
        """Leave a `TypedDict` as it is. Griffe would delete the keys that its subclasses need."""


def on_files(files, config):
    def add(name, text):
        files.append(File.generated(config, name, content=text))

    add("index.md", (ROOT / "README.md").read_text(encoding="utf-8"))
    add("CHANGELOG.md", (ROOT / "CHANGELOG.md").read_text(encoding="utf-8"))
    scripts = sorted((ROOT / "examples").glob("*.py"))
    for script in scripts:
        code = script.read_text(encoding="utf-8")
        add(f"examples/{script.stem}.md", f"# {script.name}\n\n```python\n{code}```\n")
    links = "".join(f"- [{script.name}]({script.stem}.md)\n" for script in scripts)
    add("examples/index.md", f"# Examples\n\n{links}")
    return files


def on_page_markdown(markdown, page, **_):
    """The pages' links are written for a clone, in which the README is beside `docs`."""
    markdown = re.sub(r"\]\((?:\.\./)?(examples/\w+)\.py\)", r"](\1.md)", markdown)
    markdown = markdown.replace("](../CHANGELOG.md", "](CHANGELOG.md")
    if page.file.src_uri in ("index.md", "CHANGELOG.md"):
        return markdown.replace("](docs/", "](").replace("](examples)", "](examples/index.md)")
    if page.file.src_uri == "api.md":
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
