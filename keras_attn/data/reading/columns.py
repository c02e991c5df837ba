"""Deciding which column plays which role, from a header or else from the cells."""

from collections import Counter
from collections.abc import Sequence
from pathlib import Path

from keras_attn.data.reading.messages import excerpt, refusal, some, warn
from keras_attn.data.reading.roles import INDEX_NAMES, LANGUAGES, Request, Role, Row, name_key

# A column's position for each role. None is an answer column that a test file lacks.
Positions = list[int | None]


def named_columns(cells: Sequence[str], request: Request) -> list[list[int]]:
    """Return, for each role, the positions in a would-be header that name it."""
    keys = [name_key(cell) for cell in cells]
    found = [_named(role, cells, keys) for role in request.roles]
    languages = [
        index for index, key in enumerate(keys) if key in LANGUAGES and _is_word(cells[index])
    ]
    if request.is_parallel and not all(found) and len({keys[i] for i in languages}) > 1:
        free = [i for i in languages if i not in found[0] + found[1]]
        if len(free) == found.count([]):
            return [positions or [free.pop(0)] for positions in found]
        return [positions or free for positions in found]
    return found


def _is_word(cell: str) -> bool:
    """`It.` and `Es.` are sentences, not Italian and Spanish."""
    return cell.strip().isalpha()


def _named(role: Role, cells: Sequence[str], keys: list[str]) -> list[int]:
    if isinstance(role.chosen, str):
        wanted = name_key(role.chosen)
        exact = [i for i, cell in enumerate(cells) if cell.strip() == role.chosen.strip()]
        return exact or [i for i, key in enumerate(keys) if key and key == wanted]
    own = [index for index, key in enumerate(keys) if key == role.name]
    return own or [index for index, key in enumerate(keys) if key in role.synonyms]


def columns_by_name(path: Path, header: Row, sample: list[Row], request: Request) -> Positions:
    """Return the columns under a header. One unnamed role takes the one column left over."""
    line, names = header
    named = named_columns(names, request)
    positions = _chosen_columns(path, header, named, request)
    for index, role in enumerate(request.roles):
        free = [position for position in named[index] if position not in positions]
        if positions[index] is None and len(free) > 1:
            problem = f"several columns could be the {role.name}: {_listing(names, free)}."
            raise refusal(path, line, f"{problem} Choose one with {role.option}.")
        if positions[index] is None and free:
            positions[index] = free[0]

    spare = [
        index
        for index, name in enumerate(names)
        if index not in positions and not _is_filler(name, _column(sample, index))
    ]
    if positions.count(None) == 1 and len(spare) == 1 and sample:
        role = request.roles[positions.index(None)]
        positions[positions.index(None)] = spare[0]
        taken = f"no column is named {role.name}, so {excerpt(names[spare[0]])} is taken for it."
        warn(path, f"{taken} To be sure of the column, give {role.option}.")
    _require(path, header, positions, request)
    return positions


def columns_by_content(path: Path, sample: list[Row], request: Request) -> Positions:
    """Return the columns of a table that has no header."""
    line, first = max(sample, key=lambda row: len(row[1]))
    positions = _chosen_columns(path, (line, first), [[] for _ in request.roles], request)
    columns = {i: _column(sample, i) for i in range(len(first)) if i not in positions}
    spare = [index for index, cells in columns.items() if any(cells)]
    wanted = positions.count(None)
    if len(spare) > wanted:
        spare = [index for index in spare if not _is_bookkeeping(columns[index])]
    if wanted and len(spare) > wanted:
        raise _unclear(path, (line, first), request)
    if wanted == len(spare) == 2 and not request.is_parallel:
        order = _text_then_label(columns[spare[0]], columns[spare[1]])
        if order is None:
            raise _unclear(path, (line, first), request)
        spare = [spare[index] for index in order]
    positions = [spare.pop(0) if spare and at is None else at for at in positions]
    _require(path, (line, first), positions, request)
    if positions[-1] is not None:
        _check_first_row(path, sample, positions, request)
    return positions


def _chosen_columns(path: Path, header: Row, named: list[list[int]], request: Request) -> Positions:
    """Return the columns that the user chose."""
    line, names = header
    positions: Positions = []
    for role, found in zip(request.roles, named, strict=True):
        if isinstance(role.chosen, int):
            found = [role.chosen] if role.chosen < len(names) else []
        if role.chosen is None or (not found and _is_optional(role, request)):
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


def _is_optional(role: Role, request: Request) -> bool:
    return request.is_test and role is request.roles[-1]


def _require(path: Path, header: Row, positions: Positions, request: Request) -> None:
    for role, position in zip(request.roles, positions, strict=True):
        if position is None and not _is_optional(role, request):
            raise refusal(
                path,
                header[0],
                f"found no {role.name} column among {_listing(header[1])}. Add one named "
                f"{role.name} (after a comma, semicolon or tab), or choose it with {role.option}.",
            )


def _unclear(path: Path, row: Row, request: Request) -> ValueError:
    names = ", ".join(request.names)
    options = " and ".join(role.option for role in request.roles)
    return refusal(
        path,
        row[0],
        f"cannot tell which column is which, or whether this is a header: {_listing(row[1])}. "
        f"Give the file a header with the names {names}, or choose columns with {options}.",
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


def _check_first_row(path: Path, sample: list[Row], positions: Positions, request: Request) -> None:
    """The first row may be a header in words that we do not know. Never take it in silence."""
    line, cells = next((row for row in sample if sum(map(bool, row[1])) > 1), sample[0])
    used = [_column([(line, cells)], at)[0] for at in positions if at is not None]
    is_short = all(len(cell.split()) <= 3 for cell in used)
    is_guess = any(role.chosen is None for role in request.roles)
    if request.is_parallel:
        doubtful = is_guess
    else:
        counts = Counter(filter(None, _column(sample, positions[-1] or 0)))
        doubtful = is_short and counts.pop(used[-1], 0) == 1
        others_repeat = len(counts) > 1 and min(counts.values()) > 1
        if doubtful and is_guess and others_repeat:
            raise _unclear(path, (line, cells), request)
    if doubtful:
        reading = ", ".join(
            f"{role.name} {excerpt(cell)}" for role, cell in zip(request.roles, used, strict=True)
        )
        cure = (
            f"If that is wrong, give the file a header with the names {', '.join(request.names)}."
        )
        warn(path, f"found no header, so line {line} is read as {reading}. {cure}")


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
