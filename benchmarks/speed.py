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
from typing import Any

WAYS = ("Keras graph", "Keras XLA", "PyTorch", "ours", "ours, any length")
HEADINGS = (*WAYS, "speed-up", "at any length")


def cells(times: dict[str, Any]) -> list[str]:
    """Each way's time, and our two beside the better of Keras's."""
    peer = min(times[way].median for way in WAYS[:2])
    each = [times[way].in_milliseconds() if way in times else "" for way in WAYS]
    return [*each, *(f"{peer / times[way].median:.2f}×" for way in WAYS[3:])]


def padded_rows() -> Iterator[list[str]]:
    from workloads.layers import bahdanau, block, encoder
    from workloads.padded import compare, log_normal, uniform

    works: dict[str, tuple[Callable, Any]] = {
        "block, questions: B64 T64 D128": (partial(block, 64, 64, 128, 512), log_normal(2.45, 0.5)),
        "block, reviews: B32 T512 D128": (partial(block, 32, 512, 128, 512), log_normal(5.2, 0.62)),
        "block, sentences: B64 T36 D256": (partial(block, 64, 36, 256, 1024), log_normal(2.9, 0.5)),
        "block, by length: B120 T16 D128": (partial(block, 120, 16, 128, 256), uniform(16, 14)),
        "block, no padding: B32 T128 D256": (partial(block, 32, 128, 256, 1024), None),
        "Bahdanau: B16 T128 U256": (partial(bahdanau, 16, 128, 256), None),
        "Bahdanau, padded": (partial(bahdanau, 16, 128, 256), uniform(128)),
        "BiLSTM: B32 T200 D128 U64": (partial(encoder, "lstm", 32, 200, 128, 64), None),
        "BiLSTM, padded": (partial(encoder, "lstm", 32, 200, 128, 64), uniform(200)),
        "BiGRU: B32 T200 D128 U64": (partial(encoder, "gru", 32, 200, 128, 64), None),
    }
    yield ["work", "real tokens", *HEADINGS]
    for name, (make, lengths) in works.items():
        share, times = compare(make(), lengths)
        yield [name, f"{share:.0%}", *cells(times)]


def compiled_rows() -> Iterator[list[str]]:
    from workloads.compiled import compare
    from workloads.padded import log_normal, uniform

    works = {
        "questions: B64 T64 D128": (64, 64, 128, log_normal(2.45, 0.5)),
        "reviews: B32 T512 D128": (32, 512, 128, log_normal(5.2, 0.62)),
        "no padding: B32 T128 D256": (32, 128, 256, uniform(128, 128)),
    }
    yield ["batch", "real tokens", "Keras", "ours", "speed-up", "first step, ours over Keras's"]
    for name, sizes in works.items():
        share, times = compare(*sizes)
        peer, ours = times.values()
        ratios = f"{peer.median / ours.median:.2f}×", f"{ours.first / peer.first:.1f}×"
        yield [name, f"{share:.0%}", peer.in_milliseconds(), ours.in_milliseconds(), *ratios]


def layer_rows() -> Iterator[list[str]]:
    from workloads import layers, padded

    works: dict[str, Callable] = {
        "multi-head B64 T32 D256 H4": partial(layers.multi_head, 64, 32, 256, 4),
        "multi-head B32 T128 D512 H8": partial(layers.multi_head, 32, 128, 512, 8),
        "causal B1 T4096 D512 H8": partial(layers.multi_head, 1, 4096, 512, 8, causal=True),
        "`window=64` B1 T4096 D256 H4": partial(layers.multi_head, 1, 4096, 256, 4, window=64),
        "`LocalAttention(64)` B1 T4096 D256": partial(layers.local, 1, 4096, 256),
    }
    yield ["work", *HEADINGS]
    for name, make in works.items():
        yield [name, *cells(padded.compare(make())[1])]


def overhead_rows() -> Iterator[list[str]]:
    from workloads import overheads

    yield ["work", "Keras", "PyTorch", "ours", "speed-up"]
    eager = {way: x.median for way, x in overheads.eager_calls(8, 32, 64).items()}
    each = (f"{1e3 * eager[way]:.1f} ms" for way in ("Keras", "PyTorch", "ours"))
    yield ["an eager call on (8, 32, 64)", *each, f"{eager['Keras'] / eager['ours']:.2f}×"]
    peer, ours = overheads.first_steps().values()
    waits = f"{peer:.1f} s", "", f"{ours:.1f} s", f"{peer / ours:.2f}×"
    yield ["the first step of `fit`, six blocks", *waits]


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


def rounding_rows() -> Iterator[list[str]]:
    from workloads import training

    shapes, pairs = training.rounding_of_an_epoch()
    yield ["an epoch of", "compilations", "pairs scored, over those of the batches"]
    yield ["`TransformerTranslator` on Multi30k", str(shapes), f"{pairs:.2f}×"]


def decoding_rows() -> Iterator[list[str]]:
    from workloads import decoding

    yield ["sentences", "CTranslate2", "ours", "ours without XLA", "speed", "without XLA"]
    for batch, times in decoding.compare((1, 32)).items():
        peer, *ours = times.values()
        ratios = (f"{peer.median / way.median:.2f}×" for way in ours)
        yield [str(batch), *(way.in_milliseconds() for way in times.values()), *ratios]


ONEDNN, NO_ONEDNN = {"TF_ENABLE_ONEDNN_OPTS": "1"}, {"TF_ENABLE_ONEDNN_OPTS": "0"}

# The rows of each table, and the variables to set before Keras loads.
NAMES: dict[str, tuple[Callable[[], Iterable[list[str]]], dict[str, str]]] = {
    "compiled": (compiled_rows, ONEDNN),
    "compiled-on-jax": (compiled_rows, {"KERAS_BACKEND": "jax"}),
    "padded": (padded_rows, ONEDNN),
    "padded-without-onednn": (padded_rows, NO_ONEDNN),
    "overheads": (overhead_rows, ONEDNN),
    "layers": (layer_rows, ONEDNN),
    "layers-without-onednn": (layer_rows, NO_ONEDNN),
    "growth": (growth_rows, ONEDNN),
    "options": (option_rows, ONEDNN),
    "training": (training_rows, ONEDNN),
    "rounding": (rounding_rows, {}),
    "decoding": (decoding_rows, ONEDNN),
}


def print_table(name: str) -> None:
    rows, variables = NAMES[name]
    os.environ.update(variables)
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
