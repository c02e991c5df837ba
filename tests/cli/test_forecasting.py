"""Cutting a series into windows, and the simple forecasts."""

import numpy as np
import pytest

from keras_attn.cli.forecasting import (
    Windows,
    cut_windows,
    errors,
    find_season,
    linear_model,
    repeat_season,
)

NAN = np.nan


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
