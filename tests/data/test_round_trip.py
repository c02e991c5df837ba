"""Arbitrary Unicode rows come back from each form as they went in."""

import csv
import gzip
import io
import json
import random
import unicodedata
from functools import partial

import openpyxl
import pytest

from keras_attn.data.readers import read_labelled, read_pairs

pytestmark = pytest.mark.filterwarnings("ignore:.*(lists of labels|single quotes)")

AWKWARD = '"""\',;\t\n \\{#\x85\u2028'
# ASCII, accents and other alphabets, the rest below the surrogates, and what lies above them.
RANGES = [(1, 0x80), (0x80, 0x600), (0x600, 0xD800), (0xE000, 0x110000)]


def tables(without="", labels=(), count=25):
    """Rows of any text but what readers remove by design: outer space, CR, BOM, no-break space."""
    rng = random.Random(0)

    def cell():
        drawn = [chr(rng.randrange(*rng.choice(RANGES))) for _ in range(rng.randint(0, 6))]
        drawn += rng.choices(AWKWARD, k=rng.randint(0, 6))
        rng.shuffle(drawn)
        text = "".join(x for x in drawn if x not in "\r\ufeff\xa0" + without)
        return unicodedata.normalize("NFC", text).strip() or "x"

    for _ in range(count):
        yield [(cell(), rng.choice(labels) if labels else cell()) for _ in range(rng.randint(1, 6))]


def columns(rows):
    return [row[0] for row in rows], [row[1] for row in rows]


def delimited(header, rows, encoding="utf-8", **dialect):
    text = io.StringIO()
    csv.writer(text, **dialect).writerows([header, *rows])
    return text.getvalue().encode(encoding)


def json_lines(header, rows, **options):
    lines = (json.dumps(dict(zip(header, row, strict=True)), **options) for row in rows)
    return "\n".join(lines).encode()


def workbook(header, rows):
    book, file = openpyxl.Workbook(), io.BytesIO()
    for number, row in enumerate([header, *rows], start=1):
        for column, value in enumerate(row, start=1):
            book.active.cell(number, column, value).data_type = "s"  # not a formula
    book.save(file)
    return file.getvalue()


NOT_IN_XML = "".join(chr(code) for code in range(32) if chr(code) not in "\t\n") + "\ufffe\uffff"
FORMS = {
    "csv": (delimited, ""),
    "semicolons": (partial(delimited, delimiter=";", lineterminator="\n"), ""),
    "tsv": (partial(delimited, delimiter="\t"), "\t"),
    # With both tabs and line breaks in a cell, a TSV has two readings, and gets a warning.
    "tsv with tabs": (partial(delimited, delimiter="\t"), "\n"),
    "utf-16": (partial(delimited, encoding="utf-16", quoting=csv.QUOTE_ALL), ""),
    "gzip": (lambda header, rows: gzip.compress(delimited(header, rows)), ""),
    "json lines": (partial(json_lines, ensure_ascii=False), ""),
    "escaped json lines": (json_lines, ""),
    "json array": (lambda *table: b"[%s]" % json_lines(*table).replace(b"\n", b","), ""),
    "xlsx": (workbook, NOT_IN_XML),
}


@pytest.fixture
def save(tmp_path):
    def write(content, name="data"):
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_bytes(content)
        return tmp_path / name

    return write


@pytest.mark.parametrize("form", FORMS)
def test_tables(form, save):
    write, impossible = FORMS[form]
    for rows in tables(impossible, count=8 if form == "xlsx" else 25):
        assert read_pairs(save(write(("source", "target"), rows))) == columns(rows)
        rows = [(text, f"{n}:{label}") for n, (text, label) in enumerate(rows)]  # Unalike.
        assert read_labelled(save(write(("text", "label"), rows))) == columns(rows)


def test_aligned_files(save):
    for rows in tables("\n"):
        sources, targets = columns([("a first line", "that shows this is text"), *rows])
        paths = save("\n".join(sources).encode(), "en"), save("\n".join(targets).encode(), "de")
        assert read_pairs(*paths) == (sources, targets)


def test_fasttext(save):
    for rows in tables("\n", ["a", "-1", "好"]):
        rows = [("a first line", "a"), *(row for row in rows if not row[0].startswith(", "))]
        content = "\n".join(f"__label__{label} {text}" for text, label in rows).encode()
        assert read_labelled(save(content)) == columns(rows)


def test_class_folders(save, tmp_path):
    for number, rows in enumerate(tables(labels=["a", "b c"])):
        rows = [(f"Title\n{text}", label) for text, label in sorted(rows, key=lambda row: row[1])]
        for index, (text, label) in enumerate(rows):
            save(text.encode(), f"{number}/{label}/{index}.txt")
        assert read_labelled(tmp_path / str(number)) == columns(rows)
