"""Reading a time series from a user's file."""

import os
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

from keras_attn.data.reading import numbers
from keras_attn.data.reading.headers import columns_named
from keras_attn.data.reading.layout import mostly, series_rows, values_rank
from keras_attn.data.reading.messages import excerpt, listing, refusal, some, warn
from keras_attn.data.reading.tables import Form, read_table

if TYPE_CHECKING:
    import pandas as pd


def read_series(
    path: str | os.PathLike[str],
    *,
    time_column: str | int | None = None,
    columns: str | int | Sequence[str | int] | None = None,
    date_format: str | None = None,
    decimal: str | None = None,
    missing: str | float | Sequence[str | float] | None = None,
    encoding: str | None = None,
    separator: str | None = None,
    quote: str | None = None,
) -> "pd.DataFrame":
    """Read a time series from CSV, TSV, JSON, xlsx or Parquet. Needs the `examples` extra.

    Args:
        path: A table with a row for each time, in any order.
        time_column: A name, or a position from 0. By default it is found. With `"none"`, each row
            is one step, oldest first.
        columns: The names or positions of the readings. By default all columns of numbers.
        date_format: A `strptime` pattern, such as `"%d/%m/%Y"`. By default it is found.
        decimal: `"."` or `","`. By default it is found for each column.
        missing: Codes for a missing reading, such as `-200`, beside the usual `NA`, `?` and `.`.
            A likely code is refused unless this gives a number, or is `"none"`.
        encoding, separator, quote: As in `read_labelled`.

    Returns:
        A `DataFrame` of floats with a row for each step, oldest first, and NaN for each missing
        reading. Its index holds the times, or counts from 0 if the file has none.

    Raises:
        ValueError: The file is malformed or ambiguous. The message gives the line and the fix.

    Example:
        >>> _ = Path("sales.csv").write_text("day;sales\\n6.3.24;1,5\\n3.3.24;2\\n4.3.24;3")
        >>> keras_attn.read_series("sales.csv")["sales"].tolist()
        [2.0, 3.0, nan, 1.5]
    """
    try:
        import pandas as pd
    except ImportError as error:
        raise ImportError("read_series needs pandas: pip install 'keras-attn[examples]'") from error
    from keras_attn.data.reading import clocks

    if decimal not in (None, ".", ","):
        raise ValueError(f"decimal must be '.' or ','. Received: {decimal!r}")
    path = Path(path).expanduser()
    table = read_table(path, Form(encoding, separator, quote), values_rank, as_shown=False)
    names, rows = series_rows(path, table)
    cells = pd.DataFrame([row[1] for row in rows], [row[0] for row in rows], names, object)
    is_filled = cells.ne("").any(axis=1)
    chosen = time_column if time_column in (None, "none") else _name(path, time_column, names)
    not_readings, times = clocks.find_times(path, cells[is_filled], chosen, date_format)
    if times is not None:
        cells = cells[is_filled]
    elif len(names) == 1 and not table.has_header:  # Here a blank line is an empty cell.
        cells = cells.reindex(range(cells.index[0], cells.index[-1] + 1), fill_value="")

    others = [name for name in names if name not in not_readings]
    wanted = [_name(path, column, names) for column in _listed(columns)]
    if not wanted:
        wanted = [name for name in others if _holds_numbers(cells[name])]
        left_out = some([excerpt(x) for x in others if x not in wanted and cells[x].any()])
        if not wanted:
            raise refusal(path, None, f"no column of {listing(names)} holds readings. Add one.")
        if left_out:
            warn(path, f"left out the columns that hold no numbers: {left_out}.")
    marks = [str(mark) for mark in _listed(missing)]
    readings = _readings(path, cells[wanted], decimal, marks, table.separator)
    if times is None:
        return readings.reset_index(drop=True)
    return clocks.on_steps(path, readings, times, cells[others])


def _holds_numbers(cells: "pd.Series") -> bool:
    """Among the distinct cells, a much-used mark such as `<0.5` does not hide the numbers."""
    spread = cells.iloc[:: len(cells) // 2000 + 1]
    return any(mostly(numbers.is_number, x) for x in (spread, cells.unique()[:2000]))


def _readings(
    path: Path, cells: "pd.DataFrame", decimal: str | None, missing: list[str], separator: str
) -> "pd.DataFrame":
    columns = {name: cells[name].to_dict() for name in cells}
    shown = {x: {decimal} if decimal else numbers.marks_shown(columns[x]) for x in columns}
    elsewhere, readings = set().union(*shown.values()), {}
    for name, column in columns.items():
        mark = "".join(shown[name]) or numbers.decimal_mark(path, column, elsewhere, separator)
        readings[name] = numbers.read_numbers(path, name, column, mark, missing)
        if not any(x == "none" or numbers.is_number(x) for x in missing):
            numbers.refuse_codes(path, name, list(column), readings[name])
    return type(cells)(readings, cells.index)


def _name(path: Path, column: str | int | None, names: list[str]) -> str:
    found = columns_named(column, names) if isinstance(column, str) else [column]
    if len(found) != 1 or found[0] not in range(len(names)):
        raise refusal(path, None, f"{column!r} is not one of its columns: {listing(names)}.")
    return names[found[0] or 0]


def _listed(value: Any) -> list:
    return [] if value is None else [value] if isinstance(value, str | int | float) else list(value)
