"""`MultiWorkerMirroredStrategy`, on two processes that share no folder.

A worker listens on every interface, so they run in a network namespace with only loopback.
"""

import json
import shutil
import subprocess
import sys
from pathlib import Path
from signal import Signals

import keras
import pytest
import tensorflow as tf
from distributed import assert_equals_one_device
from new_process import WORKER_SCRIPT, lines, steps, table

ISOLATED = ["unshare", "--map-root-user", "--net"]
LAUNCHER = Path(__file__).with_name("launch_job.py")
ROWS = [(f"{word} {i}", word) for i in range(30) for word in ("good", "bad")]


def launch(folder, *calls):
    """The workers' exit codes, and what they logged."""
    command = [*ISOLATED, sys.executable, LAUNCHER, folder, "2", WORKER_SCRIPT, *steps(*calls)]
    done = subprocess.run(command, capture_output=True, text=True)
    logs = [path.read_text("utf-8", "replace") for path in sorted(folder.glob("*.log"))]
    assert done.returncode == 0, [done.stderr, *logs]
    return json.loads(done.stdout), logs


def example(name, flags):
    return "example", f"{name}.py", "--out", name, "--resume", *flags.split()


CLASSIFY = example("classify", "--model hierarchical --train ../a.csv --test ../a.csv --epochs 3")
TRANSLATE = example(
    "translate", "--model bahdanau --train ../b.tsv --test ../c.tsv --epochs 6 --length-penalty 1"
)


@pytest.fixture(scope="module")
def killed(tmp_path_factory):
    """The folder of a job that did much, until its second worker was killed."""
    if not shutil.which("unshare") or subprocess.run([*ISOLATED, "true"]).returncode:
        pytest.skip("`unshare` cannot make a network namespace here to keep the workers private")
    folder = tmp_path_factory.mktemp("workers")
    table(folder / "a.csv", [("text", "label"), *ROWS])
    table(folder / "b.tsv", [("source", "target"), *ROWS], "\t")
    table(folder / "c.tsv", [("source", "target"), ROWS[0], ("", "none")], "\t")
    (chief, other), logs = launch(
        folder,
        ["save_time"],
        ["train_small_models", "classifier"],
        ["disagree", "dropout"],
        ["no_export"],
        TRANSLATE,
        ["die_in_the_second_epoch"],
        CLASSIFY,
    )
    assert other == -Signals.SIGKILL, logs
    assert chief != 0, "The chief must end by itself, so that a scheduler restarts the job."
    assert not (folder / "0" / "classify" / "model.keras").exists()
    return folder


@pytest.fixture(scope="module")
def restarted(killed):
    codes, logs = launch(killed, ["save_time"], ["disagree", "batches"], CLASSIFY)
    assert codes == [0, 0], logs
    assert all("2 devices with MultiWorkerMirroredStrategy" in log for log in logs)
    return killed


@pytest.mark.parametrize("worker", "01")
def test_two_workers_equal_one_process(killed, worker):
    assert_equals_one_device(killed / worker, "classifier")


def test_the_translator_trains_on_two_workers(killed):
    first, empty = lines(killed / "0" / "translate" / "predictions.txt")
    assert (first in ("good", "bad"), empty) == (True, "")
    assert lines(killed / "0" / "translate.txt")[-1].startswith("BLEU ")


def test_a_restarted_job_resumes_on_every_worker(restarted):
    for worker in "01":
        printed = lines(restarted / worker / "classify.txt")
        assert [line for line in printed if line.startswith("Epoch")] == ["Epoch 2/3", "Epoch 3/3"]
    out = restarted / "0" / "classify"
    model = keras.saving.load_model(out / "model.keras")
    assert int(model.optimizer.iterations) == 3 * 4  # 54 rows, in batches of 16.
    assert lines(out / "predictions.txt") == [label for _, label in ROWS]


def test_the_export_answers_outside_the_job(restarted):
    served = tf.saved_model.load(restarted / "0" / "classify" / "serving" / "1")
    answers = served.signatures["serving_default"](text=tf.constant([text for text, _ in ROWS]))
    expected = lines(restarted / "0" / "classify" / "predictions.txt")
    assert [label.decode() for label in answers["label"].numpy()] == expected


def test_only_the_chief_writes(restarted):
    assert not [path for path in (restarted / "1").iterdir() if path.is_dir()]


@pytest.mark.parametrize("worker", "01")
def test_workers_that_differ_are_refused(restarted, worker):
    assert "The workers differ in dropout." in (restarted / worker / "dropout.txt").read_text()
    assert "The workers have different batches" in (restarted / worker / "batches.txt").read_text()
