"""The reference: a page for each public name, which mkdocstrings fills from its docstring."""

import functools
import importlib
import inspect
import json
import pkgutil
import re
import textwrap
from types import FunctionType
from typing import Any

import griffe

import keras_attn

SECTIONS = {
    "layers": "Layers",
    "patterns": "Patterns",
    "explain": "Explaining",
    "testing": "Testing",
    "training": "Training",
    "serving": "Serving",
    "text": "Text models",
    "data": "Data",
    "cli": "For scripts",
}
SECTION = re.compile(r"^(\w[\w ]*):\n((?:(?:    .*)?\n)*    .*)", re.MULTILINE)
ENTRY = re.compile(r"^((?:[\w*]+,\s+)*[\w*]+):\s(.*(?:\n .*)*)", re.MULTILINE)


@functools.cache
def public() -> dict[str, Any]:
    """Each class and function in an `__all__`, the package's or a module's, by its dotted name."""
    inner = pkgutil.iter_modules(keras_attn.__path__, "keras_attn.")
    modules = [keras_attn, *(importlib.import_module(x.name) for x in inner if "._" not in x.name)]
    found = {
        f"{module.__name__}.{name}": getattr(module, name)
        for module in modules
        for name in getattr(module, "__all__", ())
    }
    # Of two names for one thing, the shorter comes first and stays.
    paths = {value: path for path, value in reversed(found.items()) if callable(value)}
    return {path: value for value, path in reversed(paths.items())}


def section_of(path: str) -> str:
    folder = (path if path.count(".") > 1 else public()[path].__module__).split(".")[1]
    return SECTIONS.get(folder, folder.capitalize())


def page(path: str, manual: str) -> str:
    """A method is listed, and so promised, only if the manual or the class's docstring names it."""
    value = public()[path]
    text = manual + (inspect.getdoc(value) or "")
    ours = [x for x in getattr(value, "__mro__", ()) if x.__module__.startswith("keras_attn")]
    methods = {
        name: None
        for cls in ours
        for name, member in vars(cls).items()
        if not name.startswith("_")
        and isinstance(member, (FunctionType, classmethod, staticmethod, property))
        and member.__doc__
        and re.search(rf"\b{name}\(|`{name}`", text)
    }
    heading, members = path.removeprefix("keras_attn."), list(methods) or False
    options = {"heading": heading, "members": members, "inherited_members": members}
    return f"::: {path}\n    options: {json.dumps(options)}\n"


def as_markdown(docstring: str) -> str:
    """Griffe's own parsers take one argument an entry, and ours often share a description."""

    def entry(match: re.Match) -> str:
        names = ", ".join(f"`{name}`" for name in re.findall(r"[\w*]+", match[1]))
        return f"\n{names}\n:   {' '.join(match[2].split())}\n"

    def section(match: re.Match) -> str:
        title, body = match[1].replace("Args", "Arguments"), textwrap.dedent(match[2])
        if body.startswith(">>>"):
            body = f"```pycon\n{body}\n```"
        elif ENTRY.match(body):
            body = ENTRY.sub(entry, body)
        elif len(title.split()) > 2 or not title[0].isupper():  # A sentence before an equation.
            return match[0].replace("\n", "\n\n", 1)
        return f"**{title}**\n\n{body}"

    return linked(SECTION.sub(section, docstring))


def linked(markdown: str) -> str:
    """With each public name that stands alone in backticks made a link to its page."""
    paths = {path.rpartition(".")[2]: path for path in public()}
    # Such a word as `export` is as often a method's name, or an argument's.
    paths = {name: path for name, path in paths.items() if not name.isalpha() or name[0].isupper()}

    def link(match: re.Match) -> str:
        return f"[{match[0]}][{paths[match[1]]}]" if match[1] in paths else match[0]

    others = r"(?s:```.*?```)|\[[^]\n]*\]\(|^#.*"
    return re.sub(rf"(?m){others}|`(?:keras_attn\.)?([^`]+)`", link, markdown)


class Docstrings(griffe.Extension):
    """Shows what `help()` shows, as Markdown."""

    def on_object(self, *, obj: griffe.Object, **_: Any) -> None:
        if obj.docstring and (obj.is_class or obj.is_function or obj.is_attribute):
            obj.docstring.value = as_markdown(_at_run_time().get(obj.path, obj.docstring.value))


@functools.cache
def _at_run_time() -> dict[str, str]:
    return {f"{x.__module__}.{x.__qualname__}": inspect.getdoc(x) or "" for x in public().values()}
