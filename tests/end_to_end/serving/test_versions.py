"""A version appears whole or not at all, and never replaces another."""

import contextlib
import os
import signal
import subprocess
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import keras
import numpy as np
import pytest
import tensorflow as tf

import keras_attn as ka
from keras_attn.serving import versions
from keras_attn.serving.versions import write_version

resource = pytest.importorskip("resource", reason="These tests use POSIX limits and signals.")

# Only that module, which spares the process the import of TensorFlow.
KILLED_WHILE_WRITING = """
import os, pathlib, runpy, signal, sys

def write(folder):
    (folder / "saved_model.pb").write_text("half")
    os.kill(os.getpid(), signal.SIGKILL)

runpy.run_path(sys.argv[1])["write_version"](pathlib.Path(sys.argv[2]), write)
"""


def writing(text):
    return lambda folder: (folder / "saved_model.pb").write_text(text)


def contents(base_dir):
    """What a server would load."""
    numbered = [folder for folder in base_dir.iterdir() if folder.name.isdigit()]
    return {folder.name: (folder / "saved_model.pb").read_text() for folder in numbered}


def scaling(factor, width=1):
    dense = keras.layers.Dense(width, kernel_initializer=keras.initializers.Constant(factor))
    return keras.Sequential([keras.Input((1,), name="x"), dense])


def factor_of(folder):
    signature = tf.saved_model.load(folder).signatures["serving_default"]
    return float(signature(x=tf.ones((1, 1)))["output_0"][0, 0])


def test_the_next_number_follows_the_highest_that_a_server_would_read(tmp_path):
    assert write_version(tmp_path / "a/b", writing("")) == tmp_path / "a/b/1"
    for name in ("9", "010", "99-old", "²"):
        (tmp_path / name).mkdir()
    assert write_version(tmp_path, writing("")) == tmp_path / "11"


def test_a_server_that_runs_as_another_user_may_read_a_version(tmp_path):
    before = os.umask(0o022)
    try:
        assert write_version(tmp_path, writing("")).stat().st_mode & 0o777 == 0o755
    finally:
        os.umask(before)


def test_a_kill_leaves_no_version_and_its_remains_go_after_a_day(tmp_path):
    write_version(tmp_path, writing("first"))
    killed = subprocess.run(
        [sys.executable, "-c", KILLED_WHILE_WRITING, versions.__file__, tmp_path]
    )
    assert killed.returncode == -signal.SIGKILL
    assert contents(tmp_path) == {"1": "first"}

    write_version(tmp_path, writing("second"))
    (remains,) = tmp_path.glob(".*")  # They might still have been another export's.
    for folder in (remains, tmp_path / "1"):
        os.utime(folder, (time.time() - 25 * 3600,) * 2)
    write_version(tmp_path, writing("third"))
    assert contents(tmp_path) == {"1": "first", "2": "second", "3": "third"}
    assert not remains.exists()


def test_an_export_that_loses_the_race_for_a_number_takes_the_next(tmp_path, monkeypatch):
    def rename_after_a_rival(source, target):
        monkeypatch.undo()
        assert write_version(tmp_path, writing("rival")) == target
        return source.rename(target)

    monkeypatch.setattr(Path, "rename", rename_after_a_rival)
    assert write_version(tmp_path, writing("late")) == tmp_path / "2"
    assert contents(tmp_path) == {"1": "rival", "2": "late"}


def test_two_exports_at_once_get_a_version_each(tmp_path, monkeypatch):
    both_written, rename = threading.Barrier(2, timeout=300), versions._rename_to_next

    def rename_together(folder):
        assert not [path for path in tmp_path.iterdir() if path.name.isdigit()]
        both_written.wait()
        return rename(folder)

    monkeypatch.setattr(versions, "_rename_to_next", rename_together)
    with ThreadPoolExecutor(2) as threads:
        folders = list(threads.map(ka.export, [scaling(2), scaling(3)], [tmp_path] * 2))
    assert sorted(os.listdir(tmp_path)) == ["1", "2"]
    assert list(map(factor_of, folders)) == [2, 3]


@contextlib.contextmanager
def files_limited_to(size):
    """The system refuses to write more, as it does on a full disk."""
    before = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (size, before[1]))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, before)


@pytest.mark.parametrize(
    ("width", "rows", "limit"),
    [(50_000, 1, 100_000), (1, 1, 3000), (1, 50_000, 100_000)],
    ids=["weights", "graph", "warm_up"],
)
def test_a_full_disk_raises_and_leaves_nothing_behind(tmp_path, width, rows, limit):
    write_version(tmp_path, writing("first"))
    model, warmup = scaling(2, width), {"x": np.arange(rows)[:, None]}
    with pytest.raises(OSError, match="File too large"), files_limited_to(limit):
        ka.export(model, tmp_path, warmup=warmup)
    assert os.listdir(tmp_path) == ["1"]
    assert contents(tmp_path) == {"1": "first"}
