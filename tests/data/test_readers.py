"""Ordinary files give the same rows as a clean one; the rest get the file, line and cure."""

import csv
import datetime
import gzip
import json
import sys
import zipfile

import openpyxl
import pandas as pd
import pytest

from keras_attn.data.readers import read_labelled, read_pairs
from keras_attn.data.reading import files

TEXTS = ["very good, truly", "bad film", "fine work"]
LABELS = ["pos", "neg", "pos"]
RECORDS = [{"label": label, "text": text} for text, label in zip(TEXTS, LABELS, strict=True)]
CLEAN = 'text,label\n"very good, truly",pos\nbad film,neg\nfine work,pos\n'


@pytest.fixture
def save(tmp_path):
    def write(content, name="data"):
        path = tmp_path / name
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(content if isinstance(content, bytes) else content.encode())
        return path

    return write


@pytest.fixture
def save_book(tmp_path):
    def write(formats=None, **sheets):
        book = openpyxl.Workbook()
        for title, rows in sheets.items():
            sheet = book.create_sheet(title)
            for row in rows:
                sheet.append(row)
        for cell, number_format in (formats or {}).items():
            sheet[cell].number_format = number_format
        book.save(tmp_path / "data")
        return tmp_path / "data"

    return write


def table(header, row, separator=","):
    texts = [f'"{text}"' if separator in text else text for text in TEXTS]
    rows = [row.format(i=i, t=texts[i], l=LABELS[i]) for i in range(3)]
    return "\n".join([header, *rows] if header else rows)


SAME_ROWS = {
    "clean": CLEAN,
    "crlf": CLEAN.replace("\n", "\r\n"),
    "cr": CLEAN.replace("\n", "\r"),
    "bom": CLEAN.encode("utf-8-sig"),
    "utf-16": CLEAN.encode("utf-16"),
    "gzip": gzip.compress(CLEAN.encode(), mtime=0),
    "nul padding": CLEAN.replace("film", "film\0\0"),
    "semicolons": table("text;label", "{t};{l}", ";"),
    "tabs": table("text\tlabel", "{t}\t{l}", "\t"),
    "tabs, quoted by Excel": table("text\tlabel", "{t}\t{l}"),
    "tabs, all quoted": table('"text"\t"label"', '"{t}"\t"{l}"', "\t"),
    "bars": table("text|label", "{t}|{l}", "|"),
    "fenced": f"```csv\n{CLEAN}```\n",
    "sep line": table("sep=|\ntext|label", "{t}|{l}", "|"),
    "spaces": table(" LABEL , Text", "{l} , {t}"),
    "synonyms": table("Category,Review Text", "{l},{t}"),
    "own name beats synonym": table("review,text,label", "x,{t},{l}"),
    "pandas index": table(",text,label", "{i},{t},{l}"),
    "title": "Film reviews\n,\n" + CLEAN,
    "empty rows": CLEAN.replace("bad", "\n  \n,\nbad") + ",\n\n",
    "trailing separators": table("text,label", "{t},{l},"),
    "no header": table("", "{t},{l}"),
    "no header, label first": table("", "{l}\t{t}", "\t"),
    "no header, index": table("", "{i};{t};{l}", ";"),
    "json lines": table("", '{{"id": {i}, "Label": "{l}", "text": "{t}", "x": [1]}}', "\t"),
    "json array": json.dumps(RECORDS),
    "json array, indented": json.dumps(RECORDS, indent="\t"),
    "json array, fenced": f"```json\n{json.dumps(RECORDS)}\n```",
    "json array, nul": json.dumps(RECORDS).replace("film", r"film\u0000"),
    "parquet": pd.DataFrame(RECORDS).to_parquet(),
    "utf-32": CLEAN.encode("utf-32"),
    "fasttext": table("", "__label__{l} {t}", "\t"),
    "fasttext, label last": table("", "{t} __label__{l}", "\t"),
}


@pytest.mark.parametrize("form", SAME_ROWS)
def test_every_ordinary_form_gives_the_same_rows(save, form):
    assert read_labelled(save(SAME_ROWS[form], "misleading.xlsx")) == (TEXTS, LABELS)


@pytest.mark.parametrize(
    ("content", "texts"),
    [
        ("text,label\nNA,a\nnull,b\n1.50,a\n", ["NA", "null", "1.50"]),
        ('{"text": 1.50, "label": 1}\n{"text": "x\\ud83d", "label": 2}', ["1.50", "x\ufffd"]),
        ('text,label\r\n"one\r\n\r\ntwo ""2""",a\r\n', ['one\n\ntwo "2"']),
        ("text,label\na\x85b\u2028c,a\n", ["a\x85b\u2028c"]),
        ("text,label\ncafe\u0301\xa0noir,a\n", ["caf\xe9 noir"]),
        ('text\tlabel\n"Hi" he said\ta\n5" nail\tb\n', ['"Hi" he said', '5" nail']),
        ('text\tlabel\n"never shut\ta\nplain\tb\n', ['"never shut', "plain"]),
        ('text\tlabel\n"open\tx\nb\ty\nshut"\tx\n', ['"open', "b", 'shut"']),
        ("label,text,\nx,a,first\ny,b,second\n", ["a", "b"]),
        ('text\tlabel\n"Stop!"\ta\nplain\tb\n', ['"Stop!"', "plain"]),
        ('text\tlabel\n"a\nb"\ta\n"c\td"\tb\n"""e"""\ta\n', ["a\nb", "c\td", '"e"']),
        ('{"a": 1}\tx\n{"a": 2}\tx\n', ['{"a": 1}', '{"a": 2}']),
        (
            "is the town far,question\nthe town is far,comment\nis it near us,question",
            ["is the town far", "the town is far", "is it near us"],
        ),
        (
            "is it so very far,question\nit is so very far,fact",
            ["is it so very far", "it is so very far"],
        ),
    ],
)
def test_cells_stay_what_they_are(save, content, texts):
    assert read_labelled(save(content))[0] == texts


@pytest.mark.parametrize(
    ("text", "encoding"),
    [
        ("très bien", "windows-1252"),  # These bytes are also valid GBK.
        ("Größe", "windows-1252"),
        ("La qualità è ottima però costa di più", "windows-1252"),
        ("“café” 5 €", "windows-1252"),
        ("很好吃", "gb18030"),
        ("我的iPhone坏了", "gb18030"),
        ("這個東西很好吃，我們下次再來", "gb18030"),
        ("오늘은 날씨가 정말 좋습니다", "cp949"),
        ("注文した商品が予定より早く届いたので、大変満足しています。", "cp932"),
        ("очень хороший фильм", "windows-1251"),
        ("très 好", "utf-16-le"),
        ("très 好", "utf-16-be"),
    ],
)
def test_a_guessed_encoding_is_right_and_reported(save, text, encoding):
    path = save(f"text,label\n{text},a\n".encode(encoding))
    with pytest.warns(UserWarning, match=f"read as {encoding}.*encoding=") as caught:
        assert read_labelled(path) == ([text], ["a"])
    assert caught[0].filename == __file__


@pytest.mark.parametrize(
    ("others", "strays"),
    [(["café"], 1), (["很好吃", "очень хороший"], 1), (["très bien", "déjà vu", "Größe"], 9)],
)
def test_utf8_with_stray_bytes_is_refused_and_not_garbled(save, others, strays):
    content = "".join(f"{text},a\n" for text in ["text,label\nplain", *others]).encode()
    with pytest.raises(ValueError, match=f"line {len(others) + 3}: this is not UTF-8"):
        read_labelled(save(content + b"it\x92s good,b\n" * strays))


def test_a_named_encoding_overrides_the_guess(save):
    path = save("text,label\nда,a\n".encode("cp1251"))
    assert read_labelled(path, encoding="cp1251") == (["да"], ["a"])
    with pytest.raises(ValueError, match="line 2: this is not UTF-8"):
        read_labelled(path, encoding="utf-8")
    with pytest.raises(ValueError, match="Received: 'klingon'"):
        read_labelled(path, encoding="klingon")


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (b"", "empty"),
        (" \n\n", "empty"),
        ("text,label\n", "no rows"),
        ("text,label\na,\n", "every row lacks"),
        (bytes(range(256)) * 4, "binary"),
        (b"%PDF-1.7\n%\xe2\xe3\xcf\xd3\n", "binary"),
        (b"PK\x03\x04 cut short", "damaged workbook"),
        (gzip.compress(CLEAN.encode(), mtime=0)[:-12], "compressed data is damaged"),
        ('text,label\n"a\nb",x\nwell, yes,y\n', "line 4: too many fields: 3 .* 2 .*quotes"),
        ("text,label,\nwell, yes,y,\n", "line 2: too many fields"),
        ("text,label,notes\na,x,\nwell, yes,y,\n", "line 3: too many fields"),
        ("good film,a\nbad film,a\nwell, yes,b\n", "line 3: too many fields"),
        ('text,label\na,x\n"open,y\nb,x\n', "line 3: a cell opens with a quote.*quote="),
        ("review,comment,label\na,b,c\n", "line 1: several columns .*'comment'.*text_column="),
        ("text,label,label\na,b,c\n", "line 1: several columns .*label_column="),
        ("id,text\n1,a\n2,b\n", "line 1: found no label column"),
        ("textID,text\nf3,a\n9c,b\n", "line 1: found no label column"),
        ("just a line\nand another\n", "found no label column"),
        ("ab,cd\nef,gh\n", "cannot tell which column"),
        ("good film@a\nbad, dull film@b\n", "every line has one @.*separator="),
        ("good film:a\nbad film:b\n", "no label column.*separator="),
        ("text,label\n'well, yes',a\n", "too many fields.*quote="),
        ("text,label,,\na,x,,\nwell, yes,y,\n", "line 3: too many fields"),
        ("Ann\tB-PER\nsings\tO\n\nBob\tB-PER\nhums\tO\n", "token tagging"),
        ("Dogs NNS\nbark VBP\n\n" * 3, "token tagging"),
        (b"PAR1\x15 cut short", "Parquet file is damaged"),
        ("a, b;x\nc, d;x\n", "comma or a semicolon.*sep="),
        ('{"text": "a", "label": "x"}\n{"text": "b"\n', "line 2: .* not one whole JSON object"),
        ('[{"text": "a", "label": "x"},\n{"text"', "line 2: .* not one whole JSON array"),
        ('[{"text": "a", "label": "x"}, 7]', "record 2: '7' is not a JSON object"),
        ('{"text": "a", "label": ["x", "y"]}', "line 1: 'label' holds several values"),
        ("__label__a x\n__label__a __label__b y\n", "line 2: 'label' holds several values"),
        ("__label__a,good film\n", "line 1: a separator follows the label"),
    ],
    ids=lambda value: value if isinstance(value, str) else "bytes",
)
def test_refusals_name_the_file_and_the_cause(save, content, message):
    path = save(content)
    with pytest.raises(ValueError, match=message) as caught:
        read_labelled(path)
    assert str(caught.value).startswith(str(path))


@pytest.mark.parametrize(
    ("content", "message", "labels"),
    [
        ("text,label\na,x\n,x\nb\nc,y\n", r"skipped 2 rows .*\(line 3, 4\)", ["x", "y"]),
        ('{"text": "a", "label": 1}\n{"text": null, "label": 2}', r"1 row .*\(line 2\)", ["1"]),
        (",text,1\n0,a,x\n1,b,y\n", "'1' is taken", ["x", "y"]),
        ("Satz,Art\nsehr gut,a\nso gut,a\nnie gut,b\nmies,b\n", "1 is read as a header", [*"aabb"]),
        ("text\tlabel\na\tx\nb\ty\nc\tx,y\n", "lists of labels: 'x,y'", ["x", "y", "x,y"]),
        ("text,label\n'a',x\n'b',y\n", "single quotes.*quote=", ["x", "y"]),
        ('[{"text": "a", "label": 1}, {"text": "b"}]', r"1 row .*\(record 2\)", ["1"]),
        ("text,stars\na,1\nb,5\n", "'stars' is taken", ["1", "5"]),
        ("text,label\na,x\n\ufefftext,label\nb,y\n", "repeated.* line 3", ["x", "y"]),
        ("Made,today\ntext,label\na,x\n", "line 2 is the header", ["x"]),
        ("text,label\na,x\nb,y,\n", "stray separator at line 3", ["x", "y"]),
        ("good film,x\nbad film,y\n", "no header, so line 1 is read as", ["x", "y"]),
        ('text\tlabel\n"a ""b"""\tx\n"c" d\ty\n"e" f\tx\n', "line 2 .* line 3", ["x", "y", "x"]),
    ],
)
def test_doubts_are_reported(save, content, message, labels):
    with pytest.warns(UserWarning, match=message):
        assert read_labelled(save(content))[1] == labels


@pytest.mark.parametrize(
    ("content", "options", "texts"),
    [
        ('text@label\n"Hi", he said@x\nno@y', {"separator": "@"}, ['"Hi", he said', "no"]),
        ('text|||label\n"a|||b"|||x\nc|d|||y', {"separator": "|||"}, ["a|||b", "c|d"]),
        ("text\tlabel\na, b\tx\nc\ty", {"separator": r"\t"}, ["a, b", "c"]),
        ("'text','label'\n'it''s, so','x'\nb,y", {"quote": "'"}, ["it's, so", "b"]),
        ('text,label\n"Hi" he said,x\n"b,y', {"quote": "none"}, ['"Hi" he said', '"b']),
        ('text\tlabel\n"a"\tx\nb\ty\nc\tx', {"quote": '"'}, ["a", "b", "c"]),
    ],
)
def test_a_named_separator_or_quote(save, content, options, texts):
    assert read_labelled(save(content), **options)[0] == texts


@pytest.mark.parametrize(
    "option", [{"separator": ""}, {"separator": '"'}, {"separator": 1}, {"quote": "<>"}]
)
def test_an_impossible_separator_or_quote_is_refused(save, option):
    with pytest.raises(ValueError, match=f"{next(iter(option))} must be"):
        read_labelled(save(CLEAN), **option)


def test_an_old_export_with_a_strange_header_a_spill_and_a_line_of_utf8_by_chance(save):
    rows = ["yes,a fine café,,", "no,not worth £5,,"] * 3 + ["no,cold, wet,", "yes,Ã© is odd,,"]
    with pytest.warns(UserWarning, match="windows-1252|as a header|joined a text") as caught:
        texts, labels = read_labelled(save("\n".join(["c1,c2,,", *rows]).encode("cp1252")))
    assert len(caught) == 3
    assert texts == ["a fine café", "not worth £5"] * 3 + ["cold, wet", "Ã© is odd"]
    assert labels == ["yes", "no"] * 3 + ["no", "yes"]


def test_a_text_that_spills_into_unnamed_columns_is_whole(save):
    content = 'label,text,,\nbad,looked great, but broke,\ngood,fine,,\nbad,a 5" nail, bent,twice\n'
    with pytest.warns(UserWarning, match="joined a text .* line 2, 4"):
        texts, _ = read_labelled(save(content))
    assert texts == ["looked great, but broke", "fine", 'a 5" nail, bent,twice']


@pytest.mark.parametrize(
    ("usual", "other"),
    [("good", "Good"), ("1", "1.0"), ("so so", "so  so"), ("Top up", "top_up"), ("ok", "ＯＫ.")],
)
def test_labels_that_look_alike_are_one_class_with_its_commonest_spelling(save, usual, other):
    with pytest.warns(UserWarning, match="one class"):
        _, labels = read_labelled(save(f"text,label\na,{other}\nb,{usual}\nc,{usual}\nd,x\n"))
    assert labels == [usual] * 3 + ["x"]


def test_labels_that_differ_in_meaning_stay_apart(save):
    labels = ["1 2", "12", "1.5", "1.05", "1.000", "1", "-1", "C", "C#", "C++", "_", "."]
    assert read_labelled(save("text,label\n" + "".join(f"a,{x}\n" for x in labels)))[1] == labels


def test_words_grouped_by_class_are_not_token_tagging(save):
    content = "red\tA\nblue\tA\n\none\tB\ntwo\tB\n\ncat\tC\ndog\tC\n"
    assert read_labelled(save(content))[1] == [*"AABBCC"]


def test_parquet_without_its_library_names_it(save, monkeypatch):
    monkeypatch.setitem(sys.modules, "pyarrow", None)
    with pytest.raises(ImportError, match=r"keras-attn\[parquet\]"):
        read_labelled(save(SAME_ROWS["parquet"]))


def test_chosen_columns_settle_doubt(save):
    path = save("Kurz Satz,text,Art,label\na,b,c,d\n")
    assert read_labelled(path, text_column="kurz_satz", label_column=2) == (["a"], ["c"])
    assert read_labelled(path, label_column="Art") == (["b"], ["c"])
    with pytest.raises(ValueError, match=r"line 1: 'Typ' .*2: 'Art'.*label_column="):
        read_labelled(path, label_column="Typ")
    with pytest.raises(ValueError, match="not one column of its own"):
        read_labelled(path, text_column=1, label_column="text")
    with pytest.raises(ValueError, match="Received: -1"):
        read_labelled(path, text_column=-1)
    headerless = save("x,ab,cd\nx,ef,gh\n")
    assert read_labelled(headerless, text_column=2, label_column=0) == (["cd", "gh"], ["x", "x"])


def test_a_workbook_gives_cells_as_shown_from_the_sheet_with_the_data(save_book):
    values = [1.5, 7, 0.1 + 0.2, True, datetime.date(2021, 3, 5), "NA"]
    rows = [["Title"], [], [None, "label", "text"], *([None, 2.0, v, "note"] for v in values)]
    path = save_book({"C4": "0.00", "C5": "000"}, notes=[["Read me"]], data=rows)
    assert read_labelled(path) == (["1.50", "007", "0.3", "TRUE", "2021-03-05", "NA"], ["2"] * 6)


def test_a_workbook_with_two_tables_is_refused(save_book):
    rows = [["text", "label"], ["a", "x"]]
    with pytest.raises(ValueError, match=r"\['train', 'test'\]"):
        read_labelled(save_book(train=rows, test=rows))


def test_a_folder_for_each_class(save, tmp_path):
    save("two\r\nlines\r\n", "train/pos/deeper/1.txt")
    save("café".encode("cp1252"), "train/neg/1.txt")
    save("not a text", "train/README.txt")
    save(b"\0\0\1", "train/neg/.DS_Store")
    with pytest.warns(UserWarning, match="1.txt as windows-1252"):
        assert read_labelled(tmp_path / "train") == (["café", "two\nlines"], ["neg", "pos"])
    with pytest.raises(ValueError, match="splits, not classes"):
        read_labelled(tmp_path)
    with pytest.raises(ValueError, match="no class folders"):
        read_labelled(tmp_path / "train" / "neg")
    with pytest.raises(FileNotFoundError, match="no such file"):
        read_labelled(tmp_path / "absent")


@pytest.mark.parametrize(
    "content",
    [
        "target,source\nJa.,Yes.\nNein.,No.\n",
        "English;German\nYes.;Ja.\nNo.;Nein.\n",
        "id\tsrc\ttgt\n1\tYes.\tJa.\n2\tNo.\tNein.\n",
        '{"translation": {"en": "Yes.", "de": "Ja."}}\n'
        '{"translation": {"de": "Nein.", "en": "No."}}',
    ],
)
def test_pairs_by_name(save, content):
    assert read_pairs(save(content)) == (["Yes.", "No."], ["Ja.", "Nein."])


def test_pairs_without_a_header_keep_their_first_row_and_drop_credits(save):
    with pytest.warns(UserWarning, match="source 'It.', target 'Es.'"):
        assert read_pairs(save("It.\tEs.\tCC-BY a\nNo.\tNein.\tCC-BY b\n")) == (
            ["It.", "No."],
            ["Es.", "Nein."],
        )


def test_three_languages_need_a_choice(save):
    path = save("en,de,fr\nYes,Ja,Oui\n")
    with pytest.raises(ValueError, match="source_column="):
        read_pairs(path)
    assert read_pairs(path, source_column="fr", target_column="en") == (["Oui"], ["Yes"])


def test_aligned_files_stay_aligned(save):
    sources = save('"a,\tb\u2028c\n\nd\x85e\n\n\n', "en")
    targets = save(gzip.compress(b"A\r\nB\r\nD"), "de")
    with pytest.warns(UserWarning, match=r"skipped 1 row .*\(line 2\)"):
        assert read_pairs(sources, targets) == (['"a,\tb\u2028c', "d\x85e"], ["A", "D"])
    with pytest.raises(ValueError, match=r"one has 1 lines but .*de has 3"):
        read_pairs(save("a\n", "one"), targets)


def test_a_row_as_long_as_a_book_is_read_and_the_limit_of_csv_stays(save):
    book = "word " * 200_000 + "end"
    limit = csv.field_size_limit()
    assert read_labelled(save(f'text,label\n"{book}",a\n')) == ([book], ["a"])
    assert csv.field_size_limit() == limit < len(book)


@pytest.mark.parametrize("piece", ["a" * 100, "a" * 99 + "\n"], ids=["line", "cell"])
def test_a_huge_row_is_refused(save, piece, monkeypatch):
    monkeypatch.setattr(files, "MAX_ROW_CHARACTERS", 500)
    with pytest.raises(ValueError, match="line 2: a row is longer than the limit of 5,000,000"):
        read_labelled(save('text,label\n"' + piece * 6))


def test_a_huge_cell_is_refused_before_its_workbook_is_loaded(save, monkeypatch):
    with zipfile.ZipFile(path := save(b""), "w") as archive:  # openpyxl would call it damaged.
        archive.writestr("xl/sharedStrings.xml", f"<t>{'a' * 900}</t>")
    monkeypatch.setattr(files, "MAX_ROW_CHARACTERS", 100)
    with pytest.raises(ValueError, match="a row is longer than the limit"):
        read_labelled(path)


def test_an_array_on_one_line_may_be_longer_than_a_row(save, monkeypatch):
    monkeypatch.setattr(files, "MAX_ROW_CHARACTERS", 500)
    record = {"text": "a" * 200, "label": "x"}
    assert read_labelled(save(json.dumps([record] * 3)))[1] == ["x"] * 3
    with pytest.raises(ValueError, match="record 2: a row is longer than the limit"):
        read_labelled(save(json.dumps([record, {"text": "a" * 600, "label": "x"}])))


@pytest.mark.parametrize("separator", ",\t")
def test_too_many_columns_are_refused(save, separator):
    content = f"text{separator}label\n" + f"a{separator * 30_000}b\n" * 3
    with pytest.raises(ValueError, match="line 2: there are more columns than the limit of 20,000"):
        read_labelled(save(content))


@pytest.mark.parametrize("form", ["plain", "gzip", "xlsx", "parquet"])
def test_too_large_a_file_is_refused_however_well_it_is_packed(save, save_book, monkeypatch, form):
    rows = [["text", "label"], *([f"{'a' * 5000}{n}", "x"] for n in range(10))]
    plain = "\n".join(map(",".join, rows)).encode()
    parquet = pd.DataFrame(rows[1:], columns=rows[0]).to_parquet(compression="gzip")
    packed = {"plain": plain, "gzip": gzip.compress(plain), "parquet": parquet}
    path = save_book(data=rows) if form == "xlsx" else save(packed[form])
    assert len(read_labelled(path)[0]) == 10
    monkeypatch.setattr(files, "MAX_FILE_BYTES", 40_000)
    with pytest.raises(ValueError, match="more than the limit"):
        read_labelled(path)
