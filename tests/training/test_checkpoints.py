"""`fit(checkpoint=)`."""

import shutil
from types import SimpleNamespace

import keras
import numpy as np
import pytest
import tensorflow as tf
from light_models import LABELS, TEXTS, TOKENIZER, SmallClassifier

from keras_attn import KeepBest, Tokenizer, WarmupDecay
from keras_attn.text.training import checkpoints

IDS = np.array([ids[:1] for ids in TOKENIZER.encode(["good", "bad"])])


class Interrupt(keras.callbacks.Callback):
    def __init__(self, epoch):
        super().__init__()
        self.epoch, self.seen = epoch, []

    def on_epoch_begin(self, epoch, logs=None):
        self.seen.append(epoch)

    def on_train_batch_end(self, batch, logs=None):
        if (self.seen[-1], batch) == (self.epoch, 1):
            raise KeyboardInterrupt


class Spy(KeepBest):
    """Notes the last epoch's state, before the best epoch's weights replace it."""

    def on_train_end(self, logs=None):
        self.last = [v.numpy() for v in self.model.variables + self.model.optimizer.variables]
        super().on_train_end(logs)


def classifier(tokenizer=TOKENIZER, total_steps=6, dropout=0.3):
    keras.utils.set_random_seed(0)
    model = SmallClassifier(tokenizer, dropout)
    model.compile(total_steps=total_steps, run_eagerly=True)
    return model


def train(model, path, epochs=3, stop_in=None, batch_size=4):
    # The validation labels are wrong, so an early epoch is the best.
    valid = tf.data.Dataset.from_tensors((IDS, [0, 1]))
    best, interrupt = Spy(), Interrupt(stop_in)
    model.fit(
        model.dataset(TEXTS[:8], LABELS[:8], batch_size=batch_size),
        validation_data=valid,
        epochs=epochs,
        callbacks=[best, interrupt],
        checkpoint=path,
        verbose=0,
    )
    return best.last, interrupt.seen


@pytest.fixture(scope="module")
def halfway(tmp_path_factory):
    path = tmp_path_factory.mktemp("halfway") / "last.keras"
    with pytest.raises(KeyboardInterrupt):
        train(classifier(), path, stop_in=2)
    return path.read_bytes()


@pytest.fixture
def path(halfway, tmp_path):
    (tmp_path / "last.keras").write_bytes(halfway)
    return tmp_path / "last.keras"


@pytest.mark.slow
def test_a_resumed_run_ends_exactly_as_an_unbroken_one(path):
    unbroken = classifier()
    expected, _ = train(unbroken, None)
    resumed = classifier()
    found, epochs = train(resumed, path)

    assert epochs == [2]
    assert unbroken.history.history["val_loss"][0] < min(resumed.history.history["val_loss"])
    np.testing.assert_equal(found, expected)
    np.testing.assert_equal(resumed.get_weights(), unbroken.get_weights())

    finished = classifier()
    assert train(finished, path)[1] == []
    np.testing.assert_equal(finished.get_weights(), unbroken.get_weights())


def test_a_checkpoint_loads_as_a_model_with_its_tokenizer_and_optimizer(path):
    model = keras.saving.load_model(path)
    assert model.tokenizer.model == TOKENIZER.model
    assert int(model.optimizer.iterations) == 2 * 2


@pytest.mark.slow
def test_a_kill_during_a_save_loses_only_that_epoch(path, halfway, monkeypatch):
    killed = path.parent.with_name("killed")

    def die_halfway(source, target):
        target.write(source.read(len(halfway) // 2))
        target.flush()
        shutil.copytree(path.parent, killed)  # What a kill leaves, with no cleaning up.
        raise KeyboardInterrupt

    with monkeypatch.context() as patch:
        patch.setattr(checkpoints, "shutil", SimpleNamespace(copyfileobj=die_halfway))
        with pytest.raises(KeyboardInterrupt):
            train(classifier(), path)
    assert len(list(killed.iterdir())) == 2

    # This run also asks for one more epoch, and so has a longer schedule.
    model = classifier(total_steps=8)
    assert train(model, killed / path.name, epochs=4)[1] == [2, 3]
    assert int(model.optimizer.iterations) == 8
    assert [file.name for file in killed.iterdir()] == [path.name]


@pytest.mark.parametrize(
    ("making", "training", "named"),
    [
        ({"dropout": 0.01}, {}, "another dropout"),
        ({"tokenizer": Tokenizer.train(LABELS)}, {}, "another tokenizer"),
        ({"total_steps": 99}, {}, "another learning_rate"),
        ({}, {"batch_size": 8}, "batches in an epoch"),
        ({}, {"epochs": 2}, "3 epochs"),
    ],
)
def test_other_training_is_refused_by_name(path, halfway, making, training, named):
    with pytest.raises(ValueError, match=named):
        train(classifier(**making), path, **training)
    assert path.read_bytes() == halfway


def fit_at(rate, path, epochs, *callbacks):
    """The learning rate that a short run ends with."""
    model = SmallClassifier()
    model.compile(keras.optimizers.SGD(rate), run_eagerly=True)
    batches = tf.data.Dataset.from_tensors((IDS, [1, 0]))
    model.fit(batches, epochs=epochs, callbacks=list(callbacks), checkpoint=path, verbose=0)
    return float(model.optimizer.learning_rate)


def test_a_rate_that_a_callback_has_moved_goes_on_from_where_it_was(tmp_path):
    halve = keras.callbacks.LearningRateScheduler(lambda epoch, rate: rate / 2)
    ends = [fit_at(1.0, tmp_path / "last.keras", epochs, halve) for epochs in (1, 1, 2, 3)]
    assert ends == [0.5, 0.5, 0.25, 0.125]


def test_a_longer_run_may_take_another_rate_but_not_another_kind(tmp_path):
    path = tmp_path / "last.keras"
    fit_at(0.5, path, 1)
    assert fit_at(0.25, path, 2) == 0.25
    with pytest.raises(ValueError, match="another learning_rate"):
        fit_at(0.5, path, 2)
    with pytest.raises(ValueError, match="another kind of learning rate"):
        fit_at(WarmupDecay(0.25, 1), path, 3)


def test_the_path_may_start_at_home_and_must_name_a_file(tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path))
    fit_at(0.5, "~/last.keras", 1)
    assert (tmp_path / "last.keras").is_file()
    with pytest.raises(ValueError, match="is a folder"):
        fit_at(0.5, tmp_path, 1)


@pytest.mark.parametrize("kind", ["empty", "cut", "flipped", "a model"])
def test_a_file_that_is_no_checkpoint_is_refused_and_kept(path, halfway, kind):
    model, middle = classifier(), len(halfway) // 2
    if kind == "a model":
        model.save(path)
    else:
        flipped = halfway[:middle] + bytes([halfway[middle] ^ 1]) + halfway[middle + 1 :]
        path.write_bytes({"empty": b"", "cut": halfway[:middle], "flipped": flipped}[kind])
    before = path.read_bytes()
    with pytest.raises(ValueError, match="damaged, or is not a checkpoint"):
        model.fit(IDS, np.array([1, 0]), checkpoint=path)
    assert path.read_bytes() == before


class Scripted(keras.callbacks.Callback):
    """Reports a score for each epoch, and marks the weights with the epoch's number."""

    def on_epoch_end(self, epoch, logs):
        logs["score"] = [3, 1, 2, 2, 2, 2][epoch]
        self.model.head.bias.assign([epoch, epoch])


def eager_fit(path, epochs, callbacks=(), change=lambda model: None):
    keras.utils.set_random_seed(0)
    model = SmallClassifier()
    change(model)
    model.compile(keras.optimizers.SGD(0.5), run_eagerly=True)
    data = tf.data.Dataset.from_tensors(([[270, 271]], [1]))
    history = model.fit(data, epochs=epochs, callbacks=[*callbacks], checkpoint=path, verbose=0)
    return model, history.epoch


def test_keras_callbacks_remember_the_best_epoch_before_a_break(tmp_path):
    def run(epochs, patience=2):
        options = {"monitor": "score", "mode": "min"}
        callbacks = [
            Scripted(),
            keras.callbacks.EarlyStopping(patience=patience, restore_best_weights=True, **options),
            keras.callbacks.ModelCheckpoint(
                tmp_path / "best.keras", save_best_only=True, **options
            ),
            keras.callbacks.ReduceLROnPlateau(patience=2, **options),
        ]
        model, trained = eager_fit(tmp_path / "last.keras", epochs, callbacks)
        return trained, float(model.head.bias[0]), float(model.optimizer.learning_rate)

    assert run(3) == ([0, 1, 2], 1, 0.5)
    assert run(6) == ([3], 1, pytest.approx(0.05))
    assert run(6) == ([], 1, pytest.approx(0.05))
    assert run(6, patience=3)[:2] == ([4], 1)
    assert keras.saving.load_model(tmp_path / "best.keras").head.bias[0] == 1


def test_lora_goes_on_learning_after_a_break(tmp_path):
    def adapt(model):  # One layer is Keras's, and one is ours.
        model.head.enable_lora(1)
        model.pooling.enable_lora(1)

    def run(path, epochs):
        return eager_fit(path, epochs, (), adapt)[0].get_weights()

    run(tmp_path / "last.keras", 1)
    np.testing.assert_equal(run(tmp_path / "last.keras", 3), run(None, 3))
