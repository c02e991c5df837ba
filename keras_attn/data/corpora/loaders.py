"""Named corpora: published ones, which download once, and built-in ones, which need no network."""

import csv
import zipfile
from collections.abc import Callable
from pathlib import PurePosixPath

from keras_attn.data.aspects import read_aspects
from keras_attn.data.corpora.dates import date_pairs
from keras_attn.data.corpora.docstrings import docstring_paragraphs, whole_docstrings
from keras_attn.data.corpora.downloads import corpus_file
from keras_attn.data.corpora.opinions import opinion_rows
from keras_attn.data.splits import Corpus, Split, hold_out, split_validation

_TREC_LABELS = ("description", "entity", "abbreviation", "human", "location", "number")
_WAIMAI_LABELS = ("negative", "positive")


def load_corpus(name: str) -> Corpus:
    """Return a named corpus, with the same splits on every run.

    Published corpora are cached in the folder that `KERAS_ATTN_DATA` names, or else in the
    user's cache folder.

    Args:
        name: To classify: `docstrings`, `modules`, `banking77`, `trec`, `waimai`, `polarity`;
            `goemotions`, where an output is a list of labels; `sick`, where an input is a pair.
            To translate: `dates`, `multi30k`, `tatoeba`. For aspect sentiment, where an input is
            a pair `(text, aspect)` with `$T$` in the aspect's place: `opinions`, `semeval14`.

    Returns:
        The splits `train`, `valid` and `test`, each a pair of lists: `inputs` and `outputs`.

    Example:
        >>> inputs, labels = keras_attn.load_corpus("opinions").test
        >>> sorted(set(labels))
        ['negative', 'neutral', 'positive']
    """
    loaders = {key: load for task in LOADERS.values() for key, load in task.items()}
    if name not in loaders:
        raise ValueError(f"There is no corpus named {name!r}. Choose from {', '.join(loaders)}.")
    return loaders[name]()


def _with_test(train: Split, test: Split) -> Corpus:
    return Corpus(*split_validation(train, keep_classes=True), test)


def _labelled(rows: Split) -> Corpus:
    return _with_test(*hold_out(rows, len(rows.inputs) // 10, keep_classes=True))


def _parallel(rows: Split, bleu_tokenizer: str) -> Corpus:
    rest, test = hold_out(rows, 1000, keep_classes=False)
    return Corpus(*split_validation(rest, keep_classes=False), test, bleu_tokenizer)


def _lines(text: str) -> list[str]:
    # Not `splitlines`, which also breaks at U+0085 and U+2028.
    return [line.strip() for line in text.removesuffix("\n").split("\n")]


def _csv_columns(corpus: str, name: str, text: str, label: str) -> Split:
    with corpus_file(corpus, name).open(encoding="utf-8", newline="") as file:
        rows = list(csv.DictReader(file))
    return Split([row[text].strip() for row in rows], [row[label] for row in rows])


def _banking77() -> Corpus:
    names = ("train.csv", "test.csv")
    return _with_test(*(_csv_columns("banking77", name, "text", "category") for name in names))


def _waimai() -> Corpus:
    texts, digits = _csv_columns("waimai", "waimai_10k.csv", "review", "label")
    return _labelled(Split(texts, [_WAIMAI_LABELS[int(digit)] for digit in digits]))


def _trec() -> Corpus:
    def read(name: str) -> Split:
        lines = _lines(corpus_file("trec", name).read_text("latin-1"))
        return Split([line[2:] for line in lines], [_TREC_LABELS[int(line[0])] for line in lines])

    return _with_test(read("TREC.train.all"), read("TREC.test.all"))


def _polarity() -> Corpus:
    train, test = Split([], []), Split([], [])
    with zipfile.ZipFile(corpus_file("polarity", "movie_reviews.zip")) as archive:
        for path in map(PurePosixPath, sorted(archive.namelist())):
            if path.suffix == ".txt":
                split = test if path.name.startswith("cv9") else train
                split.inputs.append("\n".join(_lines(archive.read(str(path)).decode())))
                split.outputs.append(path.parent.name)
    return _with_test(train, test)


def _goemotions() -> Corpus:
    emotions = _lines(corpus_file("goemotions", "labels.txt").read_text("utf-8"))

    def read(part: str) -> Split:
        rows = _tab_rows("goemotions", f"{part}.tsv")
        labels = [[emotions[int(number)] for number in row[1].split(",")] for row in rows]
        return Split([row[0].strip() for row in rows], labels)

    return Corpus(read("train"), read("dev"), read("test"))


def _sick() -> Corpus:
    def read(part: str) -> Split:
        _, *rows = _tab_rows("sick", f"SICK_{part}.txt")
        pairs = [(row[1].strip(), row[2].strip()) for row in rows]
        return Split(pairs, [row[4].lower() for row in rows])

    return Corpus(read("train"), read("trial"), read("test_annotated"))


def _tab_rows(corpus: str, name: str) -> list[list[str]]:
    return [line.split("\t") for line in _lines(corpus_file(corpus, name).read_text("utf-8"))]


def _semeval14() -> Corpus:
    names = ("Restaurants_Train.xml.seg", "Restaurants_Test_Gold.xml.seg")
    return _with_test(*(read_aspects(corpus_file("semeval14", name)) for name in names))


def _multi30k() -> Corpus:
    def read(part: str, language: str) -> list[str]:
        return _lines(corpus_file("multi30k", f"{part}.lc.norm.tok.{language}").read_text("utf-8"))

    parts = ("train", "val", "test_2016_flickr")
    train, valid, test = (Split(read(part, "en"), read(part, "de")) for part in parts)
    return Corpus(train, valid, test, bleu_tokenizer="none")


def _tatoeba() -> Corpus:
    with zipfile.ZipFile(corpus_file("tatoeba", "cmn-eng.zip")) as archive:
        rows = [line.split("\t") for line in _lines(archive.read("cmn.txt").decode())]
    return _parallel(Split([row[0] for row in rows], [row[1] for row in rows]), "zh")


LOADERS: dict[str, dict[str, Callable[[], Corpus]]] = {
    "classify": {
        "docstrings": lambda: _labelled(docstring_paragraphs()),
        "modules": lambda: _labelled(whole_docstrings()),
        "banking77": _banking77,
        "trec": _trec,
        "waimai": _waimai,
        "polarity": _polarity,
        "goemotions": _goemotions,
        "sick": _sick,
    },
    "translate": {
        "dates": lambda: _parallel(date_pairs(), "13a"),
        "multi30k": _multi30k,
        "tatoeba": _tatoeba,
    },
    "aspect": {"opinions": lambda: _labelled(opinion_rows()), "semeval14": _semeval14},
}
