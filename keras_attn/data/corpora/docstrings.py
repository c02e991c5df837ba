"""Classification corpora made from the docstrings of the installed standard library."""

import ast
import re
import sysconfig
from collections import defaultdict
from collections.abc import Callable, Iterator
from pathlib import Path

from keras_attn.data.splits import Split

# Every supported Python has these, also where a distribution ships tkinter and IDLE apart.
_PACKAGES = (
    "asyncio",
    "email",
    "http",
    "importlib",
    "logging",
    "multiprocessing",
    "unittest",
    "urllib",
    "xml",
)
_MIN_WORDS = 5
_SENTENCE_END = re.compile(r"(?<=[.?!]) (?=[A-Z])")


def docstring_paragraphs() -> Split:
    """Return paragraphs of docstrings, each labelled with its package."""
    return _labelled_by_package(_paragraphs)


def whole_docstrings() -> Split:
    """Return docstrings of several sentences, one to a line, each labelled with its package."""
    return _labelled_by_package(_as_document)


def _paragraphs(docstring: str) -> list[str]:
    blocks = (block.split() for block in re.split(r"\n\s*\n", docstring))
    return [" ".join(words) for words in blocks if len(words) >= _MIN_WORDS]


def _as_document(docstring: str) -> list[str]:
    sentences = [part for text in _paragraphs(docstring) for part in _SENTENCE_END.split(text)]
    return ["\n".join(sentences)] if len(sentences) > 1 else []


def _labelled_by_package(texts_of: Callable[[str], list[str]]) -> Split:
    library = Path(sysconfig.get_path("stdlib"))
    owners = defaultdict(set)
    for package in _PACKAGES:
        for docstring in _docstrings(library / package):
            for text in texts_of(docstring):
                owners[text].add(package)
    # A text that two packages share has no right label.
    labels = {text: packages.pop() for text, packages in owners.items() if len(packages) == 1}
    if len(set(labels.values())) < 2:
        raise ValueError(
            f"This corpus is made from the standard library's source, and {library} holds none. "
            "Choose another corpus, or use your own files."
        )
    return Split(list(labels), list(labels.values()))


def _docstrings(folder: Path) -> Iterator[str]:
    for path in sorted(folder.rglob("*.py")):
        if "test" in path.relative_to(folder).parts:
            continue
        for node in ast.walk(ast.parse(path.read_bytes())):
            if isinstance(node, ast.Module | ast.ClassDef | ast.FunctionDef | ast.AsyncFunctionDef):
                yield ast.get_docstring(node) or ""
