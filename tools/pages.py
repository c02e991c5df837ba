"""MkDocs hooks. The site is the README, docs/, the files that they link to, and the reference."""

import posixpath
import re
from pathlib import Path
from typing import Any

import reference
import write_notebooks
from mkdocs.structure.files import File, Files

ROOT = Path(__file__).parents[1]
LINK = re.compile(r"(?s:```.*?```)|\]\((?!\w+:|#)([^)#]+)")
NOT_SEARCHED = "---\nsearch: {exclude: true}\n---\n"
LEARN = ("installing", "tutorial", "forecasting")
CONTRIBUTE = ("extending", "contributing")


def manual() -> list[str]:
    """The pages of docs/, in the order in which the README last names them."""
    readme = (ROOT / "README.md").read_text("utf-8")
    names = sorted(path.name for path in ROOT.glob("docs/*.md"))
    return sorted(names, key=lambda name: readme.rfind(f"docs/{name}") % len(readme))


def in_site(path: str) -> str:
    """Where a file of the repository goes."""
    if path == "README.md":
        return "index.md"
    if path.startswith("docs/"):
        return path.removeprefix("docs/")
    return path if path.endswith((".md", ".ipynb")) else f"{path}.md"


def relinked(path: str, linked_to: list[str]) -> str:
    """The page with its links made to work in the site. Their targets join `linked_to`."""

    def link(match: re.Match) -> str:
        if not match[1]:
            return match[0]
        target = posixpath.normpath(posixpath.join(posixpath.dirname(path), match[1]))
        if target not in linked_to:
            linked_to.append(target)
        return f"]({posixpath.relpath(in_site(target), posixpath.dirname(in_site(path)))}"

    text = (ROOT / path).read_text("utf-8")
    if notebook := write_notebooks.NOTEBOOKS.get(path):
        text = text.replace("\n", f"\n\n[Download as a notebook](../{notebook})\n", 1)
    return reference.linked(LINK.sub(link, text))


def on_config(config: Any) -> None:
    names = manual()
    sections: dict[str, list] = {title: [] for title in reference.SECTIONS.values()}
    for path in reference.public():
        page = {path.rpartition(".")[2]: f"reference/{path}.md"}
        sections.setdefault(reference.section_of(path), []).append(page)
    config.nav = [
        {"Home": "index.md"},
        {"Learn": [name for name in names if name.startswith(LEARN)]},
        {"Look up": [name for name in names if not name.startswith(LEARN + CONTRIBUTE)]},
        {"Reference": [{title: pages} for title, pages in sections.items() if pages]},
        {"Contribute": [name for name in names if name.startswith(CONTRIBUTE)]},
        {"Changes": "CHANGELOG.md"},
    ]


def on_files(files: Files, config: Any) -> Files:
    def add(path: str, content: str) -> None:
        if known := files.get_file_from_path(path):
            files.remove(known)
        files.append(File.generated(config, path, content=content))

    pages = ["README.md", *(f"docs/{name}" for name in manual())]
    paths = [*pages, "CHANGELOG.md"]
    for path in paths:  # It grows as links are found.
        source = ROOT / path
        if path.endswith(".md"):
            add(in_site(path), relinked(path, paths))
        elif source.is_dir():
            items = sorted(x.name for x in source.iterdir() if not x.name.startswith(("_", ".")))
            links = [f"[{x}]({posixpath.basename(path)}/{in_site(x)})" for x in items]
            add(in_site(path), "\n- ".join([f"{NOT_SEARCHED}# {path}\n", *links]))
            paths += [f"{path}/{x}" for x in items if f"{path}/{x}" not in paths]
        elif path.endswith(".ipynb"):
            add(path, source.read_text("utf-8"))
        elif not path.startswith("docs/"):
            code = f"````{source.suffix[1:]}\n{source.read_text('utf-8')}````"
            add(in_site(path), f"{NOT_SEARCHED}# {path}\n\n{code}\n")
    for_users = [x for x in pages if x != "docs/contributing.md"]
    text = "".join((ROOT / path).read_text("utf-8") for path in for_users)
    for path in reference.public():
        add(f"reference/{path}.md", reference.page(path, text))
    return files
