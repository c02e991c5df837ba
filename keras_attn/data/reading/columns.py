"""From a table's rows to the cells of each role, by its header or else by its content."""

from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import replace
from itertools import chain, islice
from pathlib import Path

from keras_attn.data.reading import messages
from keras_attn.data.reading.headers import filled, find_header, named_columns
from keras_attn.data.reading.messages import SEPARATOR_OPTION, Row, excerpt, listing, refusal, warn
from keras_attn.data.reading.roles import FIRST, INDEX_NAMES, PAIR, TEXT, Request, name_key
from keras_attn.data.reading.tables import Table

# A column's position for each role. None is an answer column that a test file lacks.
Positions = list[int | None]


def wanted_cells(path: Path, table: Table, request: Request) -> Iterator[Row]:
    """Settle the columns, which may add the role of a second text, and return their cells."""
    rows = (row for row in table.rows if table.has_header or messages.is_filled(row[1]))
    if not (sample := list(islice(rows, messages.SAMPLE_ROWS))):
        return iter(())
    if (index := 0 if table.has_header else find_header(sample, request)) is None:
        widths = Counter(len(cells) for _, cells in sample if len(cells) > 1)
        width = widths.most_common(1)[0][0] if widths else 1
        fitting = [row for row in sample if not table.separator or len(row[1]) <= width]
        positions = _columns_by_content(path, fitting, request)
        header = _unknown_header(path, fitting, positions, request)
        sample = [row for row in sample if row is not header]
        # Unless the user chose the columns, those that few rows reach hold what spilled.
        reach = sorted(_reach(cells) for _, cells in fitting)[len(fitting) * 3 // 4]
        named = width if request.is_guided else max(reach, *((at or 0) + 1 for at in positions))
    else:
        header, above, sample = sample[index], sample[:index], sample[index + 1 :]
        if any(filled(cells) > 1 for _, cells in above):
            warn(path, f"line {header[0]} is the header, so the rows above it are skipped.")
        positions = _columns_by_name(path, header, sample, request)
        named = max(_reach(header[1]), *((at or 0) + 1 for at in positions))
        # A column with no name holds no spill if nearly every row fills it, with no space first.
        beyond = [cells[named:][:1] for _, cells in sample]
        if sum(x[0][:1].strip() != "" for x in beyond if x) > max(1, 0.9 * len(sample)):
            named = len(header[1])
        # Some exports end every row but the header with a separator.
        width = max(len(header[1]), min((len(cells) for _, cells in sample), default=0))

    def cells_of_rows() -> Iterator[Row]:
        oddities = defaultdict(list)
        ends_with_text = named - 1 in positions[: request.input_count] and not request.is_parallel
        for line, cells in chain(sample, rows):
            if header and cells == header[1] and len(cells) > 1 and not table.has_header:
                oddities["the header is repeated, and skipped, at"].append(line)
                continue
            # In a sheet no separator can shift a cell, so a note beside the table is harmless.
            if len(cells) > named and table.separator:
                spills, is_wide = filled(cells[named:]), len(cells) > width
                # If the last column is one we ignore, a cell could have shifted into it unseen.
                hides_shift = is_wide and named - 1 not in positions
                if hides_shift or (spills and (is_wide or not ends_with_text)):
                    raise messages.too_many_fields(path, line, len(cells), named)
                if spills:
                    cells[named - 1] = table.separator.join(cells[named - 1 : _reach(cells)])
                    oddities["joined a text that spills into unnamed columns, at"].append(line)
                elif is_wide:
                    oddities["found a stray separator at"].append(line)
            yield line, ["" if at is None or at >= len(cells) else cells[at] for at in positions]
        for oddity, lines in oddities.items():
            warn(path, f"{oddity} {messages.where(lines)}.")

    return cells_of_rows()


def _columns_by_name(path: Path, header: Row, sample: list[Row], request: Request) -> Positions:
    """Return the columns under a header. One unnamed role takes the one column left over."""
    line, names = header
    # The first file settles whether texts come in pairs.
    is_open = request.roles[0] == TEXT and request.names[1] == "label" and not request.is_test
    has_second = any(name_key(name) in PAIR.synonyms.split() for name in names)
    if is_open and not request.precedent.labels and has_second:
        paired = replace(request, roles=(FIRST, PAIR, *request.answers))
        first, second = named_columns(names, paired)[:2]
        if first and len(second) == 1 and any(_column(sample, second[0])):
            request.roles = paired.roles
    named = named_columns(names, request)
    positions = _chosen_columns(path, header, named, request)
    for index, role in enumerate(request.roles):
        if request.ignores_answers and role in request.answers:
            continue
        free = [position for position in named[index] if position not in positions]
        if positions[index] is None and len(free) > 1:
            problem = f"several columns could be the {role.name}: {listing(names, free)}."
            raise refusal(path, line, f"{problem} Choose one with {role.option}.")
        if positions[index] is None and free:
            positions[index] = free[0]

    unplaced, taken_up = _unplaced(positions, request), positions
    if request.ignores_answers:
        unplaced, taken_up = unplaced[:-1], [*positions, *named[-1]]
    spare = [
        index
        for index, name in enumerate(names)
        if index not in taken_up and not _is_filler(name, _column(sample, index))
    ]
    if len(unplaced) == len(spare) == 1 and sample:
        role = request.roles[unplaced[0]]
        positions[unplaced[0]] = spare[0]
        taken = f"no column is named {role.name}, so {excerpt(names[spare[0]])} is taken for it."
        warn(path, f"{taken} To be sure of the column, give {role.option}.")
    _require(path, header, positions, request)
    request.remember(["" if at is None else names[at] for at in positions])
    return positions


def _columns_by_content(path: Path, sample: list[Row], request: Request) -> Positions:
    """Return the columns of a table with no header, or with one in words that we do not know."""
    line, first = max(sample, key=lambda row: len(row[1]))
    positions = _chosen_columns(path, (line, first), [[] for _ in request.roles], request)
    columns = {i: _column(sample, i) for i in range(len(first)) if i not in positions}
    spare = [index for index, cells in columns.items() if any(cells)]
    unplaced = _unplaced(positions, request)
    wanted = len(unplaced)
    if len(spare) > wanted:
        spare = [index for index in spare if not _is_bookkeeping(columns[index])]
    if len(spare) > wanted:  # What a few rows spill is no column.
        spare = [index for index in spare if sum(map(bool, columns[index])) > len(sample) / 4]
    order: Sequence[int] | None = range(len(spare))
    if wanted == len(spare) == 2 and not request.is_parallel:
        order = _text_then_label(columns[spare[0]], columns[spare[1]])
    if order is None or 0 < wanted < len(spare):
        options = " and ".join(dict.fromkeys(role.option for role in request.roles))
        raise refusal(
            path,
            line,
            f"cannot tell which column is which: {listing(first)}. Give the file a header with "
            f"the names {', '.join(request.names)}, or choose columns with {options}. "
            f"If the cells are cut wrongly, give {SEPARATOR_OPTION}.",
        )
    for role_index, index in zip(unplaced, order, strict=False):
        positions[role_index] = spare[index]
    _require(path, (line, first), positions, request)
    return positions


def _unplaced(positions: Positions, request: Request) -> list[int]:
    """Return the indices of the roles whose columns are still to be guessed."""
    guessable = positions[: request.input_count] if request.answers[1:] else positions
    return [index for index, at in enumerate(guessable) if at is None]


def _chosen_columns(path: Path, header: Row, named: list[list[int]], request: Request) -> Positions:
    """Return the columns that the user chose."""
    line, names = header
    positions: Positions = []
    for role, found in zip(request.roles, named, strict=True):
        if isinstance(role.chosen, int):
            found = [role.chosen] if role.chosen < len(names) else []
        if role.chosen is None or (not found and request.may_lack(role)):
            positions.append(None)
        elif len(found) != 1 or found[0] in positions:
            raise refusal(
                path,
                line,
                f"{role.chosen!r} is not one column of its own. This line has {listing(names)}. "
                f"Give {role.option} one of those names or numbers.",
            )
        else:
            positions.append(found[0])
    return positions


def _require(path: Path, header: Row, positions: Positions, request: Request) -> None:
    has_answers = any(at is not None for at in positions[request.input_count :])
    for role, position in zip(request.roles, positions, strict=True):
        if position is None and has_answers and role in request.answers:
            problem = f"it has some of the label columns, but not {role.chosen!r}."
            raise refusal(path, header[0], f"{problem} Give it all of them, or none.")
        if position is None and not request.may_lack(role):
            raise refusal(
                path,
                header[0],
                f"found no {role.name} column among {listing(header[1])}. Add one named "
                f"{role.name}, or choose it with {role.option}. If no comma, semicolon or tab "
                f"separates the columns, give {SEPARATOR_OPTION}.",
            )


def _text_then_label(left: list[str], right: list[str]) -> tuple[int, int] | None:
    """Labels repeat and are short. Return None where those two signs are faint or disagree."""
    variety = len(set(left) - {""}) / len(set(right) - {""})
    length = _mean_length(left) / _mean_length(right)
    if variety >= 2 or (variety > 1 and length > 1) or (variety == 1 and length >= 1.5):
        return 0, 1
    if variety <= 1 / 2 or (variety < 1 and length < 1) or (variety == 1 and length <= 1 / 1.5):
        return 1, 0
    return None


def _unknown_header(
    path: Path, sample: list[Row], positions: Positions, request: Request
) -> Row | None:
    """Return a header in words that we do not know. Any doubt is reported."""
    if positions[-1] is None:
        return None
    row = next((row for row in sample if filled(row[1]) > 1), sample[0])
    used = [_column([row], at or 0)[0] for at in positions]
    is_guess = any(role.chosen is None for role in request.roles)
    doubtful, is_header = is_guess, False
    if not request.is_parallel:
        counts = Counter(filter(None, _column(sample, positions[-1])))
        doubtful = all(len(cell.split()) <= 3 for cell in used) and counts.pop(used[-1], 0) == 1
        doubtful &= used[-1] not in request.precedent.labels
        singles, rows = list(counts.values()).count(1), counts.total()
        others_repeat = singles <= rows // 100 and (len(counts) > 1 or rows > 10)
        is_header = doubtful and is_guess and others_repeat
    if doubtful:
        reading = ", ".join(map("{} {}".format, request.names, map(excerpt, used)))
        line = f"line {row[0]} is read as"
        verdict = f"{line} a header, of" if is_header else f"found no header, so {line}"
        cure = f"give the file a header with the names {', '.join(request.names)}."
        warn(path, f"{verdict} {reading}. If that is wrong, {cure}")
    if is_header:
        request.remember(used)
    return row if is_header else None


def _is_filler(name: str, cells: list[str]) -> bool:
    """Whether a named column is empty or numbers the rows."""
    key = name_key(name)
    is_identifier = key.endswith("id") and len(set(cells)) == len(cells)
    is_index = key in INDEX_NAMES or is_identifier or (not key and _is_bookkeeping(cells))
    return is_index or not any(cells)


def _is_bookkeeping(cells: list[str]) -> bool:
    """Whether cells are row numbers, or the credits that Tatoeba's files carry."""
    given = list(filter(None, cells))
    are_numbers = all(map(str.isdecimal, given)) and len(set(given)) == len(given)
    return are_numbers or all(cell.startswith("CC-BY") for cell in given)


def _reach(cells: list[str]) -> int:
    """Return the length of a row without the empty cells at its end."""
    return max((i + 1 for i, cell in enumerate(cells) if cell.strip()), default=0)


def _column(rows: list[Row], index: int) -> list[str]:
    return [cells[index].strip() if index < len(cells) else "" for _, cells in rows]


def _mean_length(cells: list[str]) -> float:
    return sum(map(len, cells)) / sum(map(bool, cells))
