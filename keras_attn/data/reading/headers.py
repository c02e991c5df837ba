"""Finding the header of a table of texts, by the names that it gives the roles."""

from collections.abc import Sequence
from itertools import chain

from keras_attn.data.reading.messages import Row
from keras_attn.data.reading.roles import LANGUAGES, Request, Role, column_key, name_key

_HEADER_ROWS = 30  # It is looked for this far down, past titles and export details.


def find_header(top: list[Row], request: Request) -> int | None:
    """Return the index of the first row that names every role, or else of one that names some."""
    for index, (_, cells) in enumerate(top[:_HEADER_ROWS]):
        named = named_columns(cells, request)
        if all(named) and len(set(chain(*named))) >= len(named):
            # Two words such as `question, topic` further down can well be data.
            is_data = filled(top[0][1]) > 1 and any(_recurs(top, index, n[0]) for n in named)
            if index == 0 or not is_data:
                return index
    if not top:
        return None
    # Rows of one cell above wider ones are titles.
    index = next((i for i, row in enumerate(top[:_HEADER_ROWS]) if filled(row[1]) > 1), 0)
    cells = top[index][1]
    named = named_columns(cells, request)
    # A label can be a word such as `question`, but then it recurs or stands beside a sentence.
    has_sentence = any(len(cell.split()) > 2 for cell in cells)
    if not named[-1] and request.roles[0].chosen is None and has_sentence:
        named[0] = [at for at in named[0] if name_key(cells[at]) == request.roles[0].name]
    if any(not _recurs(top, index, position) for position in chain(*named)):
        return index
    is_pandas_default = [cell for cell in cells if cell] == list(map(str, range(filled(cells))))
    return index if is_pandas_default and filled(cells) > 1 else None


def header_rank(top: list[Row], request: Request) -> tuple[int, ...]:
    """A header is better if it names every role, and then the higher and the wider it is."""
    if (index := find_header(top, request)) is None:
        return ()
    line, names = top[index]
    return 1 + all(named_columns(names, request)), -int(line), len(names)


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


def filled(cells: Sequence[str]) -> int:
    return sum(1 for cell in cells if cell.strip())


def _named(role: Role, cells: Sequence[str], keys: list[str], request: Request) -> list[int]:
    if isinstance(role.chosen, str):
        return columns_named(role.chosen, cells)
    choices = ({role.name}, {request.precedent.names.get(role.name)}, role.synonyms.split())
    found = ([index for index, key in enumerate(keys) if key in names] for names in choices)
    return next(filter(None, found), [])


def columns_named(name: str, cells: Sequence[str]) -> list[int]:
    """Return the positions of a name as it is written, or else of one like it."""
    exact = [i for i, cell in enumerate(cells) if cell.strip() == name.strip()]
    return exact or [i for i, cell in enumerate(cells) if name_key(cell) == name_key(name) != ""]


def _recurs(top: list[Row], index: int, position: int) -> bool:
    """Whether a cell's value is also in another row of its column."""
    cells = top[index][1]
    value = cells[position : position + 1]
    return any(other[position : position + 1] == value and other != cells for _, other in top)
