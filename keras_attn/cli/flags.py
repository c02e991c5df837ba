"""The data that a script's flags ask for, and plain messages about what is wrong with it."""

import argparse
import sys
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from typing import TYPE_CHECKING, NoReturn

from keras_attn.cli.forecasting import etth1, made_up_series
from keras_attn.cli.own_corpus import read_own_corpus
from keras_attn.data.corpora.loaders import load_corpus
from keras_attn.data.series import read_series
from keras_attn.data.splits import Corpus

if TYPE_CHECKING:
    import pandas as pd

_FILES = ("train", "test", "valid")
_COLUMNS = [f"{x}_column" for x in ("text", "pair", "aspect", "label", "source", "target", "time")]
_FORM = ("encoding", "separator", "quote", "label_separator", "columns", "date_format", "decimal")
# The parsed flags that say where the user's data is and how to read it.
DATA_FLAGS = (*_FILES, *_COLUMNS, *_FORM, "missing")


def read_corpus(parser: argparse.ArgumentParser, args: argparse.Namespace, default: str) -> Corpus:
    """Return the corpus that the flags ask for, or else the one named `default`; or exit.

    A user's test file keeps every record, with `""` for whatever is missing. The validation split
    is empty if the training data is too small to spare a row.
    """
    if _own_file_flags(parser, args) and not (args.train and args.test):
        parser.error("your own files need both --train and --test")
    for flag in _FILES:
        if len(getattr(args, flag) or []) > 2:
            parser.error(f"--{flag} takes one table, or two aligned files")
    with plain_messages(parser):
        return read_own_corpus(args) if args.train else load_corpus(args.data or default)


def load_series(parser: argparse.ArgumentParser, args: argparse.Namespace) -> "pd.DataFrame":
    """Return the series that the flags ask for, or else a made-up one; or exit."""
    options = _own_file_flags(parser, args)
    if options and not args.train:
        parser.error("your own file needs --train")
    with plain_messages(parser):
        if args.train:
            return read_series(options.pop("train"), **options)
        return etth1() if args.data else made_up_series()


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


def fail(parser: argparse.ArgumentParser, problem: str) -> NoReturn:
    """`parser.error` without the usage, for what is wrong with files rather than with flags."""
    parser.exit(2, f"{parser.prog}: error: {problem}\n")


def _own_file_flags(parser: argparse.ArgumentParser, args: argparse.Namespace) -> dict:
    given = {x: value for x in DATA_FLAGS if (value := getattr(args, x, None)) is not None}
    if given and args.data:
        flag = f"--{next(iter(given))}".replace("_", "-")
        parser.error(f"{flag} is for your own files, so it cannot go with --data")
    return given
