"""Saving the whole state of training after each epoch, and going on from it."""

import hashlib
import io
import json
import shutil
import tempfile
import warnings
import zipfile
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, NamedTuple

import keras
import numpy as np

from keras_attn.atomic_files import discard_partials, replacing
from keras_attn.text.batches import count_batches, skip_epochs
from keras_attn.text.training import workers
from keras_attn.text.training.keras_state import keras_keepers, stopped_early
from keras_attn.training.schedules import plain_rate

# A checkpoint is a `.keras` file with these two more members, which Keras ignores.
_PROGRESS = "training.json"
_STATES = "training.npz"
# Rates whose defaults a release may change, as they leave the saved state its shape and meaning.
_RATES = ("dropout", "learning_rate", "weight_decay")
_FOR_SEARCH = ("beam_size", "length_penalty")  # These do not steer training.
# Up to format 3, the digest of an object covered its module. These are where ours then stood.
_HASHED_MODULES = {
    "keras_attn>Tokenizer": "keras_attn.text.tokenizer",
    "keras_attn>WarmupDecay": "keras_attn.models.training",
}


class CannotResume(ValueError):
    """The checkpoint is of some other training. It is left as it is."""


class Saved(NamedTuple):
    """A checkpoint's bytes, how far training had come, and the states of seeds and callbacks."""

    content: bytes
    progress: dict[str, Any]
    states: list[list[np.ndarray]]

    @contextmanager
    def as_file(self) -> Iterator[Path]:
        """Yield a temporary copy, which a worker has though it cannot see the chief's disk."""
        with tempfile.TemporaryDirectory() as folder:
            copy = Path(folder, "checkpoint.keras")
            copy.write_bytes(self.content)
            yield copy


def read_checkpoint(strategy: Any, path: Path) -> Saved | None:
    """What the chief has at `path`, or None if it has nothing there. All workers call it."""
    content = b""
    if workers.is_chief(strategy) and path.exists():
        content = path.read_bytes() or b"empty"
    if not (content := workers.from_chief(strategy, content)):
        return None
    try:
        with zipfile.ZipFile(io.BytesIO(content)) as archive:
            if archive.testzip():
                raise zipfile.BadZipFile
            progress = json.loads(archive.read(_PROGRESS))
            arrays = iter(np.load(io.BytesIO(archive.read(_STATES))).values())
    except (KeyError, zipfile.BadZipFile):
        raise _refusal(path, "it is damaged, or is not a checkpoint") from None
    states = [[next(arrays) for _ in range(size)] for size in progress["state_sizes"]]
    return Saved(content, progress, states)


def with_checkpoint(model: keras.Model, path: Path, options: dict[str, Any]) -> dict[str, Any]:
    """Restore `model` from `path` if that exists, and return `fit`'s options for going on."""
    if path.is_dir():
        raise ValueError(f"`checkpoint` is a folder. Name a file, as in {path / 'last.keras'}")
    callbacks = keras.tree.flatten(options.get("callbacks") or [])
    batches = count_batches(options.get("x"))
    saver = _Checkpoint(model, path, callbacks, options.get("epochs", 1), batches)
    options = {**options, "callbacks": [*callbacks, saver]}
    if done := saver.restore():
        if batches is not None:
            skip_epochs(options["x"], done - options.get("initial_epoch", 0))
        options["initial_epoch"] = done
    return options


class _Checkpoint(keras.callbacks.Callback):
    """Saves after each epoch. It must come after the callbacks whose state it keeps.

    A callback takes part by having `get_state()`, which returns a list of arrays, and
    `set_state(arrays)`. Only the chief touches `path`, so workers need not share a disk.
    """

    def __init__(
        self, model: keras.Model, path: Path, callbacks: list[Any], epochs: int, batches: int | None
    ) -> None:
        super().__init__()
        self.set_model(model)
        self.path = path
        self._others = keras_keepers(model, callbacks)
        self._keepers = [callback for callback in callbacks if hasattr(callback, "get_state")]
        self._epochs = epochs
        self._batches = batches
        self._saved_states: list[tuple[Any, list[np.ndarray]]] = []

    def restore(self) -> int:
        """Bring the model to the saved state, if there is one. Returns the epoch to go on from."""
        model, strategy = self.model, self.model.distribute_strategy
        self._first_rate = describe(model)["learning_rate"]
        if workers.is_chief(strategy):
            self.path.parent.mkdir(parents=True, exist_ok=True)
        if not (saved := read_checkpoint(strategy, self.path)):
            return 0

        progress = _upgraded(saved.progress, model)
        changed, rate = self._allowed_changes(progress), plain_rate(model.optimizer)
        with saved.as_file() as file, strategy.scope():
            if not model.optimizer.built:
                model.optimizer.build(model.trainable_variables)
            model.load_weights(file)
        if "learning_rate" not in changed:
            self._first_rate = progress["first_rate"] or self._first_rate
        elif rate is not None:  # It is one of the optimizer's variables, so it was just replaced.
            _inner_optimizer(model).learning_rate = rate
        seeds, *states = saved.states
        for variable, value in zip(seed_states(model), seeds, strict=True):
            variable.assign(value)
        keepers = [*self._keepers, *map(self._others.get, progress.get("other_states", []))]
        self._saved_states = [pair for pair in zip(keepers, states, strict=True) if pair[0]]
        stopped = any(stopped_early(*pair) for pair in self._saved_states)
        return self._epochs if stopped else progress["epochs_done"]

    def on_train_begin(self, logs: dict | None = None) -> None:
        # Not in `restore`, since callbacks reset themselves when training begins.
        for keeper, state in self._saved_states:
            keeper.set_state(state)

    def on_epoch_end(self, epoch: int, logs: dict | None = None) -> None:
        seeds = [variable.numpy() for variable in seed_states(self.model)]
        states = [
            seeds,
            *(keeper.get_state() for keeper in [*self._keepers, *self._others.values()]),
        ]
        progress = {
            "epochs_done": epoch + 1,
            "epochs": self._epochs,
            "defaults_version": self.model.defaults_version,
            "first_rate": self._first_rate,
            "state_sizes": [len(state) for state in states],
            "other_states": list(self._others),
            "setup": self._setup(),
        }
        with staged(self.model) as file:
            if workers.is_chief(self.model.distribute_strategy):
                with zipfile.ZipFile(file, "a") as archive:
                    archive.writestr(_PROGRESS, json.dumps(progress))
                    with archive.open(_STATES, "w", force_zip64=True) as member:
                        np.savez(member, *(array for state in states for array in state))
                install(file, self.path)

    def _setup(self) -> dict[str, Any]:
        """What must be the same for training to go on."""
        return {
            **describe(self.model),
            "kind of learning rate": plain_rate(self.model.optimizer) is None,
            "batches in an epoch": self._batches,
            "callbacks": [type(keeper).__name__ for keeper in self._keepers],
        }

    def _allowed_changes(self, progress: dict[str, Any]) -> list[str]:
        """The settings that differ from the checkpoint's. Refuses any that may not."""
        if self._epochs < progress["epochs"]:
            planned = f"it is from a run of {progress['epochs']} epochs"
            raise _refusal(self.path, f"{planned}, which may grow but not shrink to {self._epochs}")
        changed = changes(progress["setup"], self._setup())
        if self._first_rate == progress["first_rate"]:  # A callback may have moved it since.
            changed = [name for name in changed if name != "learning_rate"]

        longer = self._epochs > progress["epochs"]
        older = progress.get("defaults_version", 1) < self.model.defaults_version
        allowed = _RATES if older else ("learning_rate",) if longer else ()
        if refused := [name for name in changed if name not in allowed]:
            raise _refusal(self.path, f"it was saved with another {', '.join(refused)}")
        if older and changed:
            warnings.warn(
                f"{self.path} is from a release with other defaults. Training goes on from it "
                f"with this run's {', '.join(changed)}, up to epoch {self._epochs} where it had "
                f"planned {progress['epochs']}.",
                stacklevel=5,
            )
        return changed


def _inner_optimizer(model: keras.Model) -> Any:
    return getattr(model.optimizer, "inner_optimizer", model.optimizer)


def _refusal(path: Path, reason: str) -> CannotResume:
    return CannotResume(
        f"Cannot resume from {path}: {reason}. Train as before to go on from it, or use another "
        "folder to start anew."
    )


def changes(saved: dict[str, Any], now: dict[str, Any]) -> list[str]:
    """The settings that differ. One that the checkpoint's release lacked is no change."""
    return [name for name in workers.differences(saved, now) if name in saved]


def describe(model: keras.Model, module_of: Callable = lambda _: None) -> dict[str, str]:
    """A digest of each setting of a compiled model and its optimizer, wherever classes live."""
    optimizer = _inner_optimizer(model)
    config = {"sublayers": {}, **optimizer.get_config(), **model.get_config()}
    config.update(name=type(model).__name__, optimizer=type(optimizer).__name__)
    config["model"] = config.pop("name")  # Names count the objects that a process has made.
    plain = keras.saving.serialize_keras_object(config)

    def relocated(part: dict[str, Any]) -> dict[str, Any]:
        return {**part, "module": module_of(part)} if "module" in part else part

    plain = json.loads(json.dumps(plain), object_hook=relocated)
    return {key: digest(value) for key, value in plain.items() if key not in _FOR_SEARCH}


def _upgraded(progress: dict[str, Any], model: keras.Model) -> dict[str, Any]:
    """`progress`, with today's digest for each one of `model` that covered a module."""
    old = describe(model, lambda x: _HASHED_MODULES.get(x["registered_name"], x["module"]))
    renewed = {old[name]: value for name, value in describe(model).items()}
    setup = {name: renewed.get(str(x), x) for name, x in progress["setup"].items()}
    first_rate = progress.get("first_rate", "")
    return {**progress, "setup": setup, "first_rate": renewed.get(first_rate, first_rate)}


def digest(value: Any) -> str:
    """A short fingerprint of a JSON value."""
    return hashlib.sha256(json.dumps(value, sort_keys=True).encode()).hexdigest()[:16]


def seed_states(model: keras.Model) -> list[keras.Variable]:
    """The variables behind dropout and sampling, which a `.keras` file leaves out."""
    weights = {id(weight) for weight in model.weights}
    return [variable for variable in model.variables if id(variable) not in weights]


@contextmanager
def staged(model: keras.Model) -> Iterator[Path]:
    """Yield a temporary `.keras` file of `model`.

    Every worker must do this, since reading a metric's variables adds them up over all workers.
    """
    with tempfile.TemporaryDirectory() as folder:
        file = Path(folder, "model.keras")
        model.save(file)
        yield file


def install(file: Path, path: Path, make_room: Callable[[], None] = lambda: None) -> None:
    """Copy `file` to `path`, whole or not at all. `make_room` runs once the copy is made."""
    discard_partials(path)
    with file.open("rb") as source, replacing(path) as target:
        shutil.copyfileobj(source, target)
        target.flush()
        make_room()
