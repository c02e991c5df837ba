"""From a table's rows to the cells of each role, by its header or else by its content."""

from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from itertools import chain, islice
from pathlib import Path
from statistics import mean, mode

from keras_attn.data.reading import messages
from keras_attn.data.reading.delimited import is_row
from keras_attn.data.reading.messages import GIVE_SEPARATOR, Row, excerpt, listing, refusal, warn
from keras_attn.data.reading.roles import INDEX_NAMES, SYNONYMS, Request, Role, name_key
from keras_attn.data.reading.tables import Table, filled, reach

# A column's position for each role. None is an answer column that a test file lacks.
Positions = list[int | None]


def wanted_cells(path: Path, table: Table, request: Request) -> Iterator[Row]:
    """Yield a cell for each role. Settling the columns may add the role of a second text."""
    rows = (row for row in table.rows if table.has_header or is_row(row[1]))
    if not (sample := list(islice(rows, messages.SAMPLE_ROWS))):
        return
    # A row has `width` cells, of which the first `named` are columns, and the rest hold spills.
    if (index := 0 if table.has_header else request.find_header(sample)) is None:
        width = mode([len(cells) for _, cells in sample if len(cells) > 1] or [1])
        fitting = [row for row in sample if not table.separator or len(row[1]) <= width]
        positions = _columns_by_content(path, fitting, request)
        header = _unknown_header(path, fitting, positions, request)
        sample = [row for row in sample if row is not header]
        usual = sorted(reach(cells) for _, cells in fitting)[len(fitting) * 3 // 4]
        named = width if request.is_guided else max(usual, *((at or 0) + 1 for at in positions))
    else:
        header, above, sample = sample[index], sample[:index], sample[index + 1 :]
        if any(filled(cells) > 1 for _, cells in above):
            warn(path, f"line {header[0]} is the header, so the rows above it are skipped.")
        _look_for_pairs(header[1], sample, request)
        positions = _columns_by_name(path, header, sample, request)
        named = max(reach(header[1]), *((at or 0) + 1 for at in positions))
        # A column with no name holds no spill if nearly every row fills it, with no space first.
        if filled([x[named][:1] for _, x in sample if x[named:]]) > max(1, 0.9 * len(sample)):
            named = len(header[1])
        # Some exports end every row but the header with a separator.
        width = max(len(header[1]), min((len(cells) for _, cells in sample), default=0))

    oddities = defaultdict(list)
    ends_with_text = named - 1 in positions[: len(request.inputs)] and not request.is_parallel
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
                raise refusal(path, line, messages.TOO_MANY_FIELDS.format(len(cells), named))
            if spills:
                cells[named - 1] = table.separator.join(cells[named - 1 : reach(cells)])
                oddities["joined a text that spills into unnamed columns, at"].append(line)
            elif is_wide:
                oddities["found a stray separator at"].append(line)
        yield line, ["" if at is None or at >= len(cells) else cells[at] for at in positions]
    for oddity, lines in oddities.items():
        warn(path, f"{oddity} {messages.where(lines)}.")


def _look_for_pairs(names: list[str], sample: list[Row], request: Request) -> None:
    """The first file settles whether texts come in pairs."""
    is_open = request.inputs == [Role("text")] and not (request.is_test or request.labels)
    if is_open and any(name_key(name) in SYNONYMS["pair"].split() for name in names):
        paired = Request(request.form, dict.fromkeys(["text", "pair", "label"]))
        first, second, _ = paired.named_columns(names)
        if first and len(second) == 1 and any(_column(sample, second[0])):
            request.inputs = paired.inputs


def _columns_by_name(path: Path, header: Row, sample: list[Row], request: Request) -> Positions:
    """Return the columns under a header. One unnamed role takes the one column left over."""
    line, names = header
    named, roles = request.named_columns(names), request.roles
    positions = _chosen_columns(path, header, named, request)
    wanted = request.inputs if request.ignores_answers else roles
    for index, role in enumerate(wanted):
        if positions[index] is None and (free := [x for x in named[index] if x not in positions]):
            if len(free) > 1:
                problem = f"several columns could be the {role.name}: {listing(names, free)}."
                raise refusal(path, line, f"{problem} Choose one with {role.option}.")
            positions[index] = free[0]

    unplaced = [index for index in _unplaced(positions, request) if index < len(wanted)]
    taken = [*positions, *named[-1] * request.ignores_answers]
    spare = [i for i, x in enumerate(names) if i not in taken and _is_data(x, _column(sample, i))]
    if len(unplaced) == len(spare) == 1:
        role, positions[unplaced[0]] = roles[unplaced[0]], spare[0]
        guess = f"no column is named {role.name}, so {excerpt(names[spare[0]])} is taken for it."
        warn(path, f"{guess} To be sure of the column, give {role.option}.")
    _require(path, header, positions, request)
    request.remember(["" if at is None else names[at] for at in positions])
    return positions


def _columns_by_content(path: Path, sample: list[Row], request: Request) -> Positions:
    """Return the columns of a table with no header, or with one in words that we do not know."""
    line, first = widest = max(sample, key=lambda row: len(row[1]))
    positions = _chosen_columns(path, widest, [[] for _ in request.roles], request)
    columns = {i: _column(sample, i) for i in range(len(first)) if i not in positions}
    spare, unplaced = [i for i in columns if any(columns[i])], _unplaced(positions, request)
    if len(spare) > len(unplaced):
        spare = [i for i in spare if not _is_bookkeeping(columns[i])]
    if len(spare) > len(unplaced):  # What a few rows spill is no column.
        spare = [i for i in spare if filled(columns[i]) > len(sample) / 4]
    order: Sequence[int] | None = spare
    if len(unplaced) == len(spare) == 2 and not request.is_parallel:
        left, right = (columns[i] for i in spare)
        order = spare if _is_text(left, right) else spare[::-1] if _is_text(right, left) else None
    if order is None or 0 < len(unplaced) < len(spare):
        options = " and ".join(Role(name).option for name in request.names)
        problem = f"cannot tell which column is which: {listing(first)}."
        cure = f"Give the file a header with the names {', '.join(request.names)}, or give"
        raise refusal(path, line, f"{problem} {cure} {options}. {GIVE_SEPARATOR}")
    for index, position in zip(unplaced, order, strict=False):
        positions[index] = position
    _require(path, widest, positions, request)
    return positions


def _unplaced(positions: Positions, request: Request) -> list[int]:
    """Return the indices of the roles whose columns are still to be guessed."""
    guessable = positions[: len(request.inputs)] if request.answers[1:] else positions
    return [index for index, at in enumerate(guessable) if at is None]


def _chosen_columns(path: Path, header: Row, named: list[list[int]], request: Request) -> Positions:
    """Return the columns that the user chose."""
    line, names = header
    positions: Positions = []
    for role, found in zip(request.roles, named, strict=True):
        if isinstance(role.chosen, int):
            found = [role.chosen] if role.chosen < len(names) else []
        is_absent = not found and request.is_test and role in request.answers
        if role.chosen is None or is_absent:
            positions.append(None)
        elif len(found) == 1 and found[0] not in positions:
            positions.append(found[0])
        else:
            problem = f"{role.chosen!r} is not one column of its own among {listing(names)}."
            raise refusal(path, line, f"{problem} Give {role.option} one of these.")
    return positions


def _require(path: Path, header: Row, positions: Positions, request: Request) -> None:
    """A test file may lack its answers, but then all of them."""
    lacking = [role for role, at in zip(request.roles, positions, strict=True) if at is None]
    if lacking and not (request.is_test and lacking == request.answers):
        name, chosen = role = lacking[0]
        problem = f"found no {name if chosen is None else repr(chosen)} column among"
        cure = f"Add it, or choose one with {role.option}. {GIVE_SEPARATOR}"
        raise refusal(path, header[0], f"{problem} {listing(header[1])}. {cure}")


def _is_text(texts: list[str], labels: list[str]) -> bool:
    """Labels repeat and are short. Where those two signs are faint or disagree, this is false."""
    variety = len(set(texts) - {""}) / len(set(labels) - {""})
    length = mean(map(len, filter(None, texts))) / mean(map(len, filter(None, labels)))
    return variety >= 2 or (variety > 1 and length > 1) or (variety == 1 and length >= 1.5)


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
        doubtful &= used[-1] not in request.labels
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


def _is_data(name: str, cells: list[str]) -> bool:
    """Whether a named column is neither empty nor numbers the rows."""
    key = name_key(name)
    is_identifier = key.endswith("id") and len(set(cells)) == len(cells)
    is_index = key in INDEX_NAMES or is_identifier or (not key and _is_bookkeeping(cells))
    return any(cells) and not is_index


def _is_bookkeeping(cells: list[str]) -> bool:
    """Whether cells are row numbers, or the credits that Tatoeba's files carry."""
    given = list(filter(None, cells))
    are_numbers = all(map(str.isdecimal, given)) and len(set(given)) == len(given)
    return are_numbers or all(cell.startswith("CC-BY") for cell in given)


def _column(rows: list[Row], index: int) -> list[str]:
    return [cells[index].strip() if index < len(cells) else "" for _, cells in rows]
