"""Which column of a table of texts plays which role: by its name, or else by its content."""

import unicodedata
from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from itertools import chain, islice
from pathlib import Path
from statistics import mean, mode
from typing import Any, NamedTuple

from keras_attn.data.reading import files
from keras_attn.data.reading.files import GIVE_SEPARATOR, Row, excerpt, listing, refusal, warn
from keras_attn.data.reading.tables import Form, Table, filled, is_row, reach

_SYNONYMS = {
    "text": "texts review reviews reviewtext sentence sentences content message tweet tweettext "
    "comment commenttext question query utterance body document description phrase headline "
    "input texte texto 文本 评论 内容 句子",
    "pair": "textpair text2 textb sentence2 sentenceb question2 hypothesis second",
    "aspect": "aspectterm term entity",
    "label": "labels labelname labeltext category categories class classname sentiment polarity "
    "intent topic tag target kategorie catégorie categoría 标签 类别 分类",
    "source": "src sources sourcetext sourcesentence input inputtext original text sentence 原文",
    "target": "tgt trg targets targettext targetsentence output outputtext translation translated "
    "reference 译文",
}
_FIRST_OF_A_PAIR = "text1 texta sentence1 sentencea question1 premise first"
# Without `id`, `hi` and `he`, which far more often mean something else.
_LANGUAGE_NAMES = (
    "arabic/ar czech/cs danish/da german/de/deu/ger/deutsch greek/el spanish/es/spa/español "
    "english/en/eng/englisch/anglais/inglés/英文 finnish/fi french/fr/fra/français hebrew hindi "
    "hungarian/hu indonesian italian/it/ita japanese/ja/jpn korean/ko/kor dutch/nl polish/pl "
    "portuguese/pt/por romanian/ro russian/ru/rus swedish/sv thai/th turkish/tr ukrainian/uk "
    "vietnamese/vi chinese/zh/cmn/zho/中文"
)
_LANGUAGES = {name: names for names in _LANGUAGE_NAMES.split() for name in names.split("/")}
INDEX_NAMES = {"id", "idx", "index", "no", "nr", "row", "unnamed0"}
_HEADER_ROWS = 30  # It is looked for this far down, past titles and export details.
# A column's position for each role. None is an answer column that a test file lacks.
Positions = list[int | None]


class Role(NamedTuple):
    """A column that a reader wants. `chosen` is the user's name or position for it."""

    name: str
    chosen: Any = None

    @property
    def option(self) -> str:
        return f"{self.name}_column= (--{self.name}-column)"


class Request:
    """What to read: the user's choice, or None, for each role. The last role is the answer."""

    is_test = False  # Every record is kept, and the answers may be absent.
    ignores_answers = False  # They only help to tell which column is which.

    def __init__(self, form: Form, columns: dict, label_separator: str | None = None) -> None:
        self.form, self.label_separator = form, label_separator
        *self.inputs, (answer, chosen) = (Role(*column) for column in columns.items())
        is_list = answer == "label" and isinstance(chosen, list | tuple) and chosen
        self.answers = [Role(answer, column) for column in (chosen if is_list else [chosen])]
        for name, at in self.roles:
            if not (at is None or isinstance(at, str) or (type(at) is int and at >= 0)):
                wanted = "a name, or a position from 0"
                raise ValueError(f"{name}_column must be {wanted}. Received: {at!r}")
        if not isinstance(label_separator, str | None) or label_separator == "":
            problem = "label_separator must be text such as ','."
            raise ValueError(f"{problem} Received: {label_separator!r}")
        self.is_parallel = answer == "target"
        self.is_guided = any(isinstance(role.chosen, int) for role in self.roles)
        self.takes_lists = label_separator is not None or len(self.answers) > 1

        # What the training file showed settles doubts about the files that go with it.
        self.known_keys: dict[str, str] = {}  # Of each role's column.
        self.labels: set[str] = set()
        self.label_columns: list[str] = []  # Their names, as written.
        self.has_marks: bool | None = None  # Those columns hold yes or no, and not names.
        self.is_spaced = False  # A space follows its commas, as in prose.

    @property
    def roles(self) -> list[Role]:
        return self.inputs + self.answers

    @property
    def names(self) -> list[str]:
        return [role.name for role in (*self.inputs, self.answers[0])]

    @property
    def is_text_and_label(self) -> bool:
        return [role.name for role in self.roles] == ["text", "label"]

    def remember(self, names: list[str]) -> None:
        """Note each role's column, for later files. A number could as well be a label there."""
        self.label_columns = self.label_columns or [x.strip() for x in names[len(self.inputs) :]]
        for role, key in zip(self.roles, map(_column_key, names), strict=True):
            if key and not key.isdecimal():
                self.known_keys.setdefault(role.name, key)

    def named_columns(self, cells: Sequence[str]) -> list[list[int]]:
        """Return, for each role, the positions in a would-be header that name it."""
        keys, found = list(map(_column_key, cells)), []
        for name, chosen in self.roles:
            is_first = name == "text" and "pair" in self.names
            synonyms = f"{_SYNONYMS[name]} {_FIRST_OF_A_PAIR if is_first else ''}".split()
            choices = ([name], [self.known_keys.get(name)], synonyms)
            matches = ([i for i, key in enumerate(keys) if key in names] for names in choices)
            best: list[int] = next(filter(None, matches), [])
            found.append(columns_named(chosen, cells) if isinstance(chosen, str) else best)
        languages = [i for i, key in enumerate(keys) if key in _LANGUAGES.values()]
        if self.is_parallel and len({keys[i] for i in languages}) > 1:
            free = [i for i in languages if i not in found[0] + found[1]]
            is_settled = len(free) == found.count([])
            return [positions or ([free.pop(0)] if is_settled else free) for positions in found]
        return found

    def find_header(self, top: list[Row]) -> int | None:
        """Return the index of the first row that names every role, or else of one naming some."""
        for index, (_, cells) in enumerate(top[:_HEADER_ROWS]):
            named = self.named_columns(cells)
            if all(named) and len(set(chain(*named))) >= len(named):
                # Two words such as `question, topic` further down can well be data.
                is_data = filled(top[0][1]) > 1 and any(_recurs(top, cells, x[0]) for x in named)
                if index == 0 or not is_data:
                    return index
        # Rows of one cell above wider ones are titles.
        index = next((i for i, row in enumerate(top[:_HEADER_ROWS]) if filled(row[1]) > 1), 0)
        cells = top[index][1] if top else []
        named, first = self.named_columns(cells), self.inputs[0]
        # A label can be a word such as `question`, but then it recurs or stands beside a sentence.
        if not named[-1] and first.chosen is None and any(len(x.split()) > 2 for x in cells):
            named[0] = [at for at in named[0] if name_key(cells[at]) == first.name]
        is_named = any(not _recurs(top, cells, at) for at in chain(*named))
        is_pandas_default = list(filter(None, cells)) == list(map(str, range(filled(cells))))
        return index if is_named or (is_pandas_default and filled(cells) > 1) else None

    def rank(self, top: list[Row]) -> tuple[int, ...]:
        """A header is better if it names every role, and then the higher and the wider it is."""
        if (index := self.find_header(top)) is None:
            return ()
        line, names = top[index]
        return 1 + all(self.named_columns(names)), -int(line), len(names)


def name_key(name: str) -> str:
    return "".join(filter(str.isalnum, unicodedata.normalize("NFKC", name[:100]).casefold()))


def columns_named(name: str, cells: Sequence[str]) -> list[int]:
    """Return the positions of a name as it is written, or else of one like it."""
    exact = [i for i, cell in enumerate(cells) if cell.strip() == name.strip()]
    return exact or [i for i, cell in enumerate(cells) if name_key(cell) == name_key(name) != ""]


def _column_key(name: str) -> str:
    """As `name_key`, but one key for all names of a language. `It.` is a sentence, not Italian."""
    key = name_key(name)
    return _LANGUAGES.get(key, key) if name.strip().isalpha() else key


def _recurs(top: list[Row], cells: list[str], at: int) -> bool:
    return any(other[at : at + 1] == [cells[at]] and other != cells for _, other in top)


def wanted_cells(path: Path, table: Table, request: Request) -> Iterator[Row]:
    """Yield a cell for each role. Settling the columns may add the role of a second text."""
    rows = (row for row in table.rows if table.has_header or is_row(row[1]))
    if not (sample := list(islice(rows, files.SAMPLE_ROWS))):
        return
    # A row has `width` cells, of which the first `named` are columns, and the rest hold spills.
    if (index := 0 if table.has_header else request.find_header(sample)) is None:
        width = mode([len(cells) for _, cells in sample if len(cells) > 1] or [1])
        fitting = [row for row in sample if not table.separator or len(row[1]) <= width]
        positions = _positions(path, None, fitting, request)
        header = _unknown_header(path, fitting, positions, request)
        sample = [row for row in sample if row is not header]
        usual = sorted(reach(cells) for _, cells in fitting)[len(fitting) * 3 // 4]
        named = width if request.is_guided else max(usual, *((at or 0) + 1 for at in positions))
    else:
        header, above, sample = sample[index], sample[:index], sample[index + 1 :]
        if any(filled(cells) > 1 for _, cells in above):
            warn(path, f"line {header[0]} is the header, so the rows above it are skipped.")
        _look_for_pairs(header[1], sample, request)
        positions = _positions(path, header, sample, request)
        request.remember(["" if at is None else header[1][at] for at in positions])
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
                raise refusal(path, line, files.TOO_MANY_FIELDS.format(len(cells), named))
            if spills:
                cells[named - 1] = table.separator.join(cells[named - 1 : reach(cells)])
                oddities["joined a text that spills into unnamed columns, at"].append(line)
            elif is_wide:
                oddities["found a stray separator at"].append(line)
        yield line, ["" if at is None or at >= len(cells) else cells[at] for at in positions]
    for oddity, lines in oddities.items():
        warn(path, f"{oddity} {files.where(lines)}.")


def _look_for_pairs(names: list[str], sample: list[Row], request: Request) -> None:
    """The first file settles whether texts come in pairs."""
    is_open = request.inputs == [Role("text")] and not (request.is_test or request.labels)
    if is_open and any(name_key(name) in _SYNONYMS["pair"].split() for name in names):
        paired = Request(request.form, dict.fromkeys(["text", "pair", "label"]))
        first, second, _ = paired.named_columns(names)
        if first and len(second) == 1 and any(_column(sample, second[0])):
            request.inputs = paired.inputs


def _positions(path: Path, header: Row | None, sample: list[Row], request: Request) -> Positions:
    """Give each role the column that the user chose, or that has its name, or that is left."""
    line, names = header or max(sample, key=lambda row: len(row[1]))
    roles, named = request.roles, request.named_columns(names if header else [])
    wanted = request.inputs if header and request.ignores_answers else roles
    positions: Positions = [None] * len(roles)
    # The user's choices come first.
    for index, role in sorted(enumerate(wanted), key=lambda x: x[1].chosen is None):
        found = named[index]
        if isinstance(role.chosen, int):
            found = [role.chosen] if role.chosen < len(names) else []
        free = [at for at in found if at not in positions]
        is_absent = not found and request.is_test and role in request.answers
        if role.chosen is not None and not is_absent and not len(found) == len(free) == 1:
            problem = f"{role.chosen!r} is not one column of its own among {listing(names)}."
            raise refusal(path, line, f"{problem} Give {role.option} one of these.")
        if len(free) > 1:
            problem = f"several columns could be the {role.name}: {listing(names, free)}."
            raise refusal(path, line, f"{problem} Choose one with {role.option}.")
        positions[index] = free[0] if free else None

    guessable = request.inputs if request.answers[1:] else wanted
    unplaced = [index for index in range(len(guessable)) if positions[index] is None]
    taken = [*positions, *named[-1] * request.ignores_answers]
    spare = {at: _column(sample, at) for at in range(len(names)) if at not in taken}
    if header:
        left = [at for at in spare if _is_data(names[at], spare[at])]
        if len(unplaced) == len(left) == 1:
            role, positions[unplaced[0]] = roles[unplaced[0]], left[0]
            doubt = f"no column is named {role.name}, so {excerpt(names[left[0]])} is taken for it."
            warn(path, f"{doubt} To be sure of the column, give {role.option}.")
    elif (order := _by_content(spare, len(unplaced), request.is_parallel)) is None:
        options = " and ".join(Role(name).option for name in request.names)
        problem = f"cannot tell which column is which: {listing(names)}."
        cure = f"Give the file a header with the names {', '.join(request.names)}, or give"
        raise refusal(path, line, f"{problem} {cure} {options}. {GIVE_SEPARATOR}")
    else:
        for index, at in zip(unplaced, order, strict=False):
            positions[index] = at

    lacking = [role for role, at in zip(roles, positions, strict=True) if at is None]
    if lacking and not (request.is_test and lacking == request.answers):
        role = lacking[0]
        problem = f"found no {role.name if role.chosen is None else repr(role.chosen)} column among"
        cure = f"Add it, or choose one with {role.option}. {GIVE_SEPARATOR}"
        raise refusal(path, line, f"{problem} {listing(names)}. {cure}")
    return positions


def _by_content(columns: dict[int, list[str]], wanted: int, is_parallel: bool) -> list[int] | None:
    """Return unnamed columns in the order of their roles, or None if that cannot be told."""
    spare = [at for at in columns if any(columns[at])]
    if len(spare) > wanted:
        spare = [at for at in spare if not _is_bookkeeping(columns[at])]
    if len(spare) > wanted:  # What a few rows spill is no column.
        spare = [at for at in spare if filled(columns[at]) > len(columns[at]) / 4]
    if wanted == len(spare) == 2 and not is_parallel:
        orders = (spare, spare[::-1])
        return next((x for x in orders if _is_text(columns[x[0]], columns[x[1]])), None)
    return None if 0 < wanted < len(spare) else spare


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
    key = name_key(name)
    is_identifier = key.endswith("id") and len(set(cells)) == len(cells)
    is_index = key in INDEX_NAMES or is_identifier or (not key and _is_bookkeeping(cells))
    return any(cells) and not is_index


def _is_bookkeeping(cells: list[str]) -> bool:
    given = list(filter(None, cells))
    are_numbers = all(map(str.isdecimal, given)) and len(set(given)) == len(given)
    return are_numbers or all(cell.startswith("CC-BY") for cell in given)


def _column(rows: list[Row], index: int) -> list[str]:
    return [cells[index].strip() if index < len(cells) else "" for _, cells in rows]
