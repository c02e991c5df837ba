"""What a script writes, and the guard that it destroys nothing."""

import argparse
import csv
import itertools
import re
import sys
import tempfile
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any, NoReturn

import keras

from keras_attn.cli.flags import fail
from keras_attn.text.training import checkpoints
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
