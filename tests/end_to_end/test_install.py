"""A wheel and an install from git each work in a new process, away from the checkout."""

import email
import json
import os
import shutil
import subprocess
import sys
import zipfile
from pathlib import Path

import pytest
from packaging.requirements import Requirement

ROOT = Path(__file__).parents[2]
PIP = [sys.executable, "-m", "pip", "--quiet", "--disable-pip-version-check"]
OFFLINE = ["--no-deps", "--no-index", "--no-build-isolation", "--no-cache-dir"]

# Keras itself tries to import some of these, so what counts is who asks.
WHO_IMPORTS = """
import builtins
import keras

plain = builtins.__import__

def watched(name, globals=None, *rest, **named):
    if (globals or {}).get("__name__", "").startswith("keras_attn"):
        print(name.split(".")[0])
    return plain(name, globals, *rest, **named)

builtins.__import__ = watched
import keras_attn
builtins.__import__ = plain
"""

TEXT_MODEL = """
texts, labels = ["good fine", "bad poor"] * 8, ["yes", "no"] * 8
keras.utils.set_random_seed(0)
tokenizer = keras_attn.Tokenizer.train(texts)
model = keras_attn.TextClassifier(tokenizer, ["no", "yes"], architecture="lstm", width=8, units=8)
model.compile(keras.optimizers.Adam(0.05), run_eagerly=True)
model.fit(model.dataset(texts, labels), epochs=15, verbose=0)
assert model.classify(texts[:2]) == labels[:2]

# A file of every layer loads in safe mode, with nothing imported but the package.
keras.saving.load_model(sys.argv[2], safe_mode=True)
"""

LAYERS_WITHOUT_TEXT = """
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
    for name in ("pyproject.toml", "setup.cfg", "README.md", "LICENSE", ".gitignore"):
        shutil.copy(ROOT / name, folder)
    shutil.copy(ROOT / "keras_attn_quiet.py", folder)
    shutil.copytree(ROOT / "keras_attn", folder / "keras_attn")
    git = ["git", "-c", "user.name=Test", "-c", "user.email=test@example.com"]
    for command in (["init", "-q"], ["add", "."], ["commit", "-qm", "All", "--no-gpg-sign"]):
        subprocess.run([*git, *command], cwd=folder, check=True)
    return folder


@pytest.fixture(scope="module")
def wheel(repository):
    subprocess.run([*PIP, "wheel", *OFFLINE, "-w", "dist", "."], cwd=repository, check=True)
    return next(repository.glob("dist/*.whl"))


def install_and_run(source, folder, script, first=""):
    site = folder / "site"
    subprocess.run([*PIP, "install", *OFFLINE, "--no-compile", "-t", site, source], check=True)
    start = "import keras, keras_attn, numpy as np\n"
    start += "assert keras_attn.__file__.startswith(sys.argv[1]), keras_attn.__file__"
    code = "\n".join(["import sys", first, start, script])
    command = [sys.executable, "-c", code, site, ROOT / "tests/saved/v1/layers.keras"]
    environment = {**os.environ, "PYTHONPATH": str(site)}
    return subprocess.check_output(command, cwd=folder, env=environment, text=True)


def requirements(wheel, place):
    archive = zipfile.ZipFile(wheel)
    (name,) = (name for name in archive.namelist() if name.endswith(".dist-info/METADATA"))
    lines = email.message_from_bytes(archive.read(name)).get_all("Requires-Dist")
    return [x for x in map(Requirement, lines) if not x.marker or x.marker.evaluate(place)]


def test_the_wheel_holds_every_file_of_the_package(wheel):
    files = [x for x in ROOT.glob("keras_attn/**/*.*") if "__pycache__" not in x.parts]
    files.append(ROOT / "keras_attn_quiet.py")
    packed = {name for name in zipfile.ZipFile(wheel).namelist() if ".dist-info/" not in name}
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


def test_the_wheel_imports_no_heavy_library_and_trains_a_text_model(wheel, tmp_path):
    asked = set(install_and_run(wheel, tmp_path, TEXT_MODEL, WHO_IMPORTS).split())
    assert "keras" in asked
    assert not asked & {"tensorflow_text", "sentencepiece", "matplotlib"}


def test_an_install_from_git_trains_layers_without_tensorflow_text(repository, tmp_path):
    hide = "sys.modules['tensorflow_text'] = None"
    printed = install_and_run(f"git+{repository.as_uri()}", tmp_path, LAYERS_WITHOUT_TEXT, hide)
    assert "tensorflow-text" in printed
    assert "The layers work without" in printed
