"""What the examples do with `--out` and `--resume`, and how they read `TF_CONFIG`."""

import json
import shutil
from pathlib import Path
from types import SimpleNamespace

import keras
import pytest
import tensorflow as tf
from light_models import LABELS, TEXTS, SmallClassifier

from keras_attn.cli import Run, read_corpus, script_parser
from keras_attn.text.training import checkpoints
from keras_attn.text.training.workers import count_workers

DATA = "text,label\n" + "".join(f"text {index},{'ab'[index % 2]}\n" for index in range(20))


@pytest.fixture(autouse=True)
def in_a_new_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def start(*extra, data=DATA, name="data.csv"):
    Path(name).write_text(data)
    parser = script_parser("classify", None)
    args = parser.parse_args(["--train", name, "--test", name, "--out", "out", *extra])
    return Run(parser, args, read_corpus(parser, args, "docstrings"))


def finish(run, dropout):
    """Leave what a whole run leaves, and return it."""
    run.checkpoint.write_text(f"checkpoint {dropout}")
    run.save(SmallClassifier(dropout=dropout))
    Path("out/predictions.txt").write_text(f"predictions {dropout}")
    return contents("out")


def contents(folder):
    files = (path for path in Path(folder).rglob("*") if path.is_file())
    found = {path.relative_to(folder): path.read_bytes() for path in files}
    return {path.as_posix(): data for path, data in found.items() if path.parts[0] != "earlier"}


def test_later_runs_keep_all_of_the_earlier_ones_and_say_so(capsys):
    first = finish(start(), 0.1)
    assert "earlier" not in capsys.readouterr().err
    run = start()
    assert not run.checkpoint.exists()
    assert Path("out/model.keras").read_bytes() == first["model.keras"]  # Until there is a new one.
    second = finish(run, 0.2)
    assert f"The earlier model is kept in {Path('out/earlier/1')}." in capsys.readouterr().err
    finish(start(), 0.3)
    assert (contents("out/earlier/1"), contents("out/earlier/2")) == (first, second)
    assert keras.saving.load_model("out/model.keras").dropout == 0.3


def test_an_unfinished_run_is_kept_where_it_can_be_resumed(capsys):
    start("--seed", "5").checkpoint.write_text("halfway")
    start()
    assert f"checkpoint is kept in {Path('out/earlier/1')}." in capsys.readouterr().err
    run = start("--seed", "5", "--resume", "--out", "out/earlier/1")
    assert run.checkpoint.read_text() == "halfway"


def test_a_run_says_which_device_it_trains_on(capsys, monkeypatch):
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
    monkeypatch.setattr(tf.config, "get_visible_devices", lambda kind: [])
    monkeypatch.setattr(shutil, "which", {}.get)
    start()
    assert capsys.readouterr().err.endswith("Training on the CPU.\n")

    monkeypatch.setattr(shutil, "which", {"nvidia-smi": "nvidia-smi"}.get)
    start()
    assert "keras-attn[gpu]" in capsys.readouterr().err

    card = tf.config.PhysicalDevice("/physical_device:GPU:0", "GPU")
    monkeypatch.setattr(tf.config, "get_visible_devices", lambda kind: [card])
    details = {card: {"device_name": "Tesla T4"}}
    monkeypatch.setattr(tf.config.experimental, "get_device_details", details.get)
    start()
    assert capsys.readouterr().err.endswith("Training on the GPU (Tesla T4).\n")


def test_resuming_nothing_starts_anew(capsys):
    start("--resume")
    assert "starts from the beginning" in capsys.readouterr().err


def test_data_may_move_between_runs(capsys):
    start().checkpoint.write_text("halfway")
    assert start("--resume", name="moved.csv").checkpoint.read_text() == "halfway"
    assert "Resuming" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("extra", "data", "named"),
    [
        (["--seed", "1"], DATA, "--seed was 0 and is now 1"),
        ([], DATA + "one more,a\n", "the training data has changed"),
        (["--valid", "data.csv"], DATA, "the validation data has changed"),
    ],
)
def test_other_flags_or_data_are_refused_by_name(capsys, extra, data, named):
    before = finish(start(), 0.1)
    with pytest.raises(SystemExit, match="2"):
        start("--resume", *extra, data=data)
    assert named in capsys.readouterr().err
    assert contents("out") == before


def test_epochs_may_only_be_raised(capsys):
    start("--epochs", "3").checkpoint.write_text("halfway")
    assert start("--resume", "--epochs", "4").checkpoint.exists()
    for fewer, shown in ((["--epochs", "2"], "2"), ([], "not given")):
        with pytest.raises(SystemExit):
            start("--resume", *fewer)
        assert f"--epochs was 3 and is now {shown}." in capsys.readouterr().err


def test_a_file_in_the_place_of_the_checkpoints_folder_is_left_alone(capsys):
    Path("out").mkdir()
    Path("out/checkpoint").write_text("TensorFlow's")
    with pytest.raises(SystemExit):
        start()
    assert "Give another --out" in capsys.readouterr().err
    assert contents("out") == {"checkpoint": b"TensorFlow's"}


@pytest.mark.parametrize("name", ["out/predictions.txt", "out/checkpoint/data.csv"])
def test_an_input_in_the_place_of_an_output_is_refused(capsys, name):
    Path(name).parent.mkdir(parents=True)
    with pytest.raises(SystemExit, match="2"):
        start(name=name)
    assert "which is an input" in capsys.readouterr().err


def test_a_refusal_from_fit_is_a_plain_message(capsys):
    run, model = start(), SmallClassifier()
    run.checkpoint.write_text("damaged")
    model.compile()
    with pytest.raises(SystemExit, match="2"), run.scope():
        model.fit(model.dataset(TEXTS, LABELS), checkpoint=run.checkpoint)
    assert "error: Cannot resume from" in capsys.readouterr().err


def test_a_damaged_checkpoint_gives_no_model_but_a_plain_message(capsys):
    start().checkpoint.write_text("damaged")
    run = start("--resume")
    with pytest.raises(SystemExit, match="2"), run.scope():
        run.saved_model()
    assert "error: Cannot resume from" in capsys.readouterr().err


def test_a_resumed_run_has_the_model_and_the_epochs_that_it_began_with():
    run, model = start(), SmallClassifier(dropout=0.25)
    assert (run.saved_model(), run.epochs) == (None, None)
    model.compile("sgd", run_eagerly=True)
    model.fit(model.dataset(TEXTS[:2], LABELS[:2]), epochs=2, checkpoint=run.checkpoint, verbose=0)

    resumed = start("--resume")
    saved = resumed.saved_model()
    assert (saved.dropout, saved.tokenizer.model) == (0.25, model.tokenizer.model)
    assert resumed.epochs == 2
    assert start("--resume", "--epochs", "5").epochs == 5
    assert start().saved_model() is None


def test_a_full_disk_leaves_the_earlier_model_in_its_place(monkeypatch, capsys):
    def fill_the_disk(source, target):
        target.write(source.read(100))
        raise OSError("No space left on device")

    before = finish(start(), 0.1)
    monkeypatch.setattr(checkpoints, "shutil", SimpleNamespace(copyfileobj=fill_the_disk))
    with pytest.raises(SystemExit, match="2"):
        start("--resume").save(SmallClassifier())
    assert "cannot write in out (No space" in capsys.readouterr().err
    with pytest.raises(SystemExit, match="2"), start("--resume").scope():
        checkpoints.install(Path("data.csv"), Path("out/checkpoint/last.keras"))
    assert "run the command with --resume" in capsys.readouterr().err
    assert contents("out") == before


def config(kind, index, **cluster):
    return json.dumps({"cluster": cluster, "task": {"type": kind, "index": index}})


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("", 1),
        ("{}", 1),
        (config("worker", 0, worker=["a:1", "b:1"]), 2),
        (config("worker", 1, worker=["a:1", "b:1"]), 2),
        (config("worker", 0, worker=["a:1", "b:1"], chief=["c:1"]), 3),
        (config("chief", 0, worker=["a:1"], chief=["c:1"]), 2),
    ],
)
def test_a_chief_counts_among_the_workers(monkeypatch, text, expected):
    monkeypatch.setenv("TF_CONFIG", text)
    assert count_workers() == expected


@pytest.mark.parametrize(
    "text",
    [
        "{cluster",
        "[]",
        '{"cluster": {"worker": ["a:1", "b:1"]}}',
        config("worker", 2, worker=["a:1", "b:1"]),
        config("worker", 0, worker="a:1"),
        config("worker", 0, worker=["a:1"], ps=["b:1"]),
    ],
)
def test_a_wrong_tf_config_is_refused_with_an_example(monkeypatch, capsys, text):
    monkeypatch.setenv("TF_CONFIG", text)
    with pytest.raises(SystemExit, match="2"):
        start()
    assert 'as in {"cluster"' in capsys.readouterr().err
