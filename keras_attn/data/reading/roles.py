"""What a reader of texts wants from a file, and the names that people give those columns."""

import unicodedata
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import TypeAlias

from keras_attn.data.reading.tables import Form

LABEL_SEPARATOR_OPTION = "label_separator= (--label-separator)"

Columns: TypeAlias = str | int | Sequence[str | int]


@dataclass(frozen=True)
class Role:
    """A column that a reader wants. `chosen` is the user's name or position for it."""

    name: str
    synonyms: str = field(repr=False)  # With spaces between them.
    chosen: str | int | None = None

    def at(self, column: str | int | None) -> "Role":
        """Return this role with the user's choice of column."""
        is_position = type(column) is int and column >= 0
        if not (column is None or is_position or isinstance(column, str)):
            raise ValueError(
                f"{self.name}_column must be a name, or a position from 0. Received: {column!r}"
            )
        return replace(self, chosen=column)

    @property
    def option(self) -> str:
        return f"{self.name}_column= (--{self.name}-column)"


@dataclass
class Precedent:
    """What the training file showed, which settles doubts about the files that go with it."""

    names: dict[str, str] = field(default_factory=dict)  # Each role's `column_key`.
    labels: set[str] = field(default_factory=set)
    is_spaced: bool = False  # A space follows its commas, as in prose.
    label_columns: list[str] = field(default_factory=list)  # Their names, as written.
    has_marks: bool | None = None  # Its several label columns hold yes or no, and not names.


@dataclass
class Request:
    """The columns to read, and how. The last are the `answers`, which a test file may lack."""

    roles: tuple[Role, ...]
    form: Form = field(default_factory=Form)
    is_test: bool = False
    precedent: Precedent = field(default_factory=Precedent)
    label_separator: str | None = None
    ignores_answers: bool = False  # They only help to tell which column is which.

    def __post_init__(self) -> None:
        between = self.label_separator
        if between is not None and not (isinstance(between, str) and between):
            raise ValueError(f"label_separator must be text such as ','. Received: {between!r}")

    @property
    def names(self) -> list[str]:
        return list(dict.fromkeys(role.name for role in self.roles))

    @property
    def answers(self) -> tuple[Role, ...]:
        """The last role, or the several columns of labels."""
        return tuple(role for role in self.roles if role.name == self.roles[-1].name)

    @property
    def input_count(self) -> int:
        return len(self.roles) - len(self.answers)

    @property
    def takes_lists(self) -> bool:
        """Whether a text may have several labels."""
        return self.label_separator is not None or len(self.answers) > 1

    @property
    def is_text_and_label(self) -> bool:
        return [role.name for role in self.roles] == ["text", "label"]

    @property
    def is_parallel(self) -> bool:
        return self.roles[0].name == "source"

    @property
    def is_guided(self) -> bool:
        """Whether the user has chosen a column by its position."""
        return any(isinstance(role.chosen, int) for role in self.roles)

    def may_lack(self, role: Role) -> bool:
        return self.is_test and role.name == self.roles[-1].name

    def remember(self, names: list[str]) -> None:
        """Note each role's column, for later files. A number could as well be a label there."""
        if not self.precedent.label_columns:
            self.precedent.label_columns = [name.strip() for name in names[self.input_count :]]
        for role, key in zip(self.roles, map(column_key, names), strict=True):
            if key and not key.isdecimal():
                self.precedent.names.setdefault(role.name, key)


def labelled_roles(
    text: str | int | None, pair: str | int | None, label: Columns | None
) -> tuple[Role, ...]:
    """Return the roles in a classifier's file, from the columns that the user chose."""
    columns: Sequence = label if isinstance(label, list | tuple) and label else [label]
    texts = [TEXT.at(text)] if pair is None else [FIRST.at(text), PAIR.at(pair)]
    return (*texts, *map(LABEL.at, columns))


def name_key(name: str) -> str:
    """Return what is left of a column's name without case, spacing and punctuation."""
    return "".join(filter(str.isalnum, unicodedata.normalize("NFKC", name[:100]).casefold()))


def column_key(name: str) -> str:
    """As `name_key`, but one key for all names of a language. `It.` is a sentence, not Italian."""
    key = name_key(name)
    return LANGUAGES.get(key, key) if name.strip().isalpha() else key


TEXT = Role(
    "text",
    "texts review reviews reviewtext sentence sentences content message tweet tweettext "
    "comment commenttext question query utterance body document description phrase headline "
    "input texte texto 文本 评论 内容 句子",
)
LABEL = Role(
    "label",
    "labels labelname labeltext category categories class classname sentiment polarity intent "
    "topic tag target kategorie catégorie categoría 标签 类别 分类",
)
FIRST = Role("text", f"{TEXT.synonyms} text1 texta sentence1 sentencea question1 premise first")
PAIR = Role("pair", "textpair text2 textb sentence2 sentenceb question2 hypothesis second")
ASPECT = Role("aspect", "aspectterm term entity")
SOURCE = Role(
    "source",
    "src sources sourcetext sourcesentence input inputtext original text sentence 原文",
)
TARGET = Role(
    "target",
    "tgt trg targets targettext targetsentence output outputtext translation translated "
    "reference 译文",
)
# Without `id`, `hi` and `he`, which far more often mean something else.
_LANGUAGES = (
    "arabic/ar czech/cs danish/da german/de/deu/ger/deutsch greek/el spanish/es/spa/español "
    "english/en/eng/englisch/anglais/inglés/英文 finnish/fi french/fr/fra/français hebrew hindi "
    "hungarian/hu indonesian italian/it/ita japanese/ja/jpn korean/ko/kor dutch/nl polish/pl "
    "portuguese/pt/por romanian/ro russian/ru/rus swedish/sv thai/th turkish/tr ukrainian/uk "
    "vietnamese/vi chinese/zh/cmn/zho/中文"
)
LANGUAGES = {name: names for names in _LANGUAGES.split() for name in names.split("/")}
INDEX_NAMES = {"id", "idx", "index", "no", "nr", "row", "unnamed0"}
