"""One run of an example: its devices, its checkpoint and its `--out` folder."""

import argparse
import itertools
import json
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cached_property
from pathlib import Path
from typing import Any

import keras

from keras_attn.atomic_files import replacing
from keras_attn.cli.devices import show_device
from keras_attn.cli.flags import data_flags, fail, saving
from keras_attn.data.splits import Corpus
from keras_attn.text.training import checkpoints, workers

_RESULTS = ("model.keras", "predictions.txt", "attention.html")


class Run:
    """Where an example trains, what it resumes from, and how it keeps earlier results.

    Make it before anything else uses TensorFlow.

    Attributes:
        checkpoint: The path for `fit(checkpoint=)`.
        is_chief: Whether this is the process that writes results.
    """

    def __init__(
        self, parser: argparse.ArgumentParser, args: argparse.Namespace, corpus: Corpus
    ) -> None:
        self._parser, self._args = parser, args
        self._out: Path = args.out
        self._strategy = workers.choose_strategy()
        self.is_chief = workers.is_chief(self._strategy)
        self.checkpoint = self._out / "checkpoint" / "last.keras"

        settings = _settings(args, corpus)
        if differing := workers.disagreements(self._strategy, settings):
            fail(parser, f"the workers differ in {', '.join(differing)}. Give them all the same.")
        try:
            problem = self._prepare_folder(settings, args.resume) if self.is_chief else ""
        except OSError as error:
            problem = f"cannot use {self._out} ({error}). Give another --out, or make room there."
        if problem := workers.from_chief(self._strategy, problem.encode(errors="replace")).decode():
            fail(self._parser, problem)
        if (replicas := self._strategy.num_replicas_in_sync) > 1:
            several = "MultiWorker" if workers.has_peers(self._strategy) else ""
            _say(f"Training on {replicas} devices with {several}MirroredStrategy.")
        else:
            show_device()

    @contextmanager
    def scope(self) -> Iterator[None]:
        """Make, compile and fit the model in here, so that it lives on all the devices."""
        try:
            with saving(self._parser, self._args), self._strategy.scope():
                yield
        except checkpoints.CannotResume as error:
            fail(self._parser, str(error))

    def saved_model(self) -> Any:
        """The model of the run that is resumed, not yet compiled; or None for a new run.

        A model made anew might differ from it, as after an upgrade. Call this inside `scope`.
        """
        if not self._saved:
            return None
        with self._saved.as_file() as file:
            return keras.saving.load_model(file, compile=False)

    @property
    def epochs(self) -> int | None:
        """`--epochs`, or else those that the resumed run planned. Read it inside `scope`."""
        return self._args.epochs or (self._saved.progress["epochs"] if self._saved else None)

    def save(self, model: Any) -> Any:
        """Write `model.keras`, and return the model for use on one device. All workers call it."""
        path = self._out / "model.keras"
        with saving(self._parser, self._args), checkpoints.staged(model) as file:
            if not self.is_chief:
                return model
            checkpoints.install(file, path, make_room=lambda: self._set_aside("model", _RESULTS))
        if self._strategy.num_replicas_in_sync == 1:
            return model
        return keras.saving.load_model(path, compile=False)

    @cached_property
    def _saved(self) -> checkpoints.Saved | None:
        return checkpoints.read_checkpoint(self._strategy, self.checkpoint)

    def _prepare_folder(self, settings: dict[str, Any], resume: bool) -> str:
        """Make the checkpoint's folder ready for `fit`. Returns what forbids resuming, or ""."""
        record = self.checkpoint.with_name("flags.json")
        if not self.checkpoint.exists():
            if resume:
                _say(f"{self._out} has no checkpoint yet, so training starts from the beginning.")
        elif not resume:
            self._set_aside("run's checkpoint", (self.checkpoint.parent.name,))
        elif record.exists() and (changes := _changes(json.loads(record.read_bytes()), settings)):
            return (
                f"cannot resume the run in {self._out}: {'; '.join(changes)}. Give the same flags "
                "and data as before, or leave out --resume to start anew."
            )
        else:
            _say(f"Resuming from {self.checkpoint}, with the model that is saved there.")
            return ""
        record.parent.mkdir(exist_ok=True)
        with replacing(record) as file:
            file.write(json.dumps(settings, indent=1).encode())
        return ""

    def _set_aside(self, what: str, names: tuple[str, ...]) -> None:
        if found := [name for name in names if (self._out / name).exists()]:
            for name in found:
                (self._out / name).rename(self._earlier / name)
            _say(f"The earlier {what} is kept in {self._earlier}.")

    @cached_property
    def _earlier(self) -> Path:
        """A new folder for what this run displaces."""
        folders = (self._out / "earlier" / str(number) for number in itertools.count(1))
        folder = next(folder for folder in folders if not folder.exists())
        folder.mkdir(parents=True)
        return folder


def save_model(model: keras.Model, path: Path) -> None:
    """As `model.save`, but a failure leaves the file that was at `path`."""
    with checkpoints.staged(model) as file:
        checkpoints.install(file, path)


def _settings(args: argparse.Namespace, corpus: Corpus) -> dict[str, Any]:
    """All that steers training. Data counts by its content, wherever its files now are."""
    ignored = {"out", "resume", "task", "length_penalty", *data_flags(args.task)}
    flags = {
        f"--{name}".replace("_", "-"): value
        for name, value in vars(args).items()
        if name not in ignored
    }
    splits = {"the training data": corpus.train, "the validation data": corpus.valid}
    data = {name: checkpoints.digest(rows) for name, rows in splits.items()}
    return json.loads(json.dumps({**flags, **data}, default=str))


def _changes(before: dict[str, Any], now: dict[str, Any]) -> list[str]:
    names = checkpoints.changes(before, now)
    if "--epochs" in names and (now["--epochs"] or 0) > (before["--epochs"] or 0):
        names.remove("--epochs")  # A run may be lengthened, and `fit` checks that it is.
    return [
        f"{name} was {_shown(before[name])} and is now {_shown(now.get(name))}"
        if name.startswith("--")
        else f"{name} has changed"
        for name in names
    ]


def _shown(value: Any) -> str:
    return "not given" if value is None else str(value)


def _say(message: str) -> None:
    print(message, file=sys.stderr, flush=True)
