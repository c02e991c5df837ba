"""What `keras-attn` does before TensorFlow starts, and what its scripts may import."""

import ast
import os
import subprocess
import sys
from pathlib import Path

import pytest

import keras_attn
import keras_attn_command as command
from keras_attn import cli
from keras_attn.data.corpora.loaders import LOADERS

ROOT = Path(command.__file__).parent


@pytest.fixture
def run(tmp_path):
    """`python -m keras_attn`, where importing Keras or TensorFlow fails."""
    for name in ("keras", "tensorflow"):
        (tmp_path / f"{name}.py").write_text(f"raise SystemExit('{name} was imported')")

    def run(*words):
        environment = {**os.environ, "PYTHONPATH": str(ROOT)}
        options = {"cwd": tmp_path, "env": environment, "capture_output": True, "text": True}
        done = subprocess.run([sys.executable, "-m", *words], **options)
        return done.stdout + done.stderr

    return run


def test_help_the_version_and_a_wrong_flag_do_not_wait_for_tensorflow(run):
    assert run("keras_attn", "--version") == f"keras-attn {keras_attn.__version__}\n"
    assert "Train a translator" in run("keras_attn")
    assert "--date-format" in run("keras_attn", "forecast", "--help")
    assert "whole number from 1" in run("keras_attn", "classify", "--epochs", "0")


def test_another_module_that_imports_the_package_keeps_its_own_flags(run, tmp_path):
    (tmp_path / "mine").mkdir()
    (tmp_path / "mine" / "__init__.py").write_text("import keras_attn")
    assert run("mine", "keras_attn", "--help") == "keras was imported\n"


def test_the_samples_are_copied_and_replace_nothing(run, tmp_path):
    (tmp_path / "examples").mkdir()
    (tmp_path / "examples/classify.py").write_text("mine")
    run("keras_attn", "samples")
    assert (tmp_path / "examples/classify.py").read_text() == "mine"
    for name in ("examples/forecast.py", "docs/tickets/train.csv"):
        assert (tmp_path / name).read_bytes() == (ROOT / name).read_bytes()


@pytest.mark.parametrize("name", command.COMMANDS)
def test_each_script_has_help(name):
    assert "--encoding" in cli.script_parser(name).format_help()


def test_the_flags_name_every_corpus():
    assert {task: x.split() for task, x in command.CORPORA.items()} == {
        task: list(x) for task, x in LOADERS.items()
    }


def test_a_missing_library_is_named_before_training(monkeypatch, capsys):
    monkeypatch.setitem(sys.modules, "sacrebleu", None)
    with pytest.raises(SystemExit):
        cli.script_parser("translate").parse_args([])
    assert "needs sacrebleu: pip install 'keras-attn[examples]'" in capsys.readouterr().err


def test_the_names_for_scripts_stay():
    """Users' copies of the scripts import these."""
    names = """
        Corpus Outputs Run Split Windows accuracy answer_rows bleu chrf cut_windows errors fail
        find_season forecast_rows linear_model load_series load_text_model model_folder
        plain_messages read_corpus read_inputs read_tokenizer repeat_season samples script_parser
        show_accuracy show_classes show_device show_samples write_plot write_predictions
    """
    assert cli.__all__ == names.split()


@pytest.mark.parametrize("script", sorted(ROOT.glob("examples/*.py")), ids=lambda x: x.name)
def test_a_script_uses_only_public_names(script):
    for node in ast.walk(ast.parse(script.read_bytes())):
        if isinstance(node, ast.ImportFrom) and node.module.startswith("keras_attn"):
            assert node.module == "keras_attn"
            assert {alias.name for alias in node.names} <= {*keras_attn.__all__, "cli"}
        if isinstance(node, ast.Attribute) and getattr(node.value, "id", "") == "cli":
            assert node.attr in cli.__all__
            assert getattr(cli, node.attr).__doc__
