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
from types import SimpleNamespace
from typing import Any, NamedTuple

import keras
import numpy as np
from keras.callbacks import EarlyStopping, ModelCheckpoint, ReduceLROnPlateau

from keras_attn.atomic_files import discard_partials, replacing
from keras_attn.layers.core.sublayers import all_layers, numbered
from keras_attn.text.batches import count_batches
from keras_attn.text.training import workers
from keras_attn.training.schedules import plain_rate

# A checkpoint is a `.keras` file with these two more members, which Keras ignores.
_PROGRESS, _STATES = "training.json", "training.npz"
# Rates whose defaults a release may change, as they leave the saved state its shape and meaning.
_RATES = ("dropout", "learning_rate", "weight_decay")
_FOR_SEARCH = ("beam_size", "length_penalty")  # These do not steer training.
_MONITORS = (EarlyStopping, ModelCheckpoint, ReduceLROnPlateau)
_COUNTERS = ("best", "wait", "best_epoch", "stopped_epoch", "cooldown_counter")
# Up to format 3, the digest of an object covered its module. These are where ours then stood.
_HASHED_MODULES = {
    "keras_attn>Tokenizer": "keras_attn.text.tokenizer",
    "keras_attn>WarmupDecay": "keras_attn.models.training",
}


class CannotResume(ValueError):
    """The checkpoint is of some other training. It is left as it is."""


class Saved(NamedTuple):
    content: bytes
    progress: dict[str, Any]
    states: list[list[np.ndarray]]  # Those of the seeds, then of each callback.

    @contextmanager
    def as_file(self) -> Iterator[Path]:
        """Yield a temporary copy, which a worker has though it cannot see the chief's disk."""
        with tempfile.TemporaryDirectory() as folder:
            (copy := Path(folder, "checkpoint.keras")).write_bytes(self.content)
            yield copy


def read_checkpoint(strategy: Any, path: Path) -> Saved | None:
    """What the chief has at `path`, or None if it has nothing there. All workers call it."""
    has_one = workers.is_chief(strategy) and path.exists()
    content = workers.from_chief(strategy, (path.read_bytes() or b"empty") if has_one else b"")
    if not content:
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
    if workers.is_chief(model.distribute_strategy):
        path.parent.mkdir(parents=True, exist_ok=True)
    options = {**options, "callbacks": keras.tree.flatten(options["callbacks"] or [])}
    saver = _Checkpoint(model, path, options)
    if saved := read_checkpoint(model.distribute_strategy, path):
        done = saver.restore(saved)
        # Each opening of a dataset draws its next order, and Keras opens it twice for an epoch.
        for _ in range(2 * (done - options.get("initial_epoch", 0)) if saver.batches else 0):
            iter(options["x"])
        options["initial_epoch"] = done
    return {**options, "callbacks": [*options["callbacks"], saver]}


class _Checkpoint(keras.callbacks.Callback):
    """Saves after each epoch. It must come after the callbacks whose state it keeps.

    A callback takes part by having `get_state()`, which returns a list of arrays, and
    `set_state(arrays)`. Only the chief touches `path`, so workers need not share a disk.
    """

    def __init__(self, model: keras.Model, path: Path, options: dict[str, Any]) -> None:
        super().__init__()
        self.set_model(model)
        self.path, self.first_rate = path, describe(model)["learning_rate"]
        self.epochs, self.batches = options.get("epochs", 1), count_batches(options.get("x"))
        self.keepers = [x for x in options["callbacks"] if hasattr(x, "get_state")]
        self.saved_states: list[tuple[Any, list[np.ndarray]]] = []
        # What Keras saves nowhere goes under a name, by which a later run finds it.
        monitors = [x for x in options["callbacks"] if isinstance(x, _MONITORS)]
        names = numbered(f"{type(x).__name__} {x.monitor}" for x in monitors)
        self.others: dict[str, Any] = dict(zip(names, map(_Monitor, monitors), strict=True))
        if any(getattr(layer, "lora_enabled", False) for layer in all_layers(model)):
            # A file holds LoRA's factors merged into their kernel, but training goes on from each.
            factors = SimpleNamespace(get_state=model.get_weights, set_state=model.set_weights)
            self.others["LoRA"] = factors

    def restore(self, saved: Saved) -> int:
        """Bring the model to the saved state. Returns the epoch to go on from."""
        model, progress = self.model, _upgraded(saved.progress, self.model)
        changed, rate = self._allowed_changes(progress), plain_rate(model.optimizer)
        with saved.as_file() as file, model.distribute_strategy.scope():
            if not model.optimizer.built:
                model.optimizer.build(model.trainable_variables)
            model.load_weights(file)
        if "learning_rate" not in changed:
            self.first_rate = progress["first_rate"] or self.first_rate
        elif rate is not None:  # It is one of the optimizer's variables, so it was just replaced.
            inner_optimizer(model).learning_rate = rate
        seeds, *states = saved.states
        for variable, value in zip(seed_states(model), seeds, strict=True):
            variable.assign(value)
        keepers = [*self.keepers, *map(self.others.get, progress.get("other_states", []))]
        self.saved_states = [pair for pair in zip(keepers, states, strict=True) if pair[0]]
        monitors = [pair for pair in self.saved_states if isinstance(pair[0], _Monitor)]
        stopped = any(monitor.has_stopped(state) for monitor, state in monitors)
        return self.epochs if stopped else progress["epochs_done"]

    def on_train_begin(self, logs: dict | None = None) -> None:
        for keeper, state in self.saved_states:  # Callbacks have just reset themselves.
            keeper.set_state(state)

    def on_epoch_end(self, epoch: int, logs: dict | None = None) -> None:
        seeds = [variable.numpy() for variable in seed_states(self.model)]
        states = [seeds, *(x.get_state() for x in [*self.keepers, *self.others.values()])]
        progress = {
            "epochs_done": epoch + 1,
            "epochs": self.epochs,
            "defaults_version": self.model.defaults_version,
            "first_rate": self.first_rate,
            "state_sizes": [len(state) for state in states],
            "other_states": list(self.others),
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
        return describe(self.model) | {
            "kind of learning rate": plain_rate(self.model.optimizer) is None,
            "batches in an epoch": self.batches,
            "callbacks": [type(keeper).__name__ for keeper in self.keepers],
        }

    def _allowed_changes(self, progress: dict[str, Any]) -> list[str]:
        if self.epochs < (planned := progress["epochs"]):
            raise _refusal(self.path, f"its {planned} epochs cannot shrink to {self.epochs}")
        changed = changes(progress["setup"], self._setup())
        if self.first_rate == progress["first_rate"]:  # A callback may have moved it since.
            changed = [name for name in changed if name != "learning_rate"]
        older = progress.get("defaults_version", 1) < self.model.defaults_version
        allowed = _RATES if older else ("learning_rate",) if self.epochs > planned else ()
        if refused := [name for name in changed if name not in allowed]:
            raise _refusal(self.path, f"it was saved with another {', '.join(refused)}")
        if older and changed:
            warnings.warn(
                f"{self.path} is from a release with other defaults, and planned {planned} epochs. "
                f"Training goes on to epoch {self.epochs} with this run's {', '.join(changed)}.",
                stacklevel=5,
            )
        return changed


class _Monitor(NamedTuple):
    """The state of one of Keras's callbacks that compare each epoch with the best so far."""

    callback: Any

    def get_state(self) -> list[np.ndarray]:
        counters = {name: x for name, x in vars(self.callback).items() if name in _COUNTERS}
        best_weights = getattr(self.callback, "best_weights", None) or []
        return [np.array(json.dumps(counters, default=float)), *best_weights]

    def set_state(self, state: list[np.ndarray]) -> None:
        vars(self.callback).update(json.loads(state[0].item()), best_weights=state[1:] or None)

    def has_stopped(self, state: list[np.ndarray]) -> bool:
        counters = json.loads(state[0].item())
        return counters.get("stopped_epoch", 0) > 0 and counters["wait"] >= self.callback.patience


def _refusal(path: Path, reason: str) -> CannotResume:
    cure = "Train as before to go on from it, or use another folder to start anew."
    return CannotResume(f"Cannot resume from {path}: {reason}. {cure}")


def changes(saved: dict[str, Any], now: dict[str, Any]) -> list[str]:
    """The settings that differ. One that the checkpoint's release lacked is no change."""
    return [name for name, value in saved.items() if value != now.get(name)]


def describe(model: keras.Model, module_of: Callable = lambda _: None) -> dict[str, str]:
    """A digest of each setting of a compiled model and its optimizer, wherever classes live."""
    optimizer = inner_optimizer(model)
    config = {"sublayers": {}, **optimizer.get_config(), **model.get_config()}
    del config["name"]  # Names count the objects that a process has made.
    config.update(optimizer=type(optimizer).__name__, model=type(model).__name__)

    def relocated(part: dict[str, Any]) -> dict[str, Any]:
        return {**part, "module": module_of(part)} if "module" in part else part

    text = json.dumps(keras.saving.serialize_keras_object(config))
    plain = json.loads(text, object_hook=relocated)
    return {key: digest(value) for key, value in plain.items() if key not in _FOR_SEARCH}


def _upgraded(progress: dict[str, Any], model: keras.Model) -> dict[str, Any]:
    """`progress`, with today's digest for each one of `model` that covered a module."""
    old = describe(model, lambda x: _HASHED_MODULES.get(x["registered_name"], x["module"]))
    renewed = {old[name]: value for name, value in describe(model).items()}
    setup = {name: renewed.get(str(x), x) for name, x in progress["setup"].items()}
    first_rate = progress.get("first_rate", "")
    return {**progress, "setup": setup, "first_rate": renewed.get(first_rate, first_rate)}


def digest(value: Any) -> str:
    return hashlib.sha256(json.dumps(value, sort_keys=True).encode()).hexdigest()[:16]


def inner_optimizer(model: keras.Model) -> Any:
    return getattr(model.optimizer, "inner_optimizer", model.optimizer)


def seed_states(model: keras.Model) -> list[keras.Variable]:
    """The variables behind dropout and sampling, which a `.keras` file leaves out."""
    weights = {id(weight) for weight in model.weights}
    return [variable for variable in model.variables if id(variable) not in weights]


@contextmanager
def staged(model: keras.Model) -> Iterator[Path]:
    """A temporary file of `model`. All workers must make one, since metrics are summed for it."""
    with tempfile.TemporaryDirectory() as folder:
        model.save(file := Path(folder, "model.keras"))
        yield file


def install(file: Path, path: Path, make_room: Callable[[], None] = lambda: None) -> None:
    """Copy `file` to `path`, whole or not at all. `make_room` runs once the copy is made."""
    discard_partials(path)
    with file.open("rb") as source, replacing(path) as target:
        shutil.copyfileobj(source, target)
        target.flush()
        make_room()
