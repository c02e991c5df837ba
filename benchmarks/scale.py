"""Print the CPU time of each stage of the text pipeline at 100,000 and 1,000,000 rows.

A stage that scales linearly has a ratio near 10. Run: python benchmarks/scale.py
"""

import argparse
import csv
import json
import random
import string
import tempfile
import time
from collections.abc import Callable
from pathlib import Path

from keras_attn import TextClassifier, Tokenizer, read_labelled
from keras_attn.data.splits import Split, split_validation

# A stage prepares what it needs from the rows and a scratch folder, and returns the work to time.
Stage = Callable[[Split, Path], Callable[[], object]]


def read_csv(rows: Split, folder: Path, separator: str = ",") -> Callable[[], object]:
    path = folder / "rows.csv"
    with path.open("w", encoding="utf-8", newline="") as file:
        csv.writer(file, delimiter=separator).writerows(
            [("text", "label"), *zip(*rows, strict=True)]
        )
    return lambda: read_labelled(path)


def read_json_lines(rows: Split, folder: Path) -> Callable[[], object]:
    path = folder / "rows.jsonl"
    with path.open("w", encoding="utf-8") as file:
        for text, label in zip(*rows, strict=True):
            print(json.dumps({"text": text, "label": label}), file=file)
    return lambda: read_labelled(path)


def batch_one_epoch(rows: Split, folder: Path) -> Callable[[], object]:
    model = TextClassifier.for_corpus(*(column[:5000] for column in rows))
    return lambda: sum(1 for _ in model.dataset(*rows))


STAGES: dict[str, Stage] = {
    "read CSV": read_csv,
    "read TSV": lambda rows, folder: read_csv(rows, folder, "\t"),
    "read JSON Lines": read_json_lines,
    "split off validation": lambda rows, _: lambda: split_validation(rows, keep_classes=True),
    "train the tokenizer": lambda rows, _: lambda: Tokenizer.train(rows.inputs),
    "tokenize, and batch one epoch": batch_one_epoch,
}


def make_rows(count: int) -> Split:
    """Return texts of 3 to 30 made-up words, some with commas, quotes or accents, in 20 classes."""
    rng = random.Random(0)
    letters = string.ascii_lowercase * 4 + 'é,"'
    words = ["".join(rng.choices(letters, k=rng.randint(2, 9))) for _ in range(20_000)]
    texts = [" ".join(rng.choices(words, k=rng.randint(3, 30))) for _ in range(count)]
    return Split(texts, [f"class {rng.randrange(20)}" for _ in range(count)])


def seconds(stage: Stage, rows: Split) -> float:
    with tempfile.TemporaryDirectory() as folder:
        work = stage(rows, Path(folder))
        start = time.process_time()
        work()
        return time.process_time() - start


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rows", type=int, default=100_000, help="the smaller size")
    count = parser.parse_args().rows
    small, large = make_rows(count), make_rows(10 * count)

    print(f"| stage | {count:,} rows | {10 * count:,} rows | ratio |\n|---|---|---|---|")
    for name, stage in STAGES.items():
        short, long = seconds(stage, small), seconds(stage, large)
        print(f"| {name} | {short:.2f} s | {long:.2f} s | {long / short:.1f} |", flush=True)


if __name__ == "__main__":
    main()
