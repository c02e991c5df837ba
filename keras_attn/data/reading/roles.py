"""What a reader of texts wants from a table, and the header that names those columns."""

import unicodedata
from collections.abc import Sequence
from itertools import chain
from typing import Any, NamedTuple

from keras_attn.data.reading.messages import Row
from keras_attn.data.reading.tables import Form, filled

SYNONYMS = {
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
        self.is_text_and_label = [role.name for role in self.roles] == ["text", "label"]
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
            synonyms = f"{SYNONYMS[name]} {_FIRST_OF_A_PAIR if is_first else ''}".split()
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
    """Return what is left of a column's name without case, spacing and punctuation."""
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
    """Whether a cell's value is also in another row of its column."""
    return any(other[at : at + 1] == [cells[at]] and other != cells for _, other in top)
