"""Showing a class's inherited arguments in `help()`, though each is documented only once."""

import inspect
import re


def with_inherited_arguments(cls: type) -> str:
    """The docstring of `cls`, with what its base classes say of their arguments."""
    own, *bases = (
        inspect.cleandoc(vars(x).get("__doc__") or "")
        for x in cls.__mro__
        if x.__module__.startswith("keras_attn.")
    )
    text, heading, example = own.partition("\n\nExample:\n")
    if shared := "".join(_section(base, "Args") for base in bases):
        text += f"\n\nInherited arguments:{shared}"
    call = next(filter(None, (_section(base, "Call arguments") for base in bases)), "")
    if call and not _section(own, "Call arguments"):
        text += f"\n\nCall arguments:{call}"
    return text + heading + example


def _section(docstring: str, heading: str) -> str:
    """The indented lines under `heading`, each after its line break."""
    found = re.search(rf"^{heading}:((?:\n    .*)+)", docstring, re.MULTILINE)
    return found[1] if found else ""
