"""`MirroredStrategy` on two logical devices, which only a new process can set up."""

import json

import pytest
from distributed import assert_equals_one_device
from new_process import lines, run_steps, table


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("devices")
    rows = [(f"第{i}次。{word}！", word) for i in range(100) for word in ("好吃", "太慢")]
    table(folder / "train.csv", [("text", "label"), *rows])
    table(folder / "test.csv", [("id", "text"), (1, "太慢！"), (2, ""), (3, "好吃\n好吃")])
    flags = "--model hierarchical --train train.csv --test test.csv --epochs 4 --out classify"
    calls = [["two_devices"], ["save_time"], ["train_small_models", "translator", "classifier"]]
    calls += [["draw_on_each_replica"], ["no_export"], ["example", "classify.py", *flags.split()]]
    assert "Training on 2 devices with MirroredStrategy" in run_steps(folder, *calls)
    assert "<article" in (folder / "classify" / "attention.html").read_text("utf-8")
    return folder


@pytest.mark.parametrize("kind", ["translator", "classifier"])
def test_two_devices_equal_one(folder, kind):
    assert_equals_one_device(folder, kind)


def test_each_device_draws_its_own_random_numbers(folder):
    assert json.loads((folder / "variance.json").read_text()) > 1e-5


def test_a_file_without_labels_gets_a_line_for_each_record_and_no_score(folder):
    predictions = lines(folder / "classify" / "predictions.txt")
    assert (len(predictions), predictions[0], predictions[2]) == (3, "太慢", "好吃")
    assert not any(line.startswith("accuracy") for line in lines(folder / "classify.txt"))
