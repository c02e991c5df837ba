"""A corpus from the user's own files, as the flags name them."""

import argparse
import re
from collections import Counter
from dataclasses import replace
from pathlib import Path

from keras_attn.data.aspects import read_aspects
from keras_attn.data.readers import read_aligned, read_columns
from keras_attn.data.reading.messages import excerpt, refusal, some, warn
from keras_attn.data.reading.request import ASPECT, LABEL, SOURCE, TARGET, TEXT, Request
from keras_attn.data.splits import Corpus, Split, select, split_validation

ROLES = {"classify": (TEXT, LABEL), "translate": (SOURCE, TARGET), "aspect": (TEXT, ASPECT, LABEL)}
_CHINESE = re.compile("[\u3400-\u9fff]")


def read_own_corpus(args: argparse.Namespace) -> Corpus:
    """Read the training file first, since it settles doubts about the others."""
    roles = tuple(role.at(getattr(args, f"{role.name}_column")) for role in ROLES[args.task])
    request = Request(roles, args.encoding, args.separator, args.quote)
    has_classes = args.task != "translate"
    rows = _read(args.train, request)
    if has_classes and len(set(rows.outputs)) < 2:
        problem = f"every row has the label {excerpt(rows.outputs[0])}, so there is a single class."
        cure = "Training needs at least two: add rows, or check --label-column."
        raise refusal(args.train[0], None, f"{problem} {cure}")
    test = _read(args.test, replace(request, is_test=True))
    if has_classes:
        _report_unseen(args.test[0], test, set(rows.outputs), "count as wrong")

    if not args.valid:
        train, valid = split_validation(rows, keep_classes=has_classes)
    else:
        train, valid = rows, _read(args.valid, request)
        if has_classes:
            valid = _known_classes_only(args.valid[0], valid, set(train.outputs))
    return Corpus(train, valid, test, _bleu_tokenizer(rows.outputs))


def _read(paths: list[Path], request: Request) -> Split:
    if ASPECT.name in request.names:
        return read_aspects(paths[0], request)
    if len(paths) == 2:
        return Split(*read_aligned(paths[0], paths[1], request))
    return Split(*read_columns(paths[0], request))


def _report_unseen(path: Path, rows: Split, classes: set[str], outcome: str) -> None:
    unseen = Counter(label for label in rows.outputs if label and label not in classes)
    if unseen:
        names = some([excerpt(label) for label in unseen])
        count = f"{unseen.total():,} of {len(rows.outputs):,} rows"
        warn(path, f"{count} have labels never seen in training, and {outcome}: {names}.")


def _known_classes_only(path: Path, rows: Split, classes: set[str]) -> Split:
    """A model has no loss for a class that it lacks."""
    known = [index for index, label in enumerate(rows.outputs) if label in classes]
    if not known:
        raise refusal(path, None, "none of its labels is in the training data. Spell them alike.")
    _report_unseen(path, rows, classes, "are left out of validation")
    return select(rows, known)


def _bleu_tokenizer(targets: list[str]) -> str:
    """Chinese has no spaces to split at, so sacrebleu scores it by character."""
    chinese = sum(1 for target in targets if _CHINESE.search(target))
    return "zh" if chinese > len(targets) / 2 else "13a"
