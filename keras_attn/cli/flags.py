"""The data that a script's flags ask for, and plain messages about what is wrong with it."""

import argparse
import re
import sys
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from itertools import chain
from pathlib import Path
from typing import TYPE_CHECKING, NoReturn

from keras_attn.cli.forecasting import made_up_series
from keras_attn.data.corpora.loaders import corpus_file, load_corpus
from keras_attn.data.readers import read_split
from keras_attn.data.reading.columns import Request
from keras_attn.data.reading.files import excerpt, refusal, some, warn
from keras_attn.data.reading.tables import Form
from keras_attn.data.series import read_series
from keras_attn.data.splits import Corpus, Split, labels_of, select, split_validation

if TYPE_CHECKING:
    import pandas as pd

_ROLES = ("text", "pair", "aspect", "label", "source", "target")
_FORM = ("encoding", "separator", "quote", "label_separator")
_SERIES = ("time_column", "columns", "date_format", "decimal", "missing")
# The parsed flags that say where the user's data is and how to read it.
DATA_FLAGS = ("train", "test", "valid", *(f"{x}_column" for x in _ROLES), *_FORM, *_SERIES)
_ETTH1_ROWS = 14_400  # Papers use the first 20 months of 30 days.


def read_corpus(parser: argparse.ArgumentParser, args: argparse.Namespace, default: str) -> Corpus:
    """Return the corpus that the flags ask for, or else the one named `default`; or exit.

    A user's test file keeps every record, with `""` for whatever is missing. The validation split
    is empty if the training data is too small to spare a row.
    """
    if _own_file_flags(parser, args) and not (args.train and args.test):
        parser.error("your own files need both --train and --test")
    if any(len(paths or []) > 2 for paths in (args.train, args.test, args.valid)):
        parser.error("--train, --test and --valid each take one table, or two aligned files")
    with plain_messages(parser):
        return _own_corpus(args) if args.train else load_corpus(args.data or default)


def load_series(parser: argparse.ArgumentParser, args: argparse.Namespace) -> "pd.DataFrame":
    """Return the series that the flags ask for, or else a made-up one; or exit."""
    options = _own_file_flags(parser, args)
    if options and not args.train:
        parser.error("your own file needs --train")
    with plain_messages(parser):
        if args.train:
            return read_series(options.pop("train"), **options)
        if args.data:
            return read_series(corpus_file("etth1/ETTh1.csv"))[:_ETTH1_ROWS]
    return made_up_series()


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


def _own_corpus(args: argparse.Namespace) -> Corpus:
    """Read the training file first, since it settles doubts about the others."""
    columns = {x: getattr(args, f"{x}_column") for x in _ROLES if f"{x}_column" in args}
    columns = {x: at for x, at in columns.items() if x != "pair" or at is not None}
    form = Form(args.encoding, args.separator, args.quote)
    request = Request(form, columns, getattr(args, "label_separator", None))
    train, has_classes = read_split(args.train, request), not request.is_parallel
    classes = {label for output in train.outputs for label in labels_of(output)}
    if has_classes and not request.takes_lists and len(classes) < 2:
        problem = f"every row has the label {excerpt(train.outputs[0])}, a single class."
        raise refusal(args.train[0], None, f"{problem} Add other rows, or check --label-column.")
    # Chinese has no spaces to split at, so sacrebleu scores it by character.
    chinese = sum(not has_classes and bool(re.search("[\u3400-\u9fff]", x)) for x in train.outputs)
    bleu_tokenizer = "zh" if chinese > len(train.outputs) / 2 else "13a"

    def known_rows(path: Path, rows: Split, outcome: str) -> Split:
        unseen = [sorted(set(labels_of(x)) - classes - {""}) * has_classes for x in rows.outputs]
        if names := [excerpt(x) for x in dict.fromkeys(chain(*unseen))]:
            count = f"{sum(map(bool, unseen)):,} of {len(unseen):,} rows"
            warn(path, f"{count} have labels never seen in training, and {outcome}: {some(names)}.")
        return select(rows, [i for i, labels in enumerate(unseen) if not labels])

    test = read_split(args.test, request, is_test=True)
    known_rows(args.test[0], test, "count as wrong")
    if not args.valid:
        train, valid = split_validation(train, keep_classes=has_classes)
        if not valid.inputs:
            outcome = "so there is no validation unless you give --valid. The last epoch is kept"
            warn(args.train[0], f"no row can be spared from training, {outcome}.")
    else:  # A model has no loss for a class that it lacks.
        valid = known_rows(args.valid[0], read_split(args.valid, request), "do not validate")
        if not valid.inputs:
            problem = "none of its labels is in the training data. Spell them alike."
            raise refusal(args.valid[0], None, problem)
    return Corpus(train, valid, test, bleu_tokenizer)
