"""Time the layers, training and decoding beside their peers, for docs/performance.md.

Run it on an idle machine: python benchmarks/speed.py [NAME ...]
It needs the `benchmarks` extra, and the Multi30k and polarity corpora for `training`.
"""

import argparse
import multiprocessing
import os
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import ProcessPoolExecutor
from functools import partial


def layer_rows() -> Iterator[list[str]]:
    from workloads import layers

    works: dict[str, Callable] = {
        "multi-head B64 T32 D256 H4": partial(layers.multi_head, 64, 32, 256, 4),
        "multi-head B32 T128 D512 H8": partial(layers.multi_head, 32, 128, 512, 8),
        "causal B1 T4096 D512 H8": partial(layers.multi_head, 1, 4096, 512, 8, causal=True),
        "`window=64` B1 T4096 D256 H4": partial(layers.multi_head, 1, 4096, 256, 4, window=64),
        "`LocalAttention(64)` B1 T4096 D256": partial(layers.local, 1, 4096, 256),
        "Bahdanau B16 Q128 K128 U256": partial(layers.bahdanau, 16, 128, 256),
    }
    ways = ("Keras graph", "Keras XLA", "PyTorch", "ours", "ours, any length")
    yield ["work", *ways, "speed-up", "at any length"]
    for name, make in works.items():
        times = layers.compare(make())
        peer = min(times[way].median for way in ways[:2])
        cells = [times[way].in_milliseconds() if way in times else "" for way in ways]
        yield [name, *cells, *(f"{peer / times[way].median:.2f}×" for way in ways[3:])]


def growth_rows() -> Iterator[list[str]]:
    from workloads import growth, layers

    works: dict[str, tuple[Callable, tuple[int, ...]]] = {
        "causal B1 D256 H4": (
            partial(layers.multi_head, 1, width=256, heads=4, causal=True),
            (1638, 16384),
        ),
        "`window=64` B1 D256 H4": (
            partial(layers.multi_head, 1, width=256, heads=4, window=64),
            (4096, 40960),
        ),
        "`LocalAttention(64)` B1 D256": (partial(layers.local, 1, width=256), (4096, 40960)),
        "Bahdanau B4 U256": (partial(layers.bahdanau, 4, units=256), (102, 1024)),
    }
    yield ["work", "lengths", "ms", "GiB", "time grows", "Keras's GiB at the shorter"]
    for name, (make, lengths) in works.items():
        (short, small), (long, large) = (growth.measure(partial(make, n)) for n in lengths)
        _, peer = growth.measure(partial(make, lengths[0]), peer=True)
        yield [
            name,
            " → ".join(f"{n:,}" for n in lengths),
            f"{1e3 * short:,.0f} → {1e3 * long:,.0f}",
            f"{small:.2f} → {large:.2f}",
            f"{long / short:.1f}×",
            f"{peer:.2f}",
        ]


def option_rows() -> Iterator[list[str]]:
    from workloads import growth, layers

    yield ["causal B1 T16384 D256 H4, with", "GiB", "seconds", "beside none"]
    plain = 0.0
    for option in ("none", "ALiBi", "a learnt table", "segments"):
        seconds, memory = growth.measure(partial(layers.causal_with, option, 16384, 256, 4))
        plain = plain or seconds
        yield [option, f"{memory:.2f}", f"{seconds:.1f}", f"{seconds / plain:.1f}×"]


def training_rows() -> Iterator[list[str]]:
    from workloads import training

    yield ["an epoch of", "peer", "its time", "ours", "speed-up"]
    for name, compare in {
        "`DocumentClassifier` on polarity": training.compare_document_classifiers,
        "`TransformerTranslator` on Multi30k": training.compare_translators,
    }.items():
        times = compare()
        ours = times.pop("ours")
        for way, peer in times.items():
            ratio = f"{peer.median / ours.median:.2f}×"
            yield [name, way, peer.in_seconds(), ours.in_seconds(), ratio]


def decoding_rows() -> Iterator[list[str]]:
    from workloads import decoding

    yield ["sentences", "CTranslate2", "ours", "ours without XLA", "speed", "without XLA"]
    for batch, times in decoding.compare((1, 32)).items():
        peer, *ours = times.values()
        ratios = (f"{peer.median / way.median:.2f}×" for way in ours)
        yield [str(batch), *(way.in_milliseconds() for way in times.values()), *ratios]


# The rows of each table, and whether oneDNN is on.
NAMES: dict[str, tuple[Callable[[], Iterable[list[str]]], bool]] = {
    "layers": (layer_rows, True),
    "layers-without-onednn": (layer_rows, False),
    "growth": (growth_rows, True),
    "options": (option_rows, True),
    "training": (training_rows, True),
    "decoding": (decoding_rows, True),
}


def print_table(name: str) -> None:
    rows, onednn = NAMES[name]
    os.environ["TF_ENABLE_ONEDNN_OPTS"] = str(int(onednn))  # Read once, as TensorFlow loads.
    print(f"\n{name}\n")
    for number, row in enumerate(rows()):
        print("|", " | ".join(row), "|", flush=True)
        if number == 0:
            print("|---" * len(row) + "|")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", metavar="NAME", help=f"any of {', '.join(NAMES)}")
    names = parser.parse_args().names or list(NAMES)
    if unknown := [name for name in names if name not in NAMES]:
        parser.error(f"there is no table {unknown[0]!r}. Choose from {', '.join(NAMES)}.")
    for name in names:
        with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as process:
            process.submit(print_table, name).result()


if __name__ == "__main__":
    main()
