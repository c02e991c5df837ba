"""Reading a time series, cutting it into windows, and the simple forecasts."""

import numpy as np
import pytest

from keras_attn.data.series import read_series
from keras_attn.data.windows import (
    Windows,
    cut_windows,
    errors,
    find_season,
    linear_model,
    repeat_season,
)

NAN = np.nan
CLEAN = "day,load,°C\n2024-01-31,1.5,4\n2024-02-01,,5\n2024-02-02,-3,6\n"


def read(tmp_path, text, encoding="utf-8"):
    (tmp_path / "series.csv").write_bytes(text.encode(encoding))
    return read_series(tmp_path / "series.csv")


@pytest.mark.filterwarnings("error::UserWarning")
@pytest.mark.parametrize(
    ("text", "encoding"),
    [
        (CLEAN, "utf-8"),
        (CLEAN.replace("\n", ",\r\n\r\n"), "utf-8-sig"),
        (CLEAN.replace(",", "\t"), "utf-16"),
        (CLEAN.replace(",", ";").replace(".", ","), "utf-8"),
        ("day,load,°C\n2024-02-02,-3,6\n2024-02-01,n/a,5\n2024-01-31,1.5,4\n", "utf-8"),
        ("load,°C,when\n-3,6,01/02/2024\n,5,31/01/2024\n1.5,4,30/01/2024\n", "utf-8"),
        ("when,load,°C\n01/31/2024,1.5,4\n02/01/2024,,5\n02/02/2024,-3,6\n", "utf-8"),
        (",load,°C\n0,1.5,4\n1,,5\n2,-3,6\n", "utf-8"),
        ('load, "°C"\n1.5, 4\n , 5\n-3, 6\n,\n', "utf-8"),
    ],
)
def test_a_file_as_people_save_it_gives_the_same_table(tmp_path, text, encoding):
    table = read(tmp_path, text, encoding)
    assert list(table) == ["load", "°C"]
    np.testing.assert_array_equal(table, [[1.5, 4], [NAN, 5], [-3, 6]])


def test_a_blank_line_of_a_single_column_is_an_empty_cell(tmp_path):
    np.testing.assert_array_equal(read(tmp_path, "sales\n1\n\n3\n"), [[1], [NAN], [3]])


@pytest.mark.parametrize("cell", ["12 kg", "inf", "#DIV/0!", '"1,234"'])
def test_a_column_that_is_not_all_numbers_is_named_with_the_line(tmp_path, cell):
    with pytest.warns(UserWarning, match="'load' is left out: line 3 holds"):
        assert list(read(tmp_path, CLEAN.replace(",,", f",{cell},"))) == ["°C"]


def test_a_missing_row_is_reported(tmp_path):
    with pytest.warns(UserWarning, match="1 of the times .* line 5"):
        read(tmp_path, CLEAN + "2024-02-09,1,1\n")


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("", "no table"),
        (",,\n", "no rows"),
        ("a,b\n", "no rows"),
        ("a,b\n1,5,2,5\n", "Expected 2 fields in line 2"),
        ("a,a\n1,2\n", "two columns are named 'a'"),
        ("1.5,4\n2.5,5\n", "line 1: this is a row of data"),
        ("city\nParis\n", "In 'city', line 2 holds 'Paris'"),
        (CLEAN + "Total,-1.5,15\n", "line 5: 'day' holds 'Total'"),
    ],
)
def test_what_cannot_be_read_is_refused_with_the_cause(tmp_path, text, message):
    with pytest.raises(ValueError, match=message):
        read(tmp_path, text)


def test_a_window_looks_back_before_its_part_but_its_future_lies_inside():
    past, future = cut_windows(np.array([[0, 1, 2, 3, 4, NAN, NAN]]).T, 3, steps=2, horizon=2)
    np.testing.assert_array_equal(past, [[1, 2], [2, 3]])
    np.testing.assert_array_equal(future, [[3, 4], [4, NAN]])


@pytest.mark.parametrize("season", [7, 12, 24])
@pytest.mark.parametrize("noise", [0, 0.3])
def test_the_season_is_found(season, noise):
    wave = np.sin(2 * np.pi * np.arange(2000) / season)
    series = wave + np.random.default_rng(0).normal(0, noise, 2000)
    series[::11] = NAN
    assert find_season(series[:, None], 200) == season


@pytest.mark.parametrize("seed", range(5))
def test_a_short_series_is_not_given_a_multiple_of_its_season(seed):
    series = np.arange(200) % 7 + np.random.default_rng(seed).normal(0, 0.2, 200)
    assert find_season(series[:, None], 100) == 7


def test_a_trend_has_no_season_and_nor_has_noise():
    assert find_season(np.random.default_rng(0).normal(size=(500, 1)), 150) == 1
    assert find_season(np.arange(100.0)[:, None], 30) == 1


def test_the_last_season_repeats_with_the_mean_in_an_empty_cell():
    np.testing.assert_array_equal(repeat_season(np.array([[1, 2, NAN, 6]]), 2, 3), [[3, 6, 3]])


def test_the_linear_model_continues_a_line_though_half_the_future_is_empty():
    lines = np.random.default_rng(0).normal(size=(4000, 1)) * np.arange(4)
    lines[::2, 3] = NAN
    forecast = linear_model(Windows(lines[:, :3], lines[:, 3:]))
    np.testing.assert_allclose(forecast(np.array([[10.0, 11, 12]])), [[13]], atol=0.1)


def test_the_error_is_the_mean_over_the_known_cells():
    series = np.array([[9, 1, NAN], [9, 2, 4], [9, NAN, NAN]]).T
    zeros = {"zeros": lambda past: np.zeros((len(past), 2))}
    assert errors(zeros, series, 1, 1, 2) == {"zeros": (1 + 4 + 16) / 3}
