"""Readings as people write them: marks for decimals, thousands and missing values."""

import re
from collections import Counter
from collections.abc import Collection
from pathlib import Path

import numpy as np

from keras_attn.data.reading.messages import Place, excerpt, refusal

MISSING_OPTION = "missing= (--missing)"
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

Column = dict[Place, str]


def is_missing(cell: str) -> bool:
    return bool(_MISSING.fullmatch(cell))


def is_number(cell: str) -> bool:
    return bool(_NUMBER.fullmatch(cell))


def marks_shown(column: Column) -> set[str]:
    """Return the decimal mark that a column shows beyond doubt, as `0.418` and `1.234,5` do."""
    votes = Counter(marks[0] for x in set(column.values()) if len(marks := _marks(x)) == 1)
    return {mark for mark, _ in votes.most_common(1)}


def decimal_mark(path: Path, column: Column, elsewhere: set[str], separator: str) -> str:
    """Return the decimal mark of a column that shows none. `1.234` has two readings."""
    place, cell = next(((at, x) for at, x in column.items() if _is_doubtful(x)), (None, ""))
    mark, other = ",." if "," in cell else ".,"
    if not cell or (mark == "." and separator in ("", ",") and "," not in elsewhere):
        return "."
    # No program writes 987 beside 1.050, with decimals that are both cut and padded.
    plain = [x for x in column.values() if is_number(x) and mark not in x]
    is_grouped = plain and any(re.search(rf"\{mark}\d\d0", x) for x in column.values())
    # Those who write 1,5 separate cells by semicolons, and the others by commas or tabs.
    usual = {(",", ";"): ",", (",", ","): ".", (".", "\t"): "."}.get((mark, separator))
    signs = (elsewhere | {other} if is_grouped else elsewhere) or set(usual or "")
    if len(signs) != 1:
        cure = f"Give {mark} as decimal= (--decimal) for the first, or {other} for the second."
        problem = f"{excerpt(cell)} could have a decimal mark or a thousands mark."
        raise refusal(path, place, f"{problem} {cure}")
    return next(iter(signs))


def read_numbers(
    path: Path, name: str, column: Column, decimal: str, missing: Collection[str]
) -> np.ndarray:
    """Return a column's values, with NaN for each that is missing."""
    parsed = {cell: _parse(cell, decimal) for cell in dict.fromkeys(column.values())}
    codes = {x[0] for mark in missing if (x := _parse(mark, ".") or _parse(mark, ","))}
    unit = Counter(x[1] for x in parsed.values() if x).most_common(1)
    values = {}
    for cell, found in parsed.items():
        if is_missing(cell) or cell in missing or (found and found[0] in codes):
            values[cell] = np.nan
        elif found and found[1] == unit[0][0]:
            values[cell] = found[0]
        else:
            problem = f"{excerpt(name)} holds {excerpt(cell)}, which is no number like the others."
            cure = f"Correct it, give it as {MISSING_OPTION}, or choose columns= (--columns)."
            raise refusal(
                path, next(at for at in column if column[at] == cell), f"{problem} {cure}"
            )
    return np.array([values[cell] for cell in column.values()])


def refuse_codes(path: Path, name: str, places: list[Place], values: np.ndarray) -> None:
    """Stop at a value such as -200 or 9999 that stands far from all the column's others."""
    distinct = np.unique(values[~np.isnan(values)])
    for value, rest in ((distinct[0], distinct[1:]), (distinct[-1], distinct[:-1])):
        code, at = f"{value:.10g}", np.flatnonzero(values == value)
        if len(rest) < 2 or not _CODE.fullmatch(code):
            continue
        is_far = np.abs(rest - value).min() > np.ptp(rest) * (1 if len(at) > 1 else 3)
        is_the_only_negative = len(at) > 1 and value < 0 <= rest[0] and rest[0] - value > 1
        if is_far or is_the_only_negative:
            problem = f"{excerpt(name)} holds {code}, which is likely a code for a missing reading."
            cure = f"If it is, give {code} as {MISSING_OPTION}. If it is a reading, give none."
            raise refusal(path, places[at[0]], f"{problem} {cure}")


def _parse(cell: str, decimal: str) -> tuple[float, str] | None:
    """Return a cell's value and its unit, if it is a number with this decimal mark."""
    if not (found := _NUMBER.fullmatch(cell.lower())):
        return None
    opening, minus, digits, unit, closing = found.groups()
    if not _GRAMMARS[decimal].fullmatch(digits) or (opening == "(") != (closing == ")"):
        return None
    value = float(re.sub(rf"[^-+\de\{decimal}]", "", digits).replace(",", "."))
    is_negative = minus or closing or opening == "-"
    return (-value if is_negative else value, unit) if np.isfinite(value) else None


def _marks(cell: str) -> list[str]:
    return [mark for mark in ".," if _parse(cell, mark)]


def _is_doubtful(cell: str) -> bool:
    return ("." in cell or "," in cell) and len({_parse(cell, x) for x in ".,"} - {None}) > 1
