"""One run of a script that trains a text model: its devices, its checkpoint and its outputs."""

import argparse
import json
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cached_property
from typing import Any

import keras

from keras_attn.atomic_files import replacing
from keras_attn.cli.devices import show_device
from keras_attn.cli.flags import DATA_FLAGS, fail, plain_messages
from keras_attn.cli.outputs import Outputs, say
from keras_attn.data.splits import Corpus
from keras_attn.text.training import checkpoints, workers


class Run(Outputs):
    """Where a text model trains, what it resumes from, and its `Outputs`.

    Make it before anything else uses TensorFlow. `checkpoint` is the path for `fit(checkpoint=)`,
    and `is_chief` says whether this is the process that writes results.

    Args:
        parser, args: The script's parser, and what it parsed.
        corpus: The data, which a resumed run must not change.
    """

    def __init__(
        self, parser: argparse.ArgumentParser, args: argparse.Namespace, corpus: Corpus
    ) -> None:
        with plain_messages(parser):
            workers.read_place()  # Refuses a wrong TF_CONFIG.
        self._strategy = workers.choose_strategy()
        self.is_chief = workers.is_chief(self._strategy)
        self.checkpoint = args.out / "checkpoint" / "last.keras"
        self._settings = _settings(args, corpus)
        if differing := workers.disagreements(self._strategy, self._settings):
            fail(parser, f"the workers differ in {', '.join(differing)}. Give them all the same.")
        super().__init__(parser, args, "model.keras", "predictions.txt", "attention.html")
        if (replicas := self._strategy.num_replicas_in_sync) > 1:
            several = "MultiWorker" if workers.has_peers(self._strategy) else ""
            say(f"Training on {replicas} devices with {several}MirroredStrategy.")
        else:
            show_device()

    @contextmanager
    def scope(self) -> Iterator[None]:
        """Make, compile and fit the model in here, so that it lives on all the devices."""
        try:
            with self._disk_errors(), self._strategy.scope():
                yield
        except checkpoints.CannotResume as error:
            fail(self._parser, str(error))
        except KeyboardInterrupt:
            self._stop("To go on from the last whole epoch, repeat the command with --resume.")

    def saved_model(self) -> Any:
        """Inside `scope`: the resumed run's own model, not yet compiled; or None for a new run."""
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
        if not self.is_chief:
            with self._disk_errors(), checkpoints.staged(model):
                return model
        self.save_model(model)
        if self._strategy.num_replicas_in_sync == 1:
            return model
        return keras.saving.load_model(self.folder / "model.keras", compile=False)

    @cached_property
    def _saved(self) -> checkpoints.Saved | None:
        return checkpoints.read_checkpoint(self._strategy, self.checkpoint)

    def _problem(self) -> str:
        problem = super()._problem() if self.is_chief else ""
        return workers.from_chief(self._strategy, problem.encode(errors="replace")).decode()

    def _prepare(self, *names: str) -> str:
        if problem := super()._prepare(*names, "checkpoint"):
            return problem
        settings, record = self._settings, self.checkpoint.with_name("flags.json")
        if not self._args.resume:
            self._set_aside("run's checkpoint", ["checkpoint"] if self.checkpoint.exists() else [])
        elif not self.checkpoint.exists():
            say(f"{self.folder} has no checkpoint yet, so training starts from the beginning.")
        elif record.exists() and (changes := _changes(json.loads(record.read_bytes()), settings)):
            cure = "Give the same flags and data as before, or leave out --resume to start anew."
            return f"cannot resume the run in {self.folder}: {changes}. {cure}"
        else:
            say(f"Resuming from {self.checkpoint}, with the model that is saved there.")
            return ""
        record.parent.mkdir(exist_ok=True)
        with replacing(record) as file:
            file.write(json.dumps(settings, indent=1).encode())
        return ""


def _settings(args: argparse.Namespace, corpus: Corpus) -> dict[str, Any]:
    """All that steers training. Data counts by its content, wherever its files now are."""
    ignored = {"out", "resume", "task", "length_penalty", "data", *DATA_FLAGS}
    flags = {f"--{x}".replace("_", "-"): vars(args)[x] for x in vars(args) if x not in ignored}
    splits = {"the training data": corpus.train, "the validation data": corpus.valid}
    data = {name: checkpoints.digest(rows) for name, rows in splits.items()}
    return json.loads(json.dumps({**flags, **data}, default=str))


def _changes(before: dict[str, Any], now: dict[str, Any]) -> str:
    changes = []
    for name in checkpoints.changes(before, now):
        old, new = ("not given" if x.get(name) is None else x[name] for x in (before, now))
        # A run may be lengthened, and `fit` checks that it is.
        if name != "--epochs" or (now[name] or 0) <= (before[name] or 0):
            change = f"was {old} and is now {new}" if name.startswith("--") else "has changed"
            changes.append(f"{name} {change}")
    return "; ".join(changes)
