"""The command-line flags that the example scripts share."""

import argparse
import re
import sys
import tempfile
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, NoReturn

from keras_attn.cli.answers import COLUMN_FLAGS
from keras_attn.cli.own_corpus import ROLES, read_own_corpus
from keras_attn.data.corpora.loaders import LOADERS, load_corpus
from keras_attn.data.splits import Corpus
from keras_attn.text.training.cluster import read_place

_FILE_FLAGS = {
    "train": "the training data",
    "test": "the data to predict; its answers are optional",
    "valid": "the validation data (default: split off the training data)",
}
_OTHER_FORMS = {
    "classify": "fastText; or a folder for each class",
    "translate": "or two line-aligned files, sources first",
    "aspect": "or SemEval's three lines a record",
}
_FORM_FLAGS = {
    "encoding": "default: UTF-8, or else a guess",
    "separator": "the text between cells, such as '|||' (default: a comma, semicolon or tab)",
    "quote": 'the character around cells, or none (default: ")',
}
_COLUMN_OPTIONS: dict[str, Any] = {"metavar": "NAME", "help": "or a position from 0"}


def example_parser(task: str, description: str | None) -> argparse.ArgumentParser:
    """Return a parser with the shared flags. `task` is `classify`, `translate` or `aspect`."""
    parser = argparse.ArgumentParser(description=description)
    parser.set_defaults(task=task)
    add = parser.add_argument
    add("--data", choices=list(LOADERS[task]), help="a named corpus (default: a built-in one)")
    add_run_flags(parser, task)
    add("--resume", action="store_true", help="continue from any checkpoint in --out")
    if task != "translate":
        kinds = "a GloVe, word2vec or fastText text file, or a Hugging Face model's name or folder"
        add = parser.add_mutually_exclusive_group().add_argument
        add("--vectors", metavar="SOURCE", help=f"pretrained vectors: {kinds}")
        kinds = "a Hugging Face name or folder, such as sentence-transformers/all-MiniLM-L6-v2"
        add("--encoder", metavar="MODEL", help=f"a pretrained encoder to fine-tune: {kinds}")

    forms = f"CSV, TSV, JSON, xlsx or Parquet; {_OTHER_FORMS[task]}"
    add = parser.add_argument_group("your own files", forms).add_argument
    for flag, meaning in _FILE_FLAGS.items():
        count = "+" if task == "translate" else 1
        add(f"--{flag}", type=_path, nargs=count, metavar="FILE", help=meaning)
    for role in ROLES[task]:
        options = _COLUMN_OPTIONS
        if (task, role.name) == ("classify", "label"):
            several = "or a position from 0; or several, for a column of 0 and 1 for each label"
            options = {**options, "nargs": "+", "action": _OneOrSeveral, "help": several}
        add(f"--{role.name}-column", type=_column, **options)
    if task == "classify":
        add("--pair-column", type=_column, metavar="NAME", help="of a second text, for pairs")
        add("--label-separator", metavar="TEXT", help="the text between labels in one cell")
    for flag, meaning in _FORM_FLAGS.items():
        add(f"--{flag}", help=meaning)
    return parser


def predict_parser(description: str | None) -> argparse.ArgumentParser:
    """Return the parser of the script that runs a saved model over a file."""
    parser = argparse.ArgumentParser(description=description)
    add = parser.add_argument
    add("model", type=_path, metavar="MODEL", help="a .keras file, or the folder of a run")
    add("file", type=_path, metavar="FILE", help="the texts")
    add(
        "--out", type=_path, default=Path("answers.csv"), metavar="CSV", help="default: %(default)s"
    )
    add = parser.add_argument_group("reading the file").add_argument
    for role in COLUMN_FLAGS:
        add(f"--{role}-column", type=_column, **_COLUMN_OPTIONS)
    for flag, meaning in _FORM_FLAGS.items():
        add(f"--{flag}", help=meaning)
    add = parser.add_argument_group("for a translator").add_argument
    add("--beam-size", type=_count, metavar="N", help="default: 4")
    add("--length-penalty", type=non_negative, metavar="X", help="default: 0.6")
    add("--n-best", type=_count, metavar="N", help="write N translations of each source")
    add("--no-repeat-ngram", type=_count, metavar="N", help="forbid repeated n-grams of N tokens")
    return parser


def add_run_flags(parser: argparse.ArgumentParser, task: str) -> None:
    """Add `--out`, `--epochs` and `--seed`."""
    add = parser.add_argument
    add("--out", type=_path, default=Path("runs", task), metavar="DIR", help="default: %(default)s")
    add("--epochs", type=_count, metavar="N", help="default: as many as suit the corpus")
    add("--seed", type=_seed, default=0, metavar="N", help="default: %(default)s")


def read_corpus(parser: argparse.ArgumentParser, args: argparse.Namespace, default: str) -> Corpus:
    """Return the corpus that the flags ask for, and make `--out`; or exit with a message.

    `default` names the corpus to use when no flag does. A user's test file keeps every record,
    with `""` for whatever is missing.
    """
    _check_flags(parser, args)
    with plain_messages(parser):
        place = read_place()
        corpus = read_own_corpus(args) if args.train else load_corpus(args.data or default)
    if place.is_chief:
        make_out_folder(parser, args)
    return corpus


@contextmanager
def plain_messages(parser: argparse.ArgumentParser) -> Iterator[None]:
    """Around code that reads the user's files: exit with its error's message, and no traceback."""
    try:
        with warnings.catch_warnings(action="always", category=UserWarning):
            # Without Python's file, line and source code.
            warnings.showwarning = lambda text, *_, **__: print("warning:", text, file=sys.stderr)
            yield
    except (ImportError, OSError, ValueError) as error:
        fail(parser, str(error))


@contextmanager
def saving(parser: argparse.ArgumentParser, args: argparse.Namespace) -> Iterator[None]:
    """Around code that writes under `--out`: on a full disk, exit with the cure."""
    try:
        yield
    except BrokenPipeError:  # Of the progress bar, and not of the disk.
        raise
    except OSError as error:
        again = "with --resume" if "resume" in args else "again"
        fail(
            parser,
            f"cannot write in {args.out} ({error.strerror or error}). What was saved before is "
            f"whole. If the disk is full, make room there and in {tempfile.gettempdir()}, and run "
            f"the command {again}. Give another --out if that folder cannot be used.",
        )


def fail(parser: argparse.ArgumentParser, problem: str) -> NoReturn:
    """`parser.error` without the usage, for what is wrong with files rather than with flags."""
    parser.exit(2, f"{parser.prog}: error: {problem}\n")


def data_flags(task: str) -> list[str]:
    """The attributes of the parsed flags that say where the data is and how to read it."""
    columns = [f"{role.name}_column" for role in ROLES[task]]
    shapes = ["pair_column", "label_separator"] if task == "classify" else []
    return ["data", *_FILE_FLAGS, *_FORM_FLAGS, *columns, *shapes]


def make_out_folder(parser: argparse.ArgumentParser, args: argparse.Namespace) -> None:
    """Make `--out`, or exit: now, rather than after training, if results cannot be saved there."""
    with saving(parser, args):
        args.out.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryFile(dir=args.out) as file:
            file.write(b"A full disk still takes an empty file.")


def check_out_file(path: Path, inputs: list[Path]) -> None:
    """Make the folder of an output file. Refuse one that would take the place of an input."""
    if path.is_dir():
        raise ValueError(f"--out is a folder. Name a file, as in {path / 'answers.csv'}")
    if path.exists() and any(other.exists() and path.samefile(other) for other in inputs):
        raise ValueError(f"--out would overwrite {path}, which is an input. Name another file.")
    path.parent.mkdir(parents=True, exist_ok=True)


def non_negative(text: str) -> float:
    """The type of a flag that is a number of 0 or more."""
    if not re.fullmatch(r"\d+\.?\d*|\.\d+", text):
        raise argparse.ArgumentTypeError(f"must be a number from 0, such as 0.6, not {text!r}")
    return float(text)


class _OneOrSeveral(argparse.Action):
    """Stores a lone value as it is, and several as a list."""

    def __call__(self, parser: Any, namespace: Any, values: Any, option: Any = None) -> None:
        setattr(namespace, self.dest, values if values[1:] else values[0])


def _count(text: str) -> int:
    if not text.isdecimal() or int(text) < 1:
        raise argparse.ArgumentTypeError(f"must be a whole number from 1, not {text!r}")
    return int(text)


def _seed(text: str) -> int:
    if not text.isdecimal() or int(text) >= 2**31:
        raise argparse.ArgumentTypeError(f"must be a whole number from 0 to 2^31 - 1, not {text!r}")
    return int(text)


def _path(text: str) -> Path:
    if not text:  # An unset shell variable would otherwise mean the current folder.
        raise argparse.ArgumentTypeError("the path is empty")
    return Path(text).expanduser()


def _column(text: str) -> str | int:
    return int(text) if text.isdecimal() else text


def _check_flags(parser: argparse.ArgumentParser, args: argparse.Namespace) -> None:
    names = [name for name in data_flags(args.task) if name != "data"]
    given = [f"--{name}".replace("_", "-") for name in names if getattr(args, name) is not None]
    if given and args.data:
        parser.error(f"{given[0]} is for your own files, so it cannot go with --data")
    if given and not (args.train and args.test):
        parser.error("your own files need both --train and --test")
    for flag in _FILE_FLAGS:
        if len(getattr(args, flag) or []) > 2:
            parser.error(f"--{flag} takes one table, or two aligned files")
