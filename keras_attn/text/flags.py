"""The command-line flags that the example scripts share."""

import argparse
import csv
import tempfile
from pathlib import Path

from keras_attn.text.aspects import read_aspects
from keras_attn.text.corpora import LOADERS, load_corpus
from keras_attn.text.splits import Corpus, Split, split_validation


def example_parser(task: str, description: str | None) -> argparse.ArgumentParser:
    """Return a parser with the shared flags. `task` is `classify`, `translate` or `aspect`."""
    parser = argparse.ArgumentParser(description=description)
    parser.set_defaults(task=task)
    parser.add_argument("--data", choices=list(LOADERS[task]), help="a named corpus")
    parser.add_argument("--train", type=Path, metavar="FILE")
    parser.add_argument("--test", type=Path, metavar="FILE")
    parser.add_argument("--valid", type=Path, metavar="FILE")
    parser.add_argument("--out", type=Path, default=Path("runs", task), metavar="DIR")
    parser.add_argument("--epochs", type=int, metavar="N")
    parser.add_argument("--seed", type=int, default=0, metavar="N")
    return parser


def read_corpus(parser: argparse.ArgumentParser, args: argparse.Namespace, default: str) -> Corpus:
    """Return the corpus that the flags ask for, and make `--out`; or exit with a message."""
    if bool(args.train) != bool(args.test) or (args.data and args.train):
        parser.error("give either --data, or both --train and --test")
    try:
        args.out.mkdir(parents=True, exist_ok=True)
        tempfile.TemporaryFile(dir=args.out).close()
        if not args.train:
            return load_corpus(args.data or default)
        train, test = _read(args.train, args.task), _read(args.test, args.task)
        if args.valid:
            return Corpus(train, _read(args.valid, args.task), test)
        return Corpus(*split_validation(train, keep_classes=args.task != "translate"), test)
    except (ImportError, OSError, ValueError) as error:
        parser.exit(2, f"{parser.prog}: error: {error}\n")


def _read(path: Path, task: str) -> Split:
    if task == "aspect":
        return read_aspects(path)
    first, second = ("text", "label") if task == "classify" else ("source", "target")
    with path.open(encoding="utf-8-sig", newline="") as file:
        rows = list(csv.DictReader(file, delimiter="\t" if path.suffix == ".tsv" else ","))
    return Split([row[first] for row in rows], [row.get(second, "") for row in rows])
