import os
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

from keras_attn.data.reading.columns import columns_named
from keras_attn.data.reading.files import excerpt, listing, need, refusal, some, warn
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
        encoding, separator, quote: As in `read_labelled`, whose errors apply too.

    Returns:
        A `DataFrame` of floats with a row for each step, oldest first, and NaN for each missing
        reading. Its index holds the times, or counts from 0 if the file has none.

    Example:
        >>> _ = Path("sales.csv").write_text("day;sales\\n6.3.24;1,5\\n3.3.24;2\\n4.3.24;3")
        >>> keras_attn.read_series("sales.csv")["sales"].tolist()
        [2.0, 3.0, nan, 1.5]
    """
    need("pandas", "examples", "read_series")
    from keras_attn.data.reading import layout, numbers, times

    if decimal not in (None, ".", ","):
        raise ValueError(f"decimal must be '.' or ','. Received: {decimal!r}")
    path = Path(path).expanduser()
    table = read_table(path, Form(encoding, separator, quote), layout.rank, as_shown=False)
    cells = layout.series_cells(path, table)
    names, steps = list(cells), cells[cells.ne("").any(axis=1)]
    chosen = time_column if time_column in (None, "none") else _name(path, time_column, names)
    not_readings, when = times.find_times(path, steps, chosen, date_format)
    if when is not None:
        cells = steps
    elif len(names) == 1 and not table.has_header:  # Here a blank line is an empty cell.
        cells = cells.reindex(range(cells.index[0], cells.index[-1] + 1), fill_value="")

    others = [name for name in names if name not in not_readings]
    if not (wanted := list({_name(path, x, names): None for x in _listed(columns)})):
        if not (wanted := [name for name in others if layout.holds_numbers(cells[name])]):
            raise refusal(path, None, f"no column of {listing(names)} holds readings. Add one.")
        if left_out := [excerpt(x) for x in others if x not in wanted and cells[x].any()]:
            warn(path, f"left out the columns that hold no numbers: {some(left_out)}.")
    codes = list(map(str, _listed(missing)))
    readings = numbers.read_numbers(path, cells[wanted], decimal, codes, table.separator)
    if when is None:
        return readings.reset_index(drop=True)
    return times.on_steps(path, readings, when, cells[others])


def _name(path: Path, column: str | int | None, names: list[str]) -> str:
    found = columns_named(column, names) if isinstance(column, str) else [column]
    if len(found) != 1 or found[0] not in range(len(names)):
        raise refusal(path, None, f"{column!r} is not one of its columns: {listing(names)}.")
    return names[found[0] or 0]


def _listed(value: Any) -> list:
    return [] if value is None else [value] if isinstance(value, str | int | float) else list(value)
