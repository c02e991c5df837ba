import csv
import hashlib
import http.client
import io
import os
import sys
import urllib.request
import zipfile
from collections.abc import Callable
from pathlib import Path

from keras_attn.atomic_files import replacing
from keras_attn.data.corpora import generated
from keras_attn.data.readers import read_split
from keras_attn.data.reading.columns import Request
from keras_attn.data.reading.tables import Form
from keras_attn.data.splits import Corpus, Split, hold_out, split_validation

REGISTRY = Path(__file__).with_name("registry.txt")


def load_corpus(name: str) -> Corpus:
    """Return a corpus's `train`, `valid` and `test`, each with the lists `inputs` and `outputs`.

    The splits never vary. Downloads are kept in `KERAS_ATTN_DATA`, or else in the user's cache.

    Args:
        name: To classify: `docstrings`, `modules`, `banking77`, `trec`, `waimai`, `polarity`;
            `goemotions`, where an output is a list of labels; `sick`, where an input is a pair.
            To translate: `dates`, `multi30k`, `tatoeba`. For aspect sentiment, where an input is
            a pair `(text, aspect)` with `$T$` in the aspect's place: `opinions`, `semeval14`.

    Example:
        >>> inputs, labels = keras_attn.load_corpus("opinions").test
        >>> sorted(set(labels))
        ['negative', 'neutral', 'positive']
    """
    loaders = {key: load for task in LOADERS.values() for key, load in task.items()}
    if name not in loaders:
        raise ValueError(f"There is no corpus named {name!r}. Choose from {', '.join(loaders)}.")
    return loaders[name]()


def corpus_file(name: str) -> Path:
    """Return the path of a file in the registry. Only a whole, right file is cached."""
    entries = {name: rest for name, *rest in map(str.split, REGISTRY.read_text().splitlines())}
    cache = os.environ.get("XDG_CACHE_HOME") or os.environ.get("LOCALAPPDATA") or "~/.cache"
    path = Path(os.environ.get("KERAS_ATTN_DATA") or f"{cache}/keras_attn", name).expanduser()
    checksum, url = entries[name]
    if path.exists():
        if hashlib.sha256(path.read_bytes()).hexdigest() != checksum:
            raise ValueError(f"{path} has the wrong checksum. Delete it, or replace it with {url}")
        return path
    print(f"Downloading {url}", file=sys.stderr)
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        # `keras.utils.get_file` has no time limit.
        with urllib.request.urlopen(url, timeout=30) as response, replacing(path) as file:
            file.write(content := response.read())
            if hashlib.sha256(content).hexdigest() != checksum:
                raise OSError("its checksum is wrong")
    except (OSError, http.client.HTTPException) as error:
        cure = f"Fetch {url} another way and save it as {path}, or set KERAS_ATTN_DATA to a folder"
        raise OSError(f"Could not download {name} ({error}). {cure} with {name}.") from None
    return path


def _with_test(train: Split, test: Split) -> Corpus:
    return Corpus(*split_validation(train, keep_classes=True), test)


def _in_three(read: Callable[[str], Split], parts: str, bleu_tokenizer: str = "13a") -> Corpus:
    train, valid, test = map(read, parts.split())
    return Corpus(train, valid, test, bleu_tokenizer)


def _labelled(rows: Split) -> Corpus:
    return _with_test(*hold_out(rows, len(rows.inputs) // 10, keep_classes=True))


def _parallel(rows: Split, bleu_tokenizer: str) -> Corpus:
    rest, test = hold_out(rows, 1000, keep_classes=False)
    return Corpus(*split_validation(rest, keep_classes=False), test, bleu_tokenizer)


def _lines(path: Path | zipfile.Path, encoding: str = "utf-8") -> list[str]:
    with path.open(encoding=encoding) as file:
        return list(map(str.strip, file))


def _tab_columns(path: Path | zipfile.Path) -> list[list[str]]:
    rows = (map(str.strip, line.split("\t")) for line in _lines(path))
    return list(map(list, zip(*rows, strict=False)))


def _banking77(part: str) -> Split:
    _, *rows = csv.reader(io.StringIO(corpus_file(f"banking77/{part}.csv").read_text("utf-8")))
    return Split([text.strip() for text, _ in rows], [label for _, label in rows])


def _waimai() -> Split:
    _, *rows = csv.reader(io.StringIO(corpus_file("waimai/waimai_10k.csv").read_text("utf-8")))
    names = {"0": "negative", "1": "positive"}
    return Split([text.strip() for _, text in rows], [names[label] for label, _ in rows])


def _trec(part: str) -> Split:
    names = ("description", "entity", "abbreviation", "human", "location", "number")
    lines = _lines(corpus_file(f"trec/TREC.{part}.all"), "latin-1")
    return Split([line[2:] for line in lines], [names[int(line[0])] for line in lines])


def _polarity(part: str) -> Split:
    with zipfile.ZipFile(corpus_file("polarity/movie_reviews.zip")) as archive:
        names = sorted(name for name in archive.namelist() if name.endswith(".txt"))
        names = [name for name in names if ("/cv9" in name) == (part == "test")]
        texts = ["\n".join(_lines(zipfile.Path(archive, name))) for name in names]
    return Split(texts, [name.split("/")[-2] for name in names])


def _goemotions(part: str) -> Split:
    names = _lines(corpus_file("goemotions/labels.txt"))
    texts, numbers, *_ = _tab_columns(corpus_file(f"goemotions/{part}.tsv"))
    return Split(texts, [[names[int(x)] for x in row.split(",")] for row in numbers])


def _sick(part: str) -> Split:
    _, firsts, seconds, _, labels = (
        x[1:] for x in _tab_columns(corpus_file(f"sick/SICK_{part}.txt"))
    )
    return Split(list(zip(firsts, seconds, strict=True)), list(map(str.lower, labels)))


def _semeval14(part: str) -> Split:
    request = Request(Form(), dict.fromkeys(["text", "aspect", "label"]))
    return read_split([corpus_file(f"semeval14/Restaurants_{part}.xml.seg")], request)


def _multi30k(part: str) -> Split:
    return Split(*(_lines(corpus_file(f"multi30k/{part}.lc.norm.tok.{x}")) for x in ("en", "de")))


def _tatoeba() -> Split:
    with zipfile.ZipFile(corpus_file("tatoeba/cmn-eng.zip")) as archive:
        return Split(*_tab_columns(zipfile.Path(archive, "cmn.txt"))[:2])


LOADERS: dict[str, dict[str, Callable[[], Corpus]]] = {
    "classify": {
        "docstrings": lambda: _labelled(generated.docstrings(whole=False)),
        "modules": lambda: _labelled(generated.docstrings(whole=True)),
        "banking77": lambda: _with_test(_banking77("train"), _banking77("test")),
        "trec": lambda: _with_test(_trec("train"), _trec("test")),
        "waimai": lambda: _labelled(_waimai()),
        "polarity": lambda: _with_test(_polarity("train"), _polarity("test")),
        "goemotions": lambda: _in_three(_goemotions, "train dev test"),
        "sick": lambda: _in_three(_sick, "train trial test_annotated"),
    },
    "translate": {
        "dates": lambda: _parallel(generated.dates(), "13a"),
        "multi30k": lambda: _in_three(_multi30k, "train val test_2016_flickr", "none"),
        "tatoeba": lambda: _parallel(_tatoeba(), "zh"),
    },
    "aspect": {
        "opinions": lambda: _labelled(generated.opinions()),
        "semeval14": lambda: _with_test(_semeval14("Train"), _semeval14("Test_Gold")),
    },
}
