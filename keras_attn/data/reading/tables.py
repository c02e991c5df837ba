"""From a table's raw rows to the wanted columns: titles, the header, and rows that do not fit."""

from collections import Counter
from collections.abc import Iterable, Iterator
from itertools import chain, islice
from pathlib import Path

from keras_attn.data.reading.columns import (
    Positions,
    columns_by_content,
    columns_by_name,
    named_columns,
)
from keras_attn.data.reading.messages import refusal, some, warn
from keras_attn.data.reading.roles import Request, Row, name_key

SAMPLE_ROWS = 1000
# The header is looked for this far down, past titles and export details.
HEADER_ROWS = 30


def filled_rows(rows: Iterable[Row]) -> Iterator[Row]:
    """Skip empty rows, except a lone `""`: that is how a one-column file holds an empty cell."""
    return (row for row in rows if row[1] == [""] or any(map(str.strip, row[1])))


def full_header(sample: list[Row], request: Request) -> int | None:
    """Return the index of the first row that names every role."""
    for index, (_, cells) in enumerate(sample[:HEADER_ROWS]):
        named = named_columns(cells, request)
        if all(named) and len(set(chain(*named))) >= len(named):
            # Two words such as `question, topic` further down can well be data.
            is_data = _filled(sample[0][1]) > 1 and any(_recurs(sample, index, n[0]) for n in named)
            if index == 0 or not is_data:
                return index
    return None


def find_header(sample: list[Row], request: Request) -> int | None:
    """Return the index of the header, which may name only some roles."""
    if (index := full_header(sample, request)) is not None:
        return index
    # Rows of one cell above wider ones are titles.
    index = next((i for i, row in enumerate(sample[:HEADER_ROWS]) if _filled(row[1]) > 1), 0)
    cells = sample[index][1]
    named = named_columns(cells, request)
    # A label can be a word such as `question`, but then it recurs or stands beside a sentence.
    if not named[-1] and request.roles[0].chosen is None and _has_sentence(cells):
        named[0] = [at for at in named[0] if name_key(cells[at]) == request.roles[0].name]
    if any(not _recurs(sample, index, position) for position in chain(*named)):
        return index
    is_pandas_default = [cell for cell in cells if cell] == list(map(str, range(_filled(cells))))
    return index if is_pandas_default and _filled(cells) > 1 else None


def read_table(path: Path, rows: Iterable[Row], request: Request, *, ragged: bool) -> Iterator[Row]:
    """Yield the wanted cells of each record. With `ragged`, a row may be wider than the header."""
    remaining = filled_rows(rows)
    sample = list(islice(remaining, SAMPLE_ROWS))
    if not sample:
        return
    index = find_header(sample, request)
    if index is None:
        header = None
        widths = Counter(len(cells) for _, cells in sample if len(cells) > 1)
        width = named_width = widths.most_common(1)[0][0] if widths else 1
        fitting = [row for row in sample if ragged or len(row[1]) <= width]
        positions = columns_by_content(path, fitting, request)
    else:
        (line, header), above, sample = sample[index], sample[:index], sample[index + 1 :]
        if any(_filled(cells) > 1 for _, cells in above):
            warn(path, f"line {line} is the header, so the {len(above)} rows above it are skipped.")
        positions = columns_by_name(path, (line, header), sample, request)
        named_width = max(i + 1 for i, name in enumerate(header) if name.strip() or i in positions)
        # Some exports end every row but the header with a separator.
        width = max(len(header), min((len(cells) for _, cells in sample), default=0))

    body: Iterable[Row] = chain(sample, remaining)
    if header:
        body = _without_repeated_header(path, body, header)
    if not ragged:
        body = _checked_widths(path, body, width, named_width, positions)
    for line, cells in body:
        yield line, [cells[at] if at is not None and at < len(cells) else "" for at in positions]


def _checked_widths(
    path: Path, rows: Iterable[Row], width: int, named_width: int, positions: Positions
) -> Iterator[Row]:
    """Refuse a row whose cells an unquoted separator may have shifted."""
    padded = []
    for line, cells in rows:
        if len(cells) > width:
            # If the last column is one we ignore, a cell could have shifted into it unseen.
            if _filled(cells[named_width:]) or named_width - 1 not in positions:
                raise _too_many_fields(path, line, len(cells), named_width)
            padded.append(line)
        elif len(cells) > named_width and _filled(cells[named_width:]):
            raise _too_many_fields(path, line, len(cells), named_width)
        yield line, cells
    if padded:
        warn(path, f"{len(padded):,} rows end in a stray separator (line {some(padded)}).")


def _too_many_fields(path: Path, line: int, found: int, expected: int) -> ValueError:
    return refusal(
        path,
        line,
        f"too many fields: {found} where the table has {expected} columns. Put double quotes "
        "around a cell that holds the separator, or name every column in a header.",
    )


def _without_repeated_header(path: Path, rows: Iterable[Row], header: list[str]) -> Iterator[Row]:
    """Files joined end to end repeat their header, which would become a class of its own."""
    repeats = []
    for row in rows:
        if row[1] == header and len(header) > 1:
            repeats.append(row[0])
        else:
            yield row
    if repeats:
        warn(path, f"the header is repeated, and skipped, at line {some(repeats)}.")


def _recurs(sample: list[Row], index: int, position: int) -> bool:
    """Whether a cell's value is also in another row of its column."""
    cells = sample[index][1]
    value = cells[position : position + 1]
    return any(other[position : position + 1] == value and other != cells for _, other in sample)


def _has_sentence(cells: list[str]) -> bool:
    return any(len(cell.split()) > 2 for cell in cells)


def _filled(cells: list[str]) -> int:
    return sum(1 for cell in cells if cell.strip())
