"""A corpus as three splits, and holding rows out of one."""

import random
from collections import Counter, defaultdict
from typing import Any, NamedTuple

ASPECT_MARK = "$T$"


class Split(NamedTuple):
    """Inputs (texts, pairs of texts, or `(text, aspect)`), and a string or labels for each."""

    inputs: list[Any]
    outputs: list[Any]


class Corpus(NamedTuple):
    """Training, validation and test rows, and sacrebleu's name for how to tokenise outputs."""

    train: Split
    valid: Split
    test: Split
    bleu_tokenizer: str = "13a"


def hold_out(rows: Split, size: int, *, keep_classes: bool) -> tuple[Split, Split]:
    """Return `(rest, held)`, with about `size` rows held. The choice is the same on every run.

    Rows of one text stay together, and something always stays in `rest`: with `keep_classes`,
    a row of every class.
    """
    groups = defaultdict(list)
    for index, item in enumerate(rows.inputs):
        text = item if isinstance(item, str) else item[0].replace(ASPECT_MARK, item[1])
        groups[" ".join(text.casefold().split())].append(index)
    shuffled = list(groups.values())
    random.Random(0).shuffle(shuffled)

    classes = [labels_of(output) if keep_classes else [""] for output in rows.outputs]
    remaining = Counter(name for names in classes for name in names)
    held: set[int] = set()
    for group in shuffled:
        if len(held) >= size:
            break
        taken = Counter(name for index in group for name in classes[index])
        # One text repeated all over a file must not become most of the held rows.
        fits = not held or len(held) + len(group) <= 2 * size
        if fits and all(remaining[name] > count for name, count in taken.items()):
            remaining.subtract(taken)
            held.update(group)
    rest = [index for index in range(len(classes)) if index not in held]
    return select(rows, rest), select(rows, sorted(held))


def split_validation(rows: Split, *, keep_classes: bool) -> tuple[Split, Split]:
    """Return `(train, valid)`. The second is empty if no row can be spared."""
    count = len(rows.inputs)
    # A tenth up to 500 rows, then a twentieth up to 1,000: more would only slow each epoch.
    size = max(1, min(count // 10, 500), min(count // 20, 1000))
    return hold_out(rows, size, keep_classes=keep_classes)


def labels_of(output: str | list[str]) -> list[str]:
    return output if isinstance(output, list) else [output]


def select(rows: Split, indices: list[int]) -> Split:
    return Split([rows.inputs[i] for i in indices], [rows.outputs[i] for i in indices])
