"""A wheel and an install from git each work in a new process, away from the checkout."""

import csv
import email
import json
import os
import re
import shutil
import subprocess
import sys
import zipfile
from pathlib import Path

import pytest
from packaging.requirements import Requirement

import keras_attn

ROOT = Path(__file__).parents[2]
PIP = [sys.executable, "-m", "pip", "--quiet", "--disable-pip-version-check"]
OFFLINE = ["--no-deps", "--no-index", "--no-build-isolation", "--no-cache-dir"]

# Keras itself tries to import some of these, so what counts is who asks.
WHO_IMPORTS = """
import builtins

sys.modules["tensorflow_text"] = None
import keras

plain = builtins.__import__

def watched(name, globals=None, *rest, **named):
    if (globals or {}).get("__name__", "").startswith("keras_attn"):
        print(f"imports:{name.split('.')[0]}")
    return plain(name, globals, *rest, **named)

builtins.__import__ = watched
import keras_attn
builtins.__import__ = plain
"""

# A file of every layer loads in safe mode, with nothing imported but the package.
LAYERS_WITHOUT_TEXT = """
keras.saving.load_model(sys.argv[2], safe_mode=True)

from keras_attn.testing import check_layer

assert check_layer(keras_attn.LuongAttention, only=["padding"]) == ["padding"]
keras.utils.set_random_seed(0)
layers = [keras.layers.Embedding(3, 4, mask_zero=True), keras_attn.AttentionPooling()]
model = keras.Sequential([*layers, keras.layers.Dense(1)])
model.compile(keras.optimizers.Adam(0.1), "mse", run_eagerly=True)
ids, targets = np.array([[1, 0], [2, 2]]), np.array([0.0, 1.0])
assert model.fit(ids, targets, epochs=20, verbose=0).history["loss"][-1] < 0.05
try:
    keras_attn.Tokenizer.train(["a b"])
except ImportError as error:
    print(error)
"""


@pytest.fixture(scope="module")
def repository(tmp_path_factory):
    """The files that git would commit, in a repository of their own."""
    folder = tmp_path_factory.mktemp("repository")
    for name in ("pyproject.toml", "setup.cfg", "setup.py", "README.md", "LICENSE", ".gitignore"):
        shutil.copy(ROOT / name, folder)
    for module in ROOT.glob("keras_attn_*.py"):
        shutil.copy(module, folder)
    for name in ("keras_attn", "examples", "docs/tickets"):
        shutil.copytree(ROOT / name, folder / name)
    git = ["git", "-c", "user.name=Test", "-c", "user.email=test@example.com"]
    for command in (["init", "-q"], ["add", "."], ["commit", "-qm", "All", "--no-gpg-sign"]):
        subprocess.run([*git, *command], cwd=folder, check=True)
    return folder


@pytest.fixture(scope="module")
def wheel(repository):
    subprocess.run([*PIP, "wheel", *OFFLINE, "-w", "dist", "."], cwd=repository, check=True)
    return next(repository.glob("dist/*.whl"))


def install(source, folder):
    """Returns a function that runs a program in an empty folder, and gives what it printed."""
    site, empty = folder / "site", folder / "empty"
    subprocess.run([*PIP, "install", *OFFLINE, "--no-compile", "-t", site, source], check=True)
    empty.mkdir()
    path = os.pathsep.join([str(site / "bin"), os.environ["PATH"]])
    environment = {**os.environ, "PYTHONPATH": str(site), "PATH": path}
    return lambda *words: subprocess.check_output(words, cwd=empty, env=environment, text=True)


def python(folder, script, first):
    start = "import keras, keras_attn, numpy as np\n"
    start += "assert keras_attn.__file__.startswith(sys.argv[1]), keras_attn.__file__"
    code = "\n".join(["import sys", first, start, script])
    return sys.executable, "-c", code, folder / "site", ROOT / "tests/saved/v1/layers.keras"


def requirements(wheel, place):
    with zipfile.ZipFile(wheel) as archive:
        (name,) = (name for name in archive.namelist() if name.endswith(".dist-info/METADATA"))
        lines = email.message_from_bytes(archive.read(name)).get_all("Requires-Dist")
    return [x for x in map(Requirement, lines) if not x.marker or x.marker.evaluate(place)]


def test_the_wheel_holds_every_file_of_the_package(wheel):
    files = [x for x in ROOT.glob("keras_attn/**/*.*") if "__pycache__" not in x.parts]
    files += ROOT.glob("keras_attn_*.py")
    packed = {name for name in zipfile.ZipFile(wheel).namelist() if ".dist-info/" not in name}
    packed = {name.removeprefix("keras_attn/samples/") for name in packed}
    files += [*ROOT.glob("examples/*.py"), *ROOT.glob("docs/tickets/*")]
    assert packed == {x.relative_to(ROOT).as_posix() for x in files if x.name[0] != "."}
    assert "keras_attn/py.typed" in packed


@pytest.mark.parametrize(
    ("platform", "machine", "has_wheel"),
    [
        ("linux", "x86_64", True),
        ("darwin", "arm64", True),
        ("darwin", "x86_64", False),
        ("win32", "AMD64", False),
    ],
)
def test_tensorflow_text_is_required_only_where_it_has_a_wheel(wheel, platform, machine, has_wheel):
    place = {"sys_platform": platform, "platform_machine": machine, "extra": ""}
    needed = {x.name for x in requirements(wheel, place)}
    assert ("tensorflow-text" in needed) == has_wheel
    assert {"keras", "tensorflow"} <= needed


def test_the_gpu_extra_brings_cuda_where_tensorflow_has_it(wheel):
    def extras(platform):
        place = {"sys_platform": platform, "platform_machine": "", "extra": "gpu"}
        return {extra for x in requirements(wheel, place) for extra in x.extras}

    assert (extras("linux"), extras("darwin")) == ({"and-cuda"}, set())


def test_installing_replaces_nothing_that_is_here(wheel):
    """In CI this also runs among Colab's versions."""
    command = [*PIP, "install", "--no-index", "--dry-run", "--report", "-", wheel]
    planned = json.loads(subprocess.check_output(command))["install"]
    assert {x["metadata"]["name"] for x in planned} <= {"keras-attn"}


def test_from_the_wheel_the_command_trains_on_its_own_corpus_and_answers(wheel, tmp_path):
    run, here = install(wheel, tmp_path), tmp_path / "empty"
    printed = run("keras-attn", "classify", "--epochs", "1")
    texts, labels = keras_attn.load_corpus("docstrings").test
    predictions = (here / "runs/classify/predictions.txt").read_text().splitlines()
    right = sum(found == label for found, label in zip(predictions, labels, strict=True))
    assert printed.splitlines()[-1] == f"accuracy {right / len(labels):.3f}"
    assert "<article" in (here / "runs/classify/attention.html").read_text("utf-8")
    assert (here / "runs/classify/serving/1/saved_model.pb").is_file()

    (here / "new.json").write_text(json.dumps([{"text": text} for text in texts]))
    run(sys.executable, "-m", "keras_attn", "predict", "runs/classify", "new.json")
    with open(here / "answers.csv", encoding="utf-8-sig", newline="") as file:
        assert [row["label"] for row in csv.DictReader(file)] == predictions
    assert "docs/tickets/train.csv" in run("keras-attn", "samples")


def test_an_install_from_git_has_the_same_files_and_trains_layers_without_tensorflow_text(
    repository, wheel, tmp_path
):
    run = install(f"git+{repository.as_uri()}", tmp_path)
    with zipfile.ZipFile(wheel) as archive:
        for name in (name for name in archive.namelist() if ".dist-info/" not in name):
            assert (tmp_path / "site" / name).read_bytes() == archive.read(name)
    assert "--encoder" in run("keras-attn", "classify", "--help")
    printed = run(*python(tmp_path, LAYERS_WITHOUT_TEXT, WHO_IMPORTS))
    asked = set(re.findall(r"imports:(\w+)", printed))
    assert "keras" in asked
    assert not asked & {"tensorflow_text", "sentencepiece", "matplotlib", "pandas"}
    assert "tensorflow-text" in printed
    assert "The layers work without" in printed
