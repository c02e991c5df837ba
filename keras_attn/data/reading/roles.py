"""What a reader wants from a file, and the names that people give those columns."""

import unicodedata
from dataclasses import dataclass, field, replace

# A line or row number, and the cells there.
Row = tuple[int, list[str]]


@dataclass(frozen=True)
class Role:
    """A column that a reader wants. `chosen` is the user's name or position for it."""

    name: str
    synonyms: frozenset[str] = field(repr=False)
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


@dataclass(frozen=True)
class Request:
    """The columns to read. The last is the answer, which a test file may lack."""

    roles: tuple[Role, ...]
    encoding: str | None = None
    is_test: bool = False

    @property
    def names(self) -> list[str]:
        return [role.name for role in self.roles]

    @property
    def is_parallel(self) -> bool:
        return self.roles[0].name == "source"


def name_key(name: str) -> str:
    """Return what is left of a column's name without case, spacing and punctuation."""
    return "".join(filter(str.isalnum, unicodedata.normalize("NFKC", name[:100]).casefold()))


def _names(words: str) -> frozenset[str]:
    return frozenset(words.split())


TEXT = Role(
    "text",
    _names(
        "texts review reviews reviewtext sentence sentences content message tweet tweettext "
        "comment commenttext question query utterance body document description phrase headline "
        "input texte texto 文本 评论 内容 句子"
    ),
)
LABEL = Role(
    "label",
    _names(
        "labels labelname labeltext category categories class classname sentiment polarity intent "
        "topic tag target kategorie catégorie categoría 标签 类别 分类"
    ),
)
ASPECT = Role("aspect", _names("aspectterm term entity"))
SOURCE = Role(
    "source",
    _names("src sources sourcetext sourcesentence input inputtext original text sentence 原文"),
)
TARGET = Role(
    "target",
    _names(
        "tgt trg targets targettext targetsentence output outputtext translation translated "
        "reference 译文"
    ),
)
# Without `id`, `hi` and `he`, which far more often mean something else.
LANGUAGES = _names(
    "ar cs da de el en es fi fr hu it ja ko nl pl pt ro ru sv th tr uk vi zh "
    "eng deu ger fra spa ita por rus jpn kor cmn zho arabic czech danish german greek english "
    "spanish finnish french hebrew hindi hungarian indonesian italian japanese korean dutch polish "
    "portuguese romanian russian swedish thai turkish ukrainian vietnamese chinese "
    "deutsch englisch français anglais español inglés 中文 英文"
)
INDEX_NAMES = _names("id idx index no nr row unnamed0")
