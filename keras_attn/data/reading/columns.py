"""Deciding which column plays which role, from a header or else from the cells."""

from collections import Counter
from collections.abc import Sequence
from pathlib import Path

from keras_attn.data.reading.messages import Row, excerpt, refusal, some, warn
from keras_attn.data.reading.request import (
    INDEX_NAMES,
    LANGUAGES,
    SEPARATOR_OPTION,
    Request,
    Role,
    column_key,
    name_key,
)

SAMPLE_ROWS = 1000

# A column's position for each role. None is an answer column that a test file lacks.
Positions = list[int | None]


def named_columns(cells: Sequence[str], request: Request) -> list[list[int]]:
    """Return, for each role, the positions in a would-be header that name it."""
    keys = [column_key(cell) for cell in cells]
    found = [_named(role, cells, keys, request) for role in request.roles]
    languages = [index for index, key in enumerate(keys) if key in LANGUAGES.values()]
    if request.is_parallel and not all(found) and len({keys[i] for i in languages}) > 1:
        free = [i for i in languages if i not in found[0] + found[1]]
        if len(free) == found.count([]):
            return [positions or [free.pop(0)] for positions in found]
        return [positions or free for positions in found]
    return found


def _named(role: Role, cells: Sequence[str], keys: list[str], request: Request) -> list[int]:
    if isinstance(role.chosen, str):
        wanted = name_key(role.chosen)
        exact = [i for i, cell in enumerate(cells) if cell.strip() == role.chosen.strip()]
        return exact or [i for i, cell in enumerate(cells) if wanted and name_key(cell) == wanted]
    choices = ({role.name}, {request.precedent.names.get(role.name)}, role.synonyms.split())
    found = ([index for index, key in enumerate(keys) if key in names] for names in choices)
    return next(filter(None, found), [])


def columns_by_name(path: Path, header: Row, sample: list[Row], request: Request) -> Positions:
    """Return the columns under a header. One unnamed role takes the one column left over."""
    line, names = header
    named = named_columns(names, request)
    positions = _chosen_columns(path, header, named, request)
    for index, role in enumerate(request.roles):
        if request.ignores_answers and role in request.answers:
            continue
        free = [position for position in named[index] if position not in positions]
        if positions[index] is None and len(free) > 1:
            problem = f"several columns could be the {role.name}: {_listing(names, free)}."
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


def columns_by_content(path: Path, sample: list[Row], request: Request) -> Positions:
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
            f"cannot tell which column is which: {_listing(first)}. Give the file a header with "
            f"the names {', '.join(request.names)}, or choose columns with {options}. "
            f"If the cells are cut wrongly, give {SEPARATOR_OPTION}.",
        )
    for role_index, index in zip(unplaced, order, strict=False):
        positions[role_index] = spare[index]
    _require(path, (line, first), positions, request)
    return positions


def _unplaced(positions: Positions, request: Request) -> list[int]:
    """Return the indices of the roles whose columns are still to be guessed."""
    pairs = enumerate(zip(request.roles, positions, strict=True))
    return [index for index, (role, at) in pairs if at is None and request.may_guess(role)]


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
                f"{role.chosen!r} is not one column of its own. This line has {_listing(names)}. "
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
                f"found no {role.name} column among {_listing(header[1])}. Add one named "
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


def unknown_header(
    path: Path, sample: list[Row], positions: Positions, request: Request
) -> int | None:
    """Return the index of a header in words that we do not know. Any doubt is reported."""
    if positions[-1] is None:
        return None
    index = next((i for i, (_, cells) in enumerate(sample) if sum(map(bool, cells)) > 1), 0)
    used = [_column([sample[index]], at or 0)[0] for at in positions]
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
        line = f"line {sample[index][0]} is read as"
        verdict = f"{line} a header, of" if is_header else f"found no header, so {line}"
        cure = f"give the file a header with the names {', '.join(request.names)}."
        warn(path, f"{verdict} {reading}. If that is wrong, {cure}")
    if is_header:
        request.remember(used)
    return index if is_header else None


def _is_filler(name: str, cells: list[str]) -> bool:
    """Whether a named column is empty or numbers the rows."""
    key = name_key(name)
    is_identifier = key.endswith("id") and len(set(cells)) == len(cells)
    is_index = key in INDEX_NAMES or is_identifier or (not key and _is_bookkeeping(cells))
    return is_index or not any(cells)


def _is_bookkeeping(cells: list[str]) -> bool:
    """Whether cells are row numbers, or the credits that Tatoeba's files carry."""
    filled = list(filter(None, cells))
    are_numbers = all(map(str.isdecimal, filled)) and len(set(filled)) == len(filled)
    return are_numbers or all(cell.startswith("CC-BY") for cell in filled)


def _column(rows: list[Row], index: int) -> list[str]:
    return [cells[index].strip() if index < len(cells) else "" for _, cells in rows]


def _mean_length(cells: list[str]) -> float:
    return sum(map(len, cells)) / sum(map(bool, cells))


def _listing(names: Sequence[str], positions: Sequence[int] | None = None) -> str:
    return some([f"{i}: {excerpt(names[i])}" for i in positions or range(len(names))], most=12)
