"""Train each model through its example script, with and without attention, and print its scores.

Without attention, every score is held at zero. Every key then weighs the same, so the model
reads a plain mean, and all else about it and its training is unchanged.

Run: python benchmarks/quality.py [NAME ...] [--seed N ...]
"""

import argparse
import re
import runpy
import subprocess
import sys
from pathlib import Path
from statistics import mean, stdev
from typing import Any
from unittest import mock

EXAMPLES = Path(__file__).parent.parent / "examples"
PLAIN = "-plain"  # After a name: the same run without attention.
VECTORS = "--vectors sentence-transformers/all-mpnet-base-v2"
PENALTY = "--length-penalty 0.6"  # The same for all, so that they differ only in the model.
MINILM = "--encoder sentence-transformers/all-MiniLM-L6-v2"
MULTILINGUAL = "--encoder sentence-transformers/paraphrase-multilingual-MiniLM-L12-v2"

RUNS = {
    "docstrings": "classify.py",
    "dates": f"translate.py {PENALTY}",
    "banking77": "classify.py --data banking77",
    "banking77-structured": "classify.py --data banking77 --model structured",
    "banking77-multidim": "classify.py --data banking77 --model multidim",
    "banking77-transformer": "classify.py --data banking77 --model transformer",
    "trec": "classify.py --data trec",
    "trec-vectors": f"classify.py --data trec {VECTORS}",
    "waimai": "classify.py --data waimai",
    "polarity": "classify.py --data polarity --model hierarchical",
    "polarity-vectors": f"classify.py --data polarity --model hierarchical {VECTORS}",
    "semeval14": "aspect.py --data semeval14",
    "semeval14-vectors": f"aspect.py --data semeval14 {VECTORS}",
    "goemotions": "classify.py --data goemotions",
    "sick": "classify.py --data sick",
    "banking77-encoder": f"classify.py --data banking77 {MINILM}",
    "trec-encoder": f"classify.py --data trec {MINILM}",
    "semeval14-encoder": f"aspect.py --data semeval14 {MINILM}",
    "goemotions-encoder": f"classify.py --data goemotions {MINILM}",
    "sick-encoder": f"classify.py --data sick {MINILM}",
    "waimai-encoder": f"classify.py --data waimai {MULTILINGUAL}",
    "multi30k": f"translate.py --data multi30k {PENALTY}",
    "multi30k-paper": "translate.py --data multi30k --preset paper --resume",
    "multi30k-bahdanau": f"translate.py --data multi30k --model bahdanau {PENALTY}",
    "multi30k-luong": f"translate.py --data multi30k --model luong {PENALTY}",
    "multi30k-local": f"translate.py --data multi30k --model local {PENALTY}",
    "tatoeba": f"translate.py --data tatoeba {PENALTY}",
    "digits": "caption.py",
    "digits-straight-through": "caption.py --attention straight_through",
    "digits-reinforce": "caption.py --attention reinforce",
}
COMPARED = ("banking77", "polarity", "semeval14", "multi30k-bahdanau", "multi30k-luong", "digits")
THREE_SEEDS = (
    *("banking77", "trec", "waimai", "polarity", "polarity" + PLAIN),
    *(name for name in RUNS if name.endswith("-vectors")),
)
NAMES = [*RUNS, *(name + PLAIN for name in COMPARED)]
SCORE_LINE = re.compile(
    r"^(accuracy|BLEU|chrF|exactly right|m..ro F1|weight on .*) ([\d.]+)$", re.MULTILINE
)


def hold_scores_at_zero(model: Any) -> None:
    """Make every attention in `model` uniform, for good."""
    from keras_attn import AttentionPooling, CustomScore, StructuredSelfAttention
    from keras_attn.layers.core.sublayers import all_layers
    from keras_attn.layers.parts.scores import DotScore

    for layer in all_layers(model):
        if isinstance(layer, DotScore):  # It has no weights to hold.
            layer.project_query = lambda query: 0 * query[:, None]  # type: ignore[method-assign]
        elif isinstance(layer, CustomScore | AttentionPooling | StructuredSelfAttention):
            layer.set_weights([0 * weight for weight in layer.get_weights()])
            layer.trainable = False


def run_example(name: str, out: Path, seed: int) -> None:
    """Run one example in this process."""
    script, *flags = RUNS[name.removesuffix(PLAIN)].split()
    sys.argv = [script, *flags, "--out", str(out), "--seed", str(seed)]
    main = runpy.run_path(str(EXAMPLES / script))["main"]  # It sets TensorFlow up, so it is first.
    import keras

    compile_model = keras.Model.compile

    def compile_plain(model: keras.Model, *args: Any, **kwargs: Any) -> None:
        hold_scores_at_zero(model)
        compile_model(model, *args, **kwargs)

    with mock.patch.object(
        keras.Model, "compile", compile_plain if name.endswith(PLAIN) else compile_model
    ):
        main()


def measure(name: str, out: Path, seed: int) -> tuple[str, dict[str, str]]:
    """Run one example in a new process. Returns its epochs, and its scores as it printed them."""
    out.mkdir(parents=True, exist_ok=True)
    log = out / "log.txt"
    options = [name, "--in-process", "--out", str(out), "--seed", str(seed)]
    with log.open("w") as file:
        run = subprocess.run([sys.executable, __file__, *options], stdout=file, stderr=file)
    if run.returncode:
        sys.exit(f"{name} failed. Its output is in {log}")
    text = log.read_text(errors="replace")
    epochs = re.search(r"^Epoch \d+/(\d+)", text, re.MULTILINE)
    return epochs[1] if epochs else "resumed", dict(SCORE_LINE.findall(text))


def summary(scores: list[str]) -> str:
    """One score as it is, or the mean and sample standard deviation of several."""
    if len(scores) == 1:
        return scores[0]
    values, digits = list(map(float, scores)), len(scores[0].partition(".")[2])
    return f"{mean(values):.{digits}f} ± {stdev(values):.{digits}f} ({' '.join(scores)})"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", metavar="NAME", help=f"default: {' '.join(NAMES)}")
    parser.add_argument("--out", type=Path, default=Path("runs", "quality"), metavar="DIR")
    parser.add_argument("--seed", type=int, nargs="+", help="default: as in docs/results.md")
    parser.add_argument("--in-process", action="store_true", help=argparse.SUPPRESS)
    args = parser.parse_args()
    if unknown := set(args.names) - set(NAMES):
        parser.error(f"there is no run named {unknown.pop()}. Choose from {', '.join(NAMES)}")
    if args.in_process:
        return run_example(args.names[0], args.out, args.seed[0])

    print("| run | epochs | scores |\n|---|---|---|")
    for name in args.names or NAMES:
        seeds = args.seed or ([0, 1, 2] if name in THREE_SEEDS else [0])
        epochs, runs = zip(
            *(measure(name, args.out / name / f"seed-{seed}", seed) for seed in seeds), strict=True
        )
        scores = (f"{kind} {summary([run[kind] for run in runs])}" for kind in runs[0])
        print(f"| {name} | {epochs[0]} | {', '.join(scores)} |", flush=True)


if __name__ == "__main__":
    main()
