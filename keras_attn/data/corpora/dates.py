"""A translation corpus of dates: written out in many languages, into English."""

import datetime
import random

from keras_attn.data.splits import Split

_LOCALES = (
    *("da", "de", "en_GB", "es", "fi", "fr", "hu", "id"),
    *("it", "ja", "nl", "pl", "pt", "ru", "tr", "zh"),
)
_FIRST_DAY = datetime.date(1970, 1, 1).toordinal()
_LAST_DAY = datetime.date(2029, 12, 31).toordinal()
_PAIRS = 12_000


def date_pairs() -> Split:
    """Return distinct pairs such as `5. März 2021` and `March 5, 2021`."""
    try:
        from babel.dates import format_date
    except ImportError as error:
        cure = "pip install 'keras-attn[examples]'"
        raise ImportError(f"The dates corpus needs Babel: {cure}") from error

    styles = [(locale, pattern) for locale in _LOCALES for pattern in _patterns(locale)]
    rng = random.Random(0)
    pairs: dict[str, str] = {}
    while len(pairs) < _PAIRS:
        date = datetime.date.fromordinal(rng.randint(_FIRST_DAY, _LAST_DAY))
        locale, pattern = rng.choice(styles)
        source = " ".join(format_date(date, pattern, locale).split())
        pairs[source] = format_date(date, "MMMM d, y", "en")
    return Split(list(pairs), list(pairs.values()))


def _patterns(locale: str) -> list[str]:
    """Return the locale's date patterns that name the month: 01/02/2003 has two meanings."""
    from babel.dates import get_date_format

    patterns = [
        get_date_format("medium", locale).pattern,
        get_date_format("long", locale).pattern,
        get_date_format("full", locale).pattern,
    ]
    return [pattern for pattern in patterns if "MMM" in pattern or "月" in pattern]
