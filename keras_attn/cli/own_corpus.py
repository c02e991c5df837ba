"""A corpus from the user's own files, as the flags name them."""

import argparse
import re
from dataclasses import replace
from itertools import chain
from pathlib import Path

from keras_attn.data.aspects import read_aspects
from keras_attn.data.readers import read_aligned, read_columns
from keras_attn.data.reading.messages import excerpt, refusal, some, warn
from keras_attn.data.reading.roles import (
    ASPECT,
    LABEL,
    SOURCE,
    TARGET,
    TEXT,
    Request,
    labelled_roles,
)
from keras_attn.data.reading.tables import Form
from keras_attn.data.splits import Corpus, Split, labels_of, select, split_validation

_ROLES = {"translate": (SOURCE, TARGET), "aspect": (TEXT, ASPECT, LABEL)}
_CHINESE = re.compile("[\u3400-\u9fff]")


def read_own_corpus(args: argparse.Namespace) -> Corpus:
    """Read the training file first, since it settles doubts about the others."""
    request = _request(args)
    has_classes = args.task != "translate"
    rows = read_split(args.train, request)
    if has_classes and not request.takes_lists and len(set(rows.outputs)) < 2:
        problem = f"every row has the label {excerpt(rows.outputs[0])}, so there is a single class."
        cure = "Training needs at least two: add rows, or check --label-column."
        raise refusal(args.train[0], None, f"{problem} {cure}")
    test = read_split(args.test, replace(request, is_test=True))
    if has_classes:
        _report_unseen(args.test[0], test, _classes(rows), "count as wrong")

    if not args.valid:
        train, valid = split_validation(rows, keep_classes=has_classes)
        if not valid.inputs:
            outcome = "so there is no validation unless you give --valid. The last epoch is kept"
            warn(args.train[0], f"no row can be spared from training, {outcome}.")
    else:
        train, valid = rows, read_split(args.valid, request)
        if has_classes:
            valid = _known_classes_only(args.valid[0], valid, _classes(train))
    return Corpus(train, valid, test, _bleu_tokenizer([] if has_classes else rows.outputs))


def _request(args: argparse.Namespace) -> Request:
    form = Form(args.encoding, args.separator, args.quote)
    if args.task == "classify":
        roles = labelled_roles(args.text_column, args.pair_column, args.label_column)
        return Request(roles, form, label_separator=args.label_separator)
    return Request(tuple(x.at(getattr(args, f"{x.name}_column")) for x in _ROLES[args.task]), form)


def read_split(paths: list[Path], request: Request) -> Split:
    """Read one table, or two aligned files."""
    if ASPECT.name in request.names:
        return read_aspects(paths[0], request)
    if len(paths) == 2:
        return Split(*read_aligned(paths[0], paths[1], request))
    return Split(*read_columns(paths[0], request))


def _classes(rows: Split) -> set[str]:
    return {label for output in rows.outputs for label in labels_of(output)}


def _report_unseen(path: Path, rows: Split, classes: set[str], outcome: str) -> None:
    unseen = [[x for x in labels_of(output) if x and x not in classes] for output in rows.outputs]
    if any(unseen):
        names = some([excerpt(label) for label in dict.fromkeys(chain(*unseen))])
        count = f"{sum(map(bool, unseen)):,} of {len(rows.outputs):,} rows"
        warn(path, f"{count} have labels never seen in training, and {outcome}: {names}.")


def _known_classes_only(path: Path, rows: Split, classes: set[str]) -> Split:
    """A model has no loss for a class that it lacks."""
    known = [i for i, output in enumerate(rows.outputs) if classes.issuperset(labels_of(output))]
    if not known:
        raise refusal(path, None, "none of its labels is in the training data. Spell them alike.")
    _report_unseen(path, rows, classes, "are left out of validation")
    return select(rows, known)


def _bleu_tokenizer(targets: list[str]) -> str:
    """Chinese has no spaces to split at, so sacrebleu scores it by character."""
    chinese = sum(1 for target in targets if _CHINESE.search(target))
    return "zh" if chinese > len(targets) / 2 else "13a"
