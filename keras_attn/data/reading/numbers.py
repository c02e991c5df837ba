"""Readings as people write them: marks for decimals, thousands and missing values."""

import re
from collections import Counter
from pathlib import Path

import numpy as np
import pandas as pd

from keras_attn.data.reading.files import excerpt, refusal

_MISSING = re.compile(r"[-.?*:–—]*|#?n[./]?a\.?|nan|nat|null|none|missing|#[\w/]+[!?]", re.I)
# A sign, the digits with their marks, and a unit. Accountants write -5 as (5) or 5-.
_NUMBER = re.compile(
    r"([-+(]?) ?[$€£¥₹]? ?(-?)((?:\d[\d.,' ’]*)?[.,]?\d(?:\.?e[-+]?\d+)?)\.?"
    r" ?([%$€£¥₹]|°?[^\W\d]{1,4}|)([-)]?)",
    re.IGNORECASE,
)
_GRAMMARS = {
    mark: re.compile(rf"(\d*|[1-9]\d{{0,2}}({group}\d\d\d?)*{group}\d{{3}})(\{mark}\d*)?(e.*)?")
    for mark, group in ((".", "[,' ’]"), (",", "[.' ’]"))
}
_CODE = re.compile(r"-?9{2,}(\.9+)?|-(1|9|9\.9+|\d0{2,}|(\d)\3{2,}|3276[78])|32767|65535")
is_missing, is_number = _MISSING.fullmatch, _NUMBER.fullmatch


def read_numbers(
    path: Path, cells: pd.DataFrame, decimal: str | None, missing: list[str], separator: str
) -> pd.DataFrame:
    shown = {name: decimal or _mark_shown(cells[name]) for name in cells}
    elsewhere, readings = set(shown.values()) - {""}, {}
    for name, column in cells.items():
        mark = shown[name] or _likely_mark(path, column.drop_duplicates(), elsewhere, separator)
        readings[name] = _values(path, column, mark, missing)
        if not any(x == "none" or is_number(x) for x in missing):
            _refuse_codes(path, readings[name])
    return pd.DataFrame(readings)


def _parse(cell: str) -> dict[str, tuple[float, str]]:
    """Return a cell's value and unit under each decimal mark that makes it a number."""
    if not (found := _NUMBER.fullmatch(cell.lower())) or (found[1] == "(") != (found[5] == ")"):
        return {}
    opening, minus, digits, unit, closing = found.groups()
    sign = -1 if minus or closing or opening == "-" else 1
    marks = [mark for mark in ".," if _GRAMMARS[mark].fullmatch(digits)]
    values = {x: float(re.sub(rf"[^-+\de\{x}]", "", digits).replace(",", ".")) for x in marks}
    return {mark: (sign * value, unit) for mark, value in values.items() if value != np.inf}


def _mark_shown(column: pd.Series) -> str:
    """Return the decimal mark that a column shows beyond doubt, as `0.418` and `1.234,5` do."""
    votes = Counter(mark for x in map(_parse, column.unique()) if len(x) == 1 for mark in x)
    return max(votes, key=votes.__getitem__, default="")


def _likely_mark(path: Path, column: pd.Series, elsewhere: set[str], separator: str) -> str:
    """Return the decimal mark of a column that shows none. `1.234` has two readings."""
    marked = column[column.str.contains("[.,]")].items()
    place, cell = next(((at, x) for at, x in marked if len({*_parse(x).values()}) > 1), (0, ""))
    mark, other = ",." if "," in cell else ".,"
    if not cell or (mark == "." and separator in ("", ",") and "," not in elsewhere):
        return "."
    # No program writes 987 beside 1.050, with decimals that are both cut and padded.
    has_plain = any(is_number(x) and mark not in x for x in column)
    is_grouped = has_plain and column.str.contains(rf"\{mark}\d\d0").any()
    # Those who write 1,5 separate cells by semicolons, and the others by commas or tabs.
    usual = {(",", ";"): ",", (",", ","): ".", (".", "\t"): "."}.get((mark, separator), "")
    signs = (elsewhere | {other} if is_grouped else elsewhere) or set(usual)
    if len(signs) != 1:
        cure = f"Give {mark} as decimal= (--decimal) for the first, or {other} for the second."
        raise refusal(path, place, f"{excerpt(cell)} could have decimals or thousands. {cure}")
    return next(iter(signs))


def _values(path: Path, column: pd.Series, decimal: str, missing: list[str]) -> pd.Series:
    parsed = {cell: _parse(cell).get(decimal) for cell in column.unique()}
    codes = {next(iter(found.values()))[0] for found in map(_parse, missing) if found}
    unit = Counter(x[1] for x in parsed.values() if x).most_common(1)
    values = {}
    for cell, found in parsed.items():
        if is_missing(cell) or cell in missing or (found and found[0] in codes):
            values[cell] = np.nan
        elif found and found[1] == unit[0][0]:
            values[cell] = found[0]
        else:
            problem = f"{excerpt(column.name)} holds {excerpt(cell)}, no number like the others."
            cure = "Correct it, give it as missing= (--missing), or choose columns= (--columns)."
            raise refusal(path, column.eq(cell).idxmax(), f"{problem} {cure}")
    return column.map(values).astype(float)


def _refuse_codes(path: Path, values: pd.Series) -> None:
    if len(distinct := np.unique(values.dropna())) < 3:
        return
    for value, rest in ((distinct[0], distinct[1:]), (distinct[-1], distinct[:-1])):
        code, places = f"{value:.10g}", values.index[values == value]
        is_far = np.abs(rest - value).min() > np.ptp(rest) * (1 if len(places) > 1 else 3)
        is_the_only_negative = len(places) > 1 and value < 0 <= rest[0] and rest[0] - value > 1
        if _CODE.fullmatch(code) and (is_far or is_the_only_negative):
            problem = f"{excerpt(values.name)} holds {code}, likely a code for a missing reading."
            cure = f"If it is, give {code} as missing= (--missing). If it is a reading, give none."
            raise refusal(path, places[0], f"{problem} {cure}")
