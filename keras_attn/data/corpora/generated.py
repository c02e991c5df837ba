"""The corpora that are made offline: docstrings, dates and restaurant opinions."""

import ast
import datetime
import random
import re
import sysconfig
from collections import defaultdict
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from keras_attn.data.reading.files import need
from keras_attn.data.splits import ASPECT_MARK, Split

# Every supported Python has these, also where a distribution ships tkinter and IDLE apart.
_PACKAGES = "asyncio email http importlib logging multiprocessing unittest urllib xml"
_LOCALES = "da de en_GB es fi fr hu id it ja nl pl pt ru tr zh"
_ASPECTS = (
    *("bread", "coffee", "curry", "decor", "dessert", "fish", "garden", "menu", "music"),
    *("pasta", "pizza", "salad", "service", "soup", "steak", "terrace", "view", "waiter"),
    *("cheese board", "house wine", "lemon tart", "lunch special", "dining room", "wine list"),
)
_ADJECTIVES = {
    "negative": ("awful", "dreadful", "disappointing", "poor", "terrible", "unpleasant"),
    "neutral": ("average", "ordinary", "standard", "typical", "unremarkable", "middling"),
    "positive": ("excellent", "delightful", "great", "lovely", "superb", "wonderful"),
}
_VERBS = {
    "negative": ("hated", "disliked", "regretted", "complained about"),
    "neutral": ("noticed", "asked about", "mentioned", "looked at"),
    "positive": ("loved", "enjoyed", "admired", "raved about"),
}
# The opinion comes before the aspect in some and after it in others, so position is no shortcut.
_CLAUSES = (
    "the {aspect} was {adjective}",
    "the {aspect} is really {adjective}",
    "the {aspect} seemed {adjective} to us",
    "we found the {aspect} {adjective}",
    "they have a rather {adjective} {aspect}",
    "we {verb} the {aspect}",
    "my friend {verb} their {aspect}",
)
_OPENINGS = ("", "", "honestly , ", "last night ", "on our first visit ", "as usual , ")
_JOINS = (" but ", " and ", " , while ", " , although ", " ; ")


def docstrings(*, whole: bool) -> Split:
    """Return paragraphs, or `whole` docstrings with a sentence to a line, and their packages."""
    library, owners = Path(sysconfig.get_path("stdlib")), defaultdict(set)
    for package in _PACKAGES.split():
        for docstring in _docstrings(library / package):
            blocks = (block.split() for block in re.split(r"\n\s*\n", docstring))
            texts = [" ".join(words) for words in blocks if len(words) >= 5]
            if whole:
                document = re.sub(r"(?<=[.?!]) (?=[A-Z])", "\n", "\n".join(texts))
                texts = [document] if "\n" in document else []
            for text in texts:
                owners[text].add(package)
    # A text that two packages share has no right label.
    labels = {text: packages.pop() for text, packages in owners.items() if len(packages) == 1}
    if len(set(labels.values())) < 2:
        problem = f"This corpus is made from Python's own source, and {library} holds none."
        raise ValueError(f"{problem} Choose another corpus, or use your own files.")
    return Split(list(labels), list(labels.values()))


def _docstrings(folder: Path) -> Iterator[str]:
    paths = (x for x in sorted(folder.rglob("*.py")) if "test" not in x.relative_to(folder).parts)
    for node in (node for path in paths for node in ast.walk(ast.parse(path.read_bytes()))):
        if isinstance(node, ast.Module | ast.ClassDef | ast.FunctionDef | ast.AsyncFunctionDef):
            yield ast.get_docstring(node) or ""


def dates() -> Split:
    """Return 12,000 distinct pairs such as `5. März 2021` and `March 5, 2021`."""
    need("babel", "examples", "The dates corpus")
    from babel.dates import format_date, get_date_format

    lengths: Any = ("medium", "long", "full")
    styles = [(get_date_format(size, x).pattern, x) for x in _LOCALES.split() for size in lengths]
    styles = [style for style in styles if re.search("MMM|月", style[0])]  # 01/02/2003 is unclear.
    days = datetime.date(1970, 1, 1).toordinal(), datetime.date(2029, 12, 31).toordinal()
    rng, pairs = random.Random(0), dict[str, str]()
    while len(pairs) < 12_000:
        date = datetime.date.fromordinal(rng.randint(*days))
        source = " ".join(format_date(date, *rng.choice(styles)).split())
        pairs[source] = format_date(date, "MMMM d, y", "en")
    return Split(list(pairs), list(pairs.values()))


def opinions() -> Split:
    """Return a row for each aspect of 2,500 sentences. Most of them hold differing opinions."""
    rng, names, rows = random.Random(0), list(_ADJECTIVES), {}
    for _ in range(2_500):
        count = rng.choice((1, 2, 2, 2, 3, 3))
        aspects = rng.sample(_ASPECTS, count)
        # Some sentences repeat a sentiment, or one aspect's would give away the others'.
        sentiments = rng.sample(names, count) if rng.random() < 0.7 else rng.choices(names, k=count)
        template = ""
        for sentiment in sentiments:
            template += rng.choice(_JOINS if template else _OPENINGS)
            adjective, verb = rng.choice(_ADJECTIVES[sentiment]), rng.choice(_VERBS[sentiment])
            template += rng.choice(_CLAUSES).format(aspect="{}", adjective=adjective, verb=verb)
        for aspect, sentiment in zip(aspects, sentiments, strict=True):
            text = template.format(*(ASPECT_MARK if x == aspect else x for x in aspects))
            rows[f"{text} .", aspect] = sentiment
    return Split(list(rows), list(rows.values()))
