"""What a script writes and resumes from, and the guard that it destroys nothing."""

import argparse
import csv
import itertools
import json
import re
import sys
import tempfile
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from functools import cached_property
from pathlib import Path
from typing import Any, NoReturn

import keras

from keras_attn.atomic_files import replacing
from keras_attn.cli.devices import show_device
from keras_attn.cli.flags import DATA_FLAGS, fail, plain_messages
from keras_attn.data.splits import Corpus
from keras_attn.text.training import checkpoints, workers
from keras_attn.training.callbacks import KeepBest

_FORMULA = re.compile(r"\s*[=+\-@＝＋－＠]|[\t\r]|(true|false|#n/a|#[\w/]+[!?])$", re.IGNORECASE)
# A date's words: the starts of months in the commonest European languages, weekdays, and the rest.
_DATE_WORD = re.compile(
    r"(?<![^\W\d])((jan|ene|f[eé][bv]|m[aä]r|mrz|a[pbv]r|ma[yi]|ju[nli]|aug|ago|aoû|sep|o[ck]t|nov"
    r"|d[eéi][cz])[a-z]{0,7}|(mon|tue|wed|thu|fri|sat|sun)(\w*day)?|[ap]m|[etz]|de|[年月日时時分년월일])"
    r"(?![^\W\d])"
)
_NUMBER_OR_DATE = re.compile(r"[\s$€£¥(.,-]*\d[\d\s.,:/%()$€£+-]*")
_SHOWN_AS_WRITTEN = re.compile(r"0|-?[1-9]\d{0,10}")


class Outputs:
    """A script's files under `--out`. None takes the place of an input, or of an earlier result.

    Make it before the work starts: it exits if `--out` cannot be written, or would replace an
    input. Files that are in `folder` already move to `earlier/N/` once there is something new.

    Args:
        parser, args: The script's parser, and what it parsed.
        names: The files that the script writes in `--out`. With none, `--out` is its one file.
    """

    def __init__(
        self, parser: argparse.ArgumentParser, args: argparse.Namespace, *names: str
    ) -> None:
        self._parser, self._args, self._was_stopped = parser, args, False
        self.folder: Path = args.out if names else args.out.parent
        self._displaced = names or (args.out.name,)
        self._earlier: Path | None = None
        out = args.out
        if not names and (out.suffix == ".keras" or (out.exists() and not out.is_file())):
            fail(parser, f"--out names a model, a folder or a device: {out}. Name a CSV file.")
        if problem := self._problem():
            fail(parser, problem)

    @contextmanager
    def writing(self) -> Iterator[Path]:
        """Yield the folder, with earlier results moved aside. On a full disk, exit with a cure."""
        with self._disk_errors():
            self._make_room()
            yield self.folder

    def save_model(self, model: keras.Model) -> None:
        """Write `model.keras`. If that fails, the earlier results stay where they were."""
        with self._disk_errors(), checkpoints.staged(model) as file:
            checkpoints.install(file, self.folder / "model.keras", make_room=self._make_room)

    def write_csv(self, name: str, rows: Iterable[Iterable[Any]]) -> None:
        """Write a header and rows, in which a spreadsheet takes no text for a formula or a date.

        Until the last row the file is `NAME.partial.csv`, which an error or Ctrl-C leaves.
        """
        partial = self.folder / f"{Path(name).stem}.partial.csv"
        cells, outcome = (list(map(as_text, row)) for row in rows), "No row was finished."
        try:
            first = list(itertools.islice(cells, 2))  # A mistake in the flags shows by now.
            with self._disk_errors():
                self._set_aside("unfinished file", [partial.name])
                outcome = f"The rows that were finished are in {partial}."
                # The byte-order mark tells Excel that the file is UTF-8.
                with partial.open("x", encoding="utf-8-sig", errors="replace", newline="") as file:
                    writer = csv.writer(file, quoting=csv.QUOTE_NONNUMERIC)
                    writer.writerows(itertools.chain(first, cells))
        except KeyboardInterrupt:
            self._stop(outcome)
        with self.writing():
            partial.replace(self.folder / name)

    @contextmanager
    def keeping_best(self) -> Iterator[KeepBest]:
        """Yield a callback for `fit`. After Ctrl-C in here, go on with the best whole epoch."""
        keep_best = KeepBest()
        keep_best.on_train_begin()
        try:
            yield keep_best
        except KeyboardInterrupt:
            if not keep_best.get_state()[1:]:
                self._stop("No epoch had ended, so there is nothing to save.")
            say("\nSaving the best epoch so far. Press Ctrl-C again to lose it.")
            keep_best.on_train_end()
            self._was_stopped = True

    def finish(self) -> None:
        """End the script with an error status if Ctrl-C cut its training short."""
        if self._was_stopped:
            self._stop(f"The results of the best epoch so far are in {self.folder}.")

    def _problem(self) -> str:
        """Make the folder ready. Returns what forbids the run, or ""."""
        try:
            return self._prepare(*self._displaced)
        except OSError as error:
            return f"cannot use {self.folder} ({error}). Give another --out, or make room there."

    def _prepare(self, *names: str) -> str:
        flags = vars(self._args) | {"out": None}
        given = itertools.chain(*(x if isinstance(x, list) else [x] for x in flags.values()))
        sources = [Path(name) for x in ("vectors", "encoder") if (name := flags.get(x))]
        inputs = [x for x in (*given, *sources) if isinstance(x, Path) and x.exists()]
        for path in (self.folder / name for name in names):
            if any(x.resolve().is_relative_to(path.resolve()) for x in inputs):
                return f"--out would overwrite {path}, which is an input. Give another --out."
        self.folder.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryFile(dir=self.folder) as file:
            file.write(b"A full disk still takes an empty file.")
        return ""

    @contextmanager
    def _disk_errors(self) -> Iterator[None]:
        try:
            yield
        except BrokenPipeError:  # Of the progress bar, and not of the disk.
            raise
        except OSError as error:
            problem = f"cannot write in {self.folder} ({error.strerror or error})."
            room = f"Make room there and in {tempfile.gettempdir()}, or give another --out"
            again = f"run the command {'with --resume' if 'resume' in self._args else 'again'}"
            fail(self._parser, f"{problem} What was saved before is whole. {room}; then {again}.")

    def _make_room(self) -> None:
        self._set_aside("model" if "model.keras" in self._displaced else "file", self._displaced)
        self._displaced = ()  # What is there from now on is this run's.

    def _set_aside(self, what: str, names: Sequence[str]) -> None:
        if found := [name for name in names if (self.folder / name).exists()]:
            folders = (self.folder / "earlier" / str(number) for number in itertools.count(1))
            self._earlier = self._earlier or next(x for x in folders if not x.exists())
            self._earlier.mkdir(parents=True, exist_ok=True)
            for name in found:
                (self.folder / name).rename(self._earlier / name)
            say(f"The earlier {what} is kept in {self._earlier}.")

    def _stop(self, message: str) -> NoReturn:
        self._parser.exit(130, f"\nStopped. {message}\n")  # A shell's status for Ctrl-C.


def as_text(cell: Any) -> Any:
    """Put an apostrophe before a text that a spreadsheet would run, or would show otherwise."""
    if not isinstance(cell, str) or _SHOWN_AS_WRITTEN.fullmatch(cell):
        return cell
    rest = _DATE_WORD.sub(" ", cell.lower()) if len(cell) < 60 else cell
    return f"'{cell}" if _FORMULA.match(cell) or _NUMBER_OR_DATE.fullmatch(rest) else cell


def say(message: str) -> None:
    print(message, file=sys.stderr, flush=True)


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
            workers.count_workers()  # Refuses a wrong TF_CONFIG.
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
