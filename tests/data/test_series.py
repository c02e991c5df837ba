"""A series as people save it gives the same table as a clean one; the rest get a line and cure."""

import gzip
import sys
from pathlib import Path

import numpy as np
import openpyxl
import pandas as pd
import pytest

from keras_attn import read_series

pytestmark = pytest.mark.filterwarnings("ignore:.*(skipped line|left out the columns)")

NAN = np.nan
FILES = Path(__file__).with_name("series")  # Made up, each after the form of a published file.
CLEAN = "day,load,°C\n2024-01-31,1.5,4\n2024-02-01,,5\n2024-02-02,-3,6\n"
TABLE = pd.DataFrame(
    {"load": [1.5, NAN, -3], "°C": [4.0, 5, 6]}, pd.date_range("2024-01-31", periods=3, name="day")
)


@pytest.fixture
def read(tmp_path):
    def reader(content, **options):
        (tmp_path / "data").write_bytes(content.encode() if isinstance(content, str) else content)
        return read_series(tmp_path / "data", **options)

    return reader


def numbered(cells, separator=","):
    """A column `x` of these cells, at steps that follow each other."""
    rows = (f'{step}{separator}"{cell}"\n' for step, cell in enumerate(cells, start=15))
    return f"step{separator}x\n" + "".join(rows)


def counted(times, name="date"):
    """A column `x` that counts from 1, at these times."""
    return f"{name},x\n" + "".join(f"{time},{n}\n" for n, time in enumerate(times, start=1))


def assert_holds(table, **columns):
    assert list(table) == list(columns)
    np.testing.assert_allclose(table.T, list(columns.values()))


@pytest.mark.parametrize(
    ("name", "columns"),
    [
        ("title_line.csv", {"tea": [50, 55, 52], "cake": [20, 22, 25]}),
        ("three_header_lines.csv", {"Close": [10.5, 10.7, 10.6], "Volume": [300, 280, 310]}),
        *(
            pytest.param(name, columns, marks=pytest.mark.filterwarnings("error"))
            for name, columns in {
                "date_and_time.csv": {"load": [1, 2, 3, 4]},
                "date_and_time_newest_first.csv": {"load": [1, 2, 3, 4]},
                "date_in_parts.csv": {"dust": [40, 42, 55, 51]},
                "no_header.csv": {"column 2": [30, 34, 31, 38]},
                "junk_after_the_rows.csv": {"gas": [2.5, 2.7, 2.6]},
                "thousands.csv": {"Price": [987.5, 1198, 1204.5]},
                "question_mark.csv": {"power": [1.5, NAN, 1.7, 1.2], "heater": [0, NAN, 2, 1]},
                "dot_for_missing.csv": {"RATE": [1.5, NAN, 1.7]},
                "weekdays.csv": {"rate": np.arange(10, 20) / 10},
                "series.xlsx": {"sales": [3, 5, 4]},
            }.items()
        ),
    ],
)
def test_the_forms_of_published_files(name, columns):
    assert_holds(read_series(FILES / name), **columns)


def test_a_likely_code_for_a_missing_reading_is_asked_about(read):
    path = FILES / "sentinel.csv"
    with pytest.raises(ValueError, match=r"line 4: 'gas' holds -200.*-200 as missing=.*give none"):
        read_series(path)
    assert read_series(path, missing=-200)["gas"].isna().sum() == 3
    assert read_series(path, missing="none")["gas"].min() == -200
    for cells in ([3.5, -999.9, 7, 5], [650, -200, 2040, -200], [1, 9999, 4], [4, -1, 2, -1]):
        with pytest.raises(ValueError, match=r"line 3: .* likely a code"):
            read(numbered(cells))
    for cells in ([0, 0, 31.5, 0, 30], [-1, 0, -1, 3], [-200, -150, 90], [40, 99, 99, 85, 12]):
        assert_holds(read(numbered(cells)), x=cells)


def test_times_that_run_across_are_refused(read):
    with pytest.raises(ValueError, match="line 1: the times run across"):
        read_series(FILES / "years_across.csv")
    with pytest.raises(ValueError, match="line 1: the times run across"):
        read("YEAR,JAN,FEB,MAR\n1950,1,2,3\n1951,4,5,6\n")


SAME_TABLE = {
    "clean": CLEAN,
    "bom, blank lines, stray separators": CLEAN.replace("\n", ",\r\n\r\n").encode("utf-8-sig"),
    "tabs in utf-16": CLEAN.replace(",", "\t").encode("utf-16"),
    "decimal commas": CLEAN.replace(",", ";").replace(".", ","),
    "sep line": "sep=:\n" + CLEAN.replace(",", ":"),
    "gzip": gzip.compress(CLEAN.encode(), mtime=0),
    "json": TABLE.reset_index().to_json(orient="records", date_format="iso"),
    "parquet": TABLE.to_parquet(),
    "titles": "Report, of 2024\nExported,2024-03-01\n,,\n" + CLEAN,
    "details with numbers": "latitude,longitude,height\n52.5,13.4,38\n\n" + CLEAN,
    "groups over the names": "When,What,\n" + CLEAN,
    "units": CLEAN.replace("°C\n", "°C\nUTC,kW,degrees\n"),
    "totals and a note": CLEAN + "Total,-1.5,15\n\nSource: our meters\n",
    "joined files": CLEAN + CLEAN,
    "pandas's index": TABLE.reset_index().to_csv(),
    "the time last, and shuffled": "load,°C,day\n,5,1/2/24\n-3,6,2/2/24\n1.5,4,31/1/24\n",
}


@pytest.mark.filterwarnings("ignore:.*repeat a time")
@pytest.mark.parametrize("form", SAME_TABLE)
def test_every_ordinary_form_gives_the_same_table(read, form):
    pd.testing.assert_frame_equal(read(SAME_TABLE[form]), TABLE, check_index_type=False)


def test_what_is_skipped_is_reported(read):
    with pytest.warns(UserWarning, match="skipped line 1, 6"):
        read(f"Report\n{CLEAN}Total,-1.5,15\n")
    with pytest.warns(UserWarning, match="left out .* 'town'"):
        assert_holds(read("town,x\nLyon,1\nLyon,2\n"), x=[1, 2])


def test_a_sheets_numbers_are_not_rounded_as_it_shows_them(tmp_path):
    book = openpyxl.Workbook()
    book.active.append(["Read me"])
    sheet = book.create_sheet()
    for row in (["x"], [1.234], [1.567]):
        sheet.append(row)
    sheet["A2"].number_format = "0"
    book.save(tmp_path / "data")
    assert_holds(read_series(tmp_path / "data"), x=[1.234, 1.567])


@pytest.mark.parametrize(
    ("cells", "separator", "values"),
    [
        (["987", "1.234", "1.050"], ";", [987, 1234, 1050]),
        (["0.418", "1.234", "1.050"], ";", [0.418, 1.234, 1.05]),
        (["987", "1.234", "1.050"], ",", [987, 1.234, 1.05]),
        (["987", "1,234"], ",", [987, 1234]),
        (["1,234", "2,345"], ";", [1.234, 2.345]),
        (["1,5", "1,234"], ",", [1.5, 1.234]),
        (["1.234,5", "1.234"], ";", [1234.5, 1234]),
        (["1\u202f234,5", "1\xa0234", "1 234 567"], ";", [1234.5, 1234, 1234567]),
        (["1'234.5", "12,34,567"], ";", [1234.5, 1234567]),
        (
            ["−2", "(2.5)", "2-", "+2", "1.5E+03", "１２", ".5"],
            ",",
            [-2, -2.5, -2, 2, 1500, 12, 0.5],
        ),
        (["$1,200.50", "-$3", "$-4"], ",", [1200.5, -3, -4]),
        (["12 kg", "7 kg"], ",", [12, 7]),
        (["5%", "n/a", "NaN", "-", "#DIV/0!", "NULL"], ",", [5, *[NAN] * 5]),
    ],
)
def test_numbers_as_people_write_them(read, cells, separator, values):
    assert_holds(read(numbered(cells, separator)), x=values)


def test_a_mark_in_doubt_is_settled_by_other_columns_or_the_option(read):
    content = "a;b\n1.234;{}\n2.345;3\n"
    assert_holds(read(content.format("2,5")), a=[1234, 2345], b=[2.5, 3])
    assert_holds(read(content.format("2.5")), a=[1.234, 2.345], b=[2.5, 3])
    with pytest.raises(ValueError, match=r"line 2: '1.234' could have .* decimal="):
        read(content.format("2"))
    assert_holds(read(content.format("2"), decimal=","), a=[1234, 2345], b=[2, 3])


@pytest.mark.parametrize(
    ("cell", "row"),
    [("about 3", 0), ("3 kg", 1), ("inf", 3), ("1e999", 0), ("1.2.3", 1), ("3,5", 3)],
)
def test_an_odd_cell_stops_with_its_line(read, cell, row):
    cells = ["1.5", "2.5", "4.5"]
    cells.insert(row, cell)
    with pytest.raises(ValueError, match=f"line {row + 2}: 'x' holds '{cell}'.*missing="):
        read(numbered(cells))
    assert read(numbered(cells), missing=cell)["x"].isna().sum() == 1


@pytest.mark.parametrize(
    ("times", "first", "after"),
    [
        (["20240203", "20240202", "20240201"], "2024-02-01", "2024-02-04"),
        (["23-01-01", "23-01-02", "23-01-03"], "2023-01-01", "2023-01-04"),
        (["01.01.2024", "02.01.2024", "03.01.2024"], "2024-01-01", "2024-01-04"),
        (["1/11/2024", "1/12/2024", "1/1/2025"], "2024-11-01", "2025-02-01"),
        (["11/1/2024", "12/1/2024", "1/1/2025"], "2024-11-01", "2025-02-01"),
        (["12/30/59", "12/31/59", "1/1/60"], "1959-12-30", "1960-01-02"),
        (
            ['"March 3rd, 2024"', '"March 2nd, 2024"', '"March 1st, 2024"'],
            "2024-03-01",
            "2024-03-04",
        ),
        (["Jan-24", "Feb-24", "Mar-24"], "2024-01-01", "2024-04-01"),
        (["202411", "202412", "202501"], "2024-11-01", "2025-02-01"),
        (["2024-01-31", "2024-02-29", "2024-03-31"], "2024-01-31", "2024-04-30"),
        (["2024-01-15", "2024-02-15", "2024-03-15"], "2024-01-15", "2024-04-15"),
        (["2024Q3", "2024Q4", "2025Q1"], "2024-07-01", "2025-04-01"),
        (["2024-W51", "2024-W52", "2025-W01"], "2024-12-16", "2025-01-06"),
        (["2024-02-29", "2024-03-01", "2024-03-04"], "2024-02-29", "2024-03-05"),
        (["45292", "45293", "45294"], "2024-01-01", "2024-01-04"),
        (["1704067200", "1704067260", "1704067320"], "2024-01-01", "2024-01-01 00:03"),
        (
            [f"13/1/24 {x}" for x in ("11:30 AM", "12:30 PM", "1:30 PM")],
            "2024-01-13 11:30",
            "2024-01-13 14:30",
        ),
        (
            [f"2024-10-27T{x}" for x in ("01:00+02:00", "02:00+02:00", "02:00+01:00")],
            "2024-10-26 23:00Z",
            "2024-10-27 02:00Z",
        ),
        (
            [f"2024-10-{x}" for x in ("26 00:00+02:00", "27 00:00+02:00", "28 00:00+01:00")],
            "2024-10-26",
            "2024-10-29",
        ),
    ],
)
def test_times_are_the_index_oldest_first_and_know_their_step(read, times, first, after):
    table = read(counted(times))
    assert table["x"].tolist() in ([1, 2, 3], [3, 2, 1])
    assert table.index[0] == pd.Timestamp(first)
    assert table.index[-1] + table.index.freq == pd.Timestamp(after)
    is_newest_first = times[0] in ("20240203", '"March 3rd, 2024"')
    assert table["x"].iloc[0] == (3 if is_newest_first else 1)


@pytest.mark.parametrize(
    ("times", "name", "values"),
    [
        (["2024-01-01", "2024-01-02", "2024-01-04"], "date", [1, 2, NAN, 3]),
        (["2024-01", "2024-02", "2024-04"], "month", [1, 2, NAN, 3]),
        (
            ["2024-01-04", "2024-01-05", "2024-01-09"],
            "date",
            [1, 2, NAN, 3],
        ),  # A weekend, a holiday.
        ([f"2024-01-01 {x}" for x in ("0:00:01", "0:09:58", "0:30:02")], "time", [1, 2, NAN, 3]),
        ([51, 52, 2], "week", [1, 2, NAN, 3]),
        ([9, 8, 7], "Week number", [3, 2, 1]),
        ([9, 8, 6], "week", [3, NAN, 2, 1]),
        ([1990, 1995, 2005], "Year", [1, 2, NAN, 3]),
        (["2024,4", "2025,2", "2025,3"], "year,quarter", [1, NAN, 2, 3]),
        (["2024-01-01,24", "2024-01-02,1", "2024-01-02,3"], "date,hour", [1, 2, NAN, 3]),
        ([f"13/01/2024,{x}.00.00" for x in (21, 19, 18)], "Date,Time", [3, 2, NAN, 1]),
    ],
)
def test_a_missing_step_is_a_row_of_nan(read, times, name, values):
    assert_holds(read(counted(times, name)), x=values)


def test_numbered_steps_are_the_index(read):
    assert read(counted([9, 8, 7], "week")).index.tolist() == [7, 8, 9]


def test_a_day_on_which_a_shop_is_always_shut_is_no_gap(read):
    days = pd.date_range("2024-01-01", "2024-01-27")
    assert_holds(read(counted(days[days.day_of_week < 6])), x=range(1, 25))


def test_the_hour_that_comes_twice_when_clocks_go_back_is_one_step(read):
    hours = [*pd.date_range(end="2024-10-27 02:00", periods=200, freq="h"), "2024-10-27 02:00"]
    with pytest.warns(UserWarning, match="their mean"):
        assert read(counted(hours))["x"].tolist()[-2:] == [199, 200.5]


@pytest.mark.parametrize(
    ("content", "columns"),
    [
        ("sales\n1\n\n3\n", {"sales": [1, NAN, 3]}),
        ("sales\n1,5\n7\n2,25\n", {"sales": [1.5, 7, 2.25]}),
        ("a,b\n1,2\n,\n\n5,6\nTotal,8\n", {"a": [1, NAN, 5], "b": [2, NAN, 6]}),
        (" a   b\n1.5 2\n 3  -4\n", {"a": [1.5, 3], "b": [2, -4]}),
        ("4\n2\n3\n", {"column 1": [4, 2, 3]}),
        (",0,1\n0,7,3\n1,5,4\n", {"0": [7, 5], "1": [3, 4]}),
        ("a,b\n,2\n,3\n4,5\n6,\n", {"a": [NAN, NAN, 4, 6], "b": [2, 3, 5, NAN]}),
        ("2024 data\na,b\n4,2\n3,5\n", {"a": [4, 3], "b": [2, 5]}),
    ],
)
def test_without_times_each_row_is_a_step(read, content, columns):
    assert_holds(read(content), **columns)


def test_a_reading_may_have_the_name_of_a_time(read):
    with pytest.warns(UserWarning, match="'time' tells no order"):
        assert_holds(read("time,x\n2.5,1\n0.7,2\n1.9,3\n"), time=[2.5, 0.7, 1.9], x=[1, 2, 3])
    content = "date,T,HR,index\n2024-01-30,20,72,900\n2024-01-31,21,80,950\n"
    assert_holds(read(content), T=[20, 21], HR=[72, 80], index=[900, 950])


def test_the_options_choose_columns_and_settle_dates(read):
    content = "start,end,a,b\n01/02/2024,2024-05-02,1,2\n01/03/2024,2024-05-01,3,4\n"
    assert_holds(read(content, time_column="end", columns=["B"]), b=[4, 2])
    assert_holds(read(content, time_column="none", columns=2), a=[1, 3])
    assert read(content, date_format="%d/%m/%Y").index[1] == pd.Timestamp("2024-03-01")
    with pytest.raises(ValueError, match=r"'c' is not one of its columns: 0: 'start'"):
        read(content, time_column=1, columns="c")


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("", "empty"),
        ("a,b\n", "no rows"),
        ("city\nParis\n", "no rows of numbers"),
        ("a,b\n1,5,2,5\n", "line 2: too many fields"),
        ("date,x,,\n2024-01-01,987,,\n2024-01-02,1,234,\n", "line 3: too many fields"),
        ("a,a\n1,2\n", "two columns are named 'a'"),
        ("a,b\nx,2\n3,4\n5,6\n", "line 2: 'a' holds 'x'"),
        (numbered(["<1", "<1", "<1", "2", "3"]), "line 2: 'x' holds '<1'"),
        (counted(["2024-01-30", "2024-01-31", "1 Fbr"]), "line 4"),
        ("date,note\n2024-01-01,a\n", "no column .* holds readings"),
        (
            counted(["2024-01-01,A", "2024-01-01,B"], "date,shop"),
            "line 3: .*'shop' tells the rows",
        ),
        (counted(["1,7", "2,7", "1,8", "2,8"], "week,shop"), "line 4: .*'shop' tells the rows"),
        (counted(["2024-01-01", "2024-01-02", "2024-01-02"]), "line 4: .*second row. Keep one"),
        (counted(["2024-01-30", "2024-02-31", "2024-02-01"]), "line 3: 'date' holds '2024-02-31'"),
        (counted(["2024-01-30", "", "2024-02-01"]), "line 3: 'date' holds ''"),
        (counted(["2024-01-01", "2024-01-02", "2204-01-03"]), "line 4: .*not evenly spaced"),
        (counted([0, 1, 1.5, 4.2, 4.9], "time"), "not evenly spaced.*time_column="),
        (
            counted(["01/02/2024", "01/03/2024"]),
            "line 2: .*01 February 2024 or 02 January.*date_format=",
        ),
        (counted(["1. Mai 2024", "2. Mai 2024"]), "line 2: .*no time that we know"),
    ],
)
def test_what_cannot_be_read_with_confidence_is_refused(read, content, message):
    with pytest.raises(ValueError, match=message):
        read(content)


def test_the_options_also_settle_packed_dates_and_may_name_an_empty_column(read):
    assert_holds(read(counted([240130, 240131, 240201]), date_format="%y%m%d"), x=[1, 2, 3])
    assert_holds(read("a,b\n,1\n,2\n", columns=["b", "a", "b"]), b=[1, 2], a=[NAN, NAN])


def test_without_pandas_the_extra_is_named(read, monkeypatch):
    monkeypatch.setitem(sys.modules, "pandas", None)
    with pytest.raises(ImportError, match=r"keras-attn\[examples\]"):
        read(CLEAN)
