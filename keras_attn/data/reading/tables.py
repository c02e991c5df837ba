"""From a table's raw rows to the wanted columns: titles, the header, and rows that do not fit."""

from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator
from itertools import chain, islice
from pathlib import Path

from keras_attn.data.reading import columns
from keras_attn.data.reading.messages import Place, Row, counted, refusal, warn, where
from keras_attn.data.reading.request import QUOTE_OPTION, SEPARATOR_OPTION, Request, name_key

# The header is looked for this far down, past titles and export details.
HEADER_ROWS = 30


def is_filled(cells: list[str]) -> bool:
    """Whether a row counts. One empty cell does: it is an empty text in a table of one column."""
    return cells == [""] or any(map(str.strip, cells))


def trimmed(cells: list[str]) -> list[str]:
    """Return a row without the empty cells at its end."""
    return cells[: max((i + 1 for i, cell in enumerate(cells) if cell.strip()), default=0)]


def full_header(sample: list[Row], request: Request) -> int | None:
    """Return the index of the first row that names every role."""
    for index, (_, cells) in enumerate(sample[:HEADER_ROWS]):
        named = columns.named_columns(cells, request)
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
    named = columns.named_columns(cells, request)
    # A label can be a word such as `question`, but then it recurs or stands beside a sentence.
    if not named[-1] and request.roles[0].chosen is None and _has_sentence(cells):
        named[0] = [at for at in named[0] if name_key(cells[at]) == request.roles[0].name]
    if any(not _recurs(sample, index, position) for position in chain(*named)):
        return index
    is_pandas_default = [cell for cell in cells if cell] == list(map(str, range(_filled(cells))))
    return index if is_pandas_default and _filled(cells) > 1 else None


def read_table(path: Path, rows: Iterable[Row], request: Request, *, ragged: bool) -> Iterator[Row]:
    """Yield the wanted cells of each record. With `ragged`, a row may be wider than the header."""
    remaining = (row for row in rows if is_filled(row[1]))
    if not (sample := list(islice(remaining, columns.SAMPLE_ROWS))):
        return
    if (index := find_header(sample, request)) is None:
        widths = Counter(len(cells) for _, cells in sample if len(cells) > 1)
        width = widths.most_common(1)[0][0] if widths else 1
        fitting = [row for row in sample if ragged or len(row[1]) <= width]
        positions = columns.columns_by_content(path, fitting, request)
        if (index := columns.unknown_header(path, fitting, positions, request)) is not None:
            sample = [row for row in sample if row[0] != fitting[index][0]]
        header = None if index is None else fitting[index][1]
        # Unless the user chose the columns, those that few rows reach hold what spilled.
        reach = sorted(len(trimmed(cells)) for _, cells in fitting)[len(fitting) * 3 // 4]
        named = width if request.is_guided else max(reach, *((at or 0) + 1 for at in positions))
    else:
        (line, header), above, sample = sample[index], sample[:index], sample[index + 1 :]
        if any(_filled(cells) > 1 for _, cells in above):
            warn(path, f"line {line} is the header, so the {len(above)} rows above it are skipped.")
        positions = columns.columns_by_name(path, (line, header), sample, request)
        named = max(i + 1 for i, name in enumerate(header) if name.strip() or i in positions)
        # Some exports end every row but the header with a separator.
        width = max(len(header), min((len(cells) for _, cells in sample), default=0))

    oddities = defaultdict(list)
    for line, cells in chain(sample, remaining):
        if cells == header and len(cells) > 1:  # As in files joined end to end.
            oddities["the header is repeated, and skipped, at {where}"].append(line)
            continue
        if len(cells) > named and not ragged:
            spills, is_wide = _filled(cells[named:]), len(cells) > width
            # A spill from the last column shifts no other, but only a text can bear the loss.
            may_spill = positions[0] == named - 1 and not (is_wide or request.is_parallel)
            # If the last column is one we ignore, a cell could have shifted into it unseen.
            if (spills and not may_spill) or (is_wide and named - 1 not in positions):
                raise _too_many_fields(path, line, len(cells), named)
            if spills:
                oddities["left out what {rows} spilled into unnamed columns ({where})"].append(line)
            elif is_wide:
                oddities["found {rows} with a stray separator ({where})"].append(line)
        yield line, [cells[at] if at is not None and at < len(cells) else "" for at in positions]
    for oddity, lines in oddities.items():
        warn(path, oddity.format(rows=counted(lines), where=where(lines)) + ".")


def _too_many_fields(path: Path, line: Place, found: int, expected: int) -> ValueError:
    return refusal(
        path,
        line,
        f"too many fields: {found} where the table has {expected} columns. Put double quotes "
        "around a cell that holds the separator, or name every column in a header. If the file "
        f"has another separator or quote, give {SEPARATOR_OPTION} or {QUOTE_OPTION}.",
    )


def _recurs(sample: list[Row], index: int, position: int) -> bool:
    """Whether a cell's value is also in another row of its column."""
    cells = sample[index][1]
    value = cells[position : position + 1]
    return any(other[position : position + 1] == value and other != cells for _, other in sample)


def _has_sentence(cells: list[str]) -> bool:
    return any(len(cell.split()) > 2 for cell in cells)


def _filled(cells: list[str]) -> int:
    return sum(1 for cell in cells if cell.strip())
