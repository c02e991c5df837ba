"""What a script writes, and the guard that it destroys nothing."""

import argparse
import itertools
import sys
import tempfile
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from functools import cached_property
from pathlib import Path
from typing import Any, NoReturn

import keras

from keras_attn.cli.flags import fail
from keras_attn.cli.spreadsheets import write_csv
from keras_attn.text.training import checkpoints
from keras_attn.training.callbacks import KeepBest


class Outputs:
    """A script's files under `--out`. None takes the place of an input, or of an earlier result.

    Make it before the work starts: it exits if `--out` cannot be written, or if another flag
    names one of the outputs. Files that are there already move to `earlier/N/` once there is
    something new.

    Args:
        parser, args: The script's parser, and what it parsed.
        names: The files that the script writes in `--out`. With none, `--out` is its one file.

    Attributes:
        folder: Where the files go.
    """

    def __init__(
        self, parser: argparse.ArgumentParser, args: argparse.Namespace, *names: str
    ) -> None:
        self._parser, self._args, self._was_stopped = parser, args, False
        self.folder: Path = args.out if names else args.out.parent
        self._names = self._displaced = names or (args.out.name,)
        self._is_one_file = not names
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
        partial, rows = self.folder / f"{Path(name).stem}.partial.csv", iter(rows)
        try:
            first = list(itertools.islice(rows, 2))  # A mistake in the flags shows by now.
        except KeyboardInterrupt:
            self._stop("No row was finished.")
        with self._disk_errors():
            self._set_aside("unfinished file", [partial.name])
            try:
                write_csv(partial, itertools.chain(first, rows))
            except KeyboardInterrupt:
                self._stop(f"The rows that were finished are in {partial}.")
            self._make_room()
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
            return self._prepare()
        except OSError as error:
            return f"cannot use {self.folder} ({error}). Give another --out, or make room there."

    def _prepare(self, *others: str) -> str:
        flags = vars(self._args) | {"out": None}
        given = itertools.chain(*(x if isinstance(x, list) else [x] for x in flags.values()))
        sources = [Path(name) for x in ("vectors", "encoder") if (name := flags.get(x))]
        inputs = [x for x in (*given, *sources) if isinstance(x, Path) and x.exists()]
        out = self._args.out
        if self._is_one_file and (out.suffix == ".keras" or (out.exists() and not out.is_file())):
            return f"--out names a model, a folder or a device: {out}. Name a CSV file."
        for path in (self.folder / name for name in (*self._names, *others)):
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
            again = "with --resume" if "resume" in self._args else "again"
            fail(
                self._parser,
                f"cannot write in {self.folder} ({error.strerror or error}). What was saved before "
                f"is whole. If the disk is full, make room there and in {tempfile.gettempdir()}, "
                f"and run the command {again}. Give another --out if that folder cannot be used.",
            )

    def _make_room(self) -> None:
        self._set_aside("model" if "model.keras" in self._names else "file", self._displaced)
        self._displaced = ()  # What is there from now on is this run's.

    def _set_aside(self, what: str, names: Sequence[str]) -> None:
        if found := [name for name in names if (self.folder / name).exists()]:
            for name in found:
                (self.folder / name).rename(self._earlier / name)
            say(f"The earlier {what} is kept in {self._earlier}.")

    @cached_property
    def _earlier(self) -> Path:
        """A new folder for what this run displaces."""
        folders = (self.folder / "earlier" / str(number) for number in itertools.count(1))
        folder = next(folder for folder in folders if not folder.exists())
        folder.mkdir(parents=True)
        return folder

    def _stop(self, message: str) -> NoReturn:
        self._parser.exit(130, f"\nStopped. {message}\n")  # A shell's status for Ctrl-C.


def say(message: str) -> None:
    print(message, file=sys.stderr, flush=True)
