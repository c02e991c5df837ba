"""An aspect-sentiment corpus of restaurant opinions, generated from templates."""

import random

from keras_attn.data.splits import ASPECT_MARK, Split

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
_SENTENCES = 2_500


def opinion_rows() -> Split:
    """Return a row for each aspect of each sentence. Most sentences hold differing opinions."""
    rng = random.Random(0)
    rows = dict(row for _ in range(_SENTENCES) for row in _sentence_rows(rng))
    return Split(list(rows), list(rows.values()))


def _sentence_rows(rng: random.Random) -> list[tuple[tuple[str, str], str]]:
    count = rng.choice((1, 2, 2, 2, 3, 3))
    aspects = rng.sample(_ASPECTS, count)
    # Some sentences repeat a sentiment, or one aspect's would give away the others'.
    names = list(_ADJECTIVES)
    sentiments = rng.sample(names, count) if rng.random() < 0.7 else rng.choices(names, k=count)
    template = rng.choice(_OPENINGS) + _clause(rng, sentiments[0])
    for sentiment in sentiments[1:]:
        template += rng.choice(_JOINS) + _clause(rng, sentiment)

    rows = []
    for aspect, sentiment in zip(aspects, sentiments, strict=True):
        text = template.format(*(ASPECT_MARK if other == aspect else other for other in aspects))
        rows.append(((f"{text} .", aspect), sentiment))
    return rows


def _clause(rng: random.Random, sentiment: str) -> str:
    """Return an opinion with `{}` in the aspect's place."""
    adjective, verb = rng.choice(_ADJECTIVES[sentiment]), rng.choice(_VERBS[sentiment])
    return rng.choice(_CLAUSES).format(aspect="{}", adjective=adjective, verb=verb)
