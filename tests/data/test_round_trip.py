"""Arbitrary Unicode rows come back from each form as they went in."""

import csv
import gzip
import io
import json
import tempfile
import unicodedata
from functools import partial
from pathlib import Path

import openpyxl
import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from keras_attn.data.readers import read_labelled, read_pairs

pytestmark = pytest.mark.filterwarnings("ignore:.*(lists of labels|single quotes)")
seeded = settings(
    max_examples=20,
    derandomize=True,
    database=None,
    deadline=None,
    suppress_health_check=list(HealthCheck),
)


def cells(without=""):
    """Any text but what readers remove by design: outer space, CR, NUL, BOM, no-break space."""
    awkward = [c for c in '"""\',;\t\n \\{#\x85\u2028' if c not in without]
    anything = st.characters(codec="utf-8", exclude_characters="\r\0\ufeff\xa0" + without)
    text = st.lists(st.sampled_from(awkward) | anything, min_size=1, max_size=12).map("".join)
    return text.map(lambda cell: unicodedata.normalize("NFC", cell).strip() or "x")


def rows_of(first, second):
    return st.lists(st.tuples(first, second), min_size=1, max_size=6)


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


def read_back(reader, *contents):
    with tempfile.TemporaryDirectory() as folder:
        paths = [Path(folder, str(index)) for index in range(len(contents))]
        for path, content in zip(paths, contents, strict=True):
            path.write_bytes(content)
        return reader(*paths)


@pytest.mark.parametrize("form", FORMS)
@seeded
@given(data=st.data())
def test_tables(form, data):
    write, impossible = FORMS[form]
    rows = data.draw(rows_of(cells(impossible), cells(impossible)))
    assert read_back(read_pairs, write(("source", "target"), rows)) == columns(rows)
    rows = [(text, f"{number}:{label}") for number, (text, label) in enumerate(rows)]  # Unalike.
    assert read_back(read_labelled, write(("text", "label"), rows)) == columns(rows)


@seeded
@given(rows_of(cells("\n"), cells("\n")))
def test_aligned_files(rows):
    rows = [("a first line", "that shows this is text"), *rows]
    files = ("\n".join(column).encode() for column in columns(rows))
    assert read_back(read_pairs, *files) == columns(rows)


@seeded
@given(rows_of(cells("\n"), st.sampled_from(["a", "-1", "好"])))
def test_fasttext(rows):
    rows = [("a first line", "a"), *(row for row in rows if not row[0].startswith(", "))]
    content = "\n".join(f"__label__{label} {text}" for text, label in rows).encode()
    assert read_back(read_labelled, content) == columns(rows)


@seeded
@given(rows_of(cells(), st.sampled_from(["a", "b c"])))
def test_class_folders(rows):
    rows = [(f"Title\n{text}", label) for text, label in sorted(rows, key=lambda row: row[1])]
    with tempfile.TemporaryDirectory() as folder:
        for index, (text, label) in enumerate(rows):
            Path(folder, label).mkdir(exist_ok=True)
            Path(folder, label, f"{index}.txt").write_bytes(text.encode())
        assert read_labelled(folder) == columns(rows)
