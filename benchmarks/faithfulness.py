"""Print how far a classifier's confidence falls on a test set when words are deleted.

Run: python examples/classify.py --data banking77 --out runs/banking77
     python benchmarks/faithfulness.py runs/banking77/model.keras --data banking77
"""

import argparse
from pathlib import Path

import keras

from keras_attn import AspectClassifier, faithfulness, load_corpus


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", type=Path, help="a classifier's model.keras")
    parser.add_argument("--data", default="banking77", help="a named corpus; default: %(default)s")
    parser.add_argument("--shares", type=float, nargs="+", default=[0.1, 0.2, 0.5])
    args = parser.parse_args()

    model = keras.saving.load_model(args.model, compile=False)
    inputs = load_corpus(args.data).test.inputs
    columns = list(zip(*inputs, strict=True)) if isinstance(model, AspectClassifier) else [inputs]
    print(f"mean probability of the prediction {model.probabilities(*columns).max(1).mean():.3f}")
    print("| words deleted | most attended | at random | by gradient × input | texts |")
    print("|---|---|---|---|---|")
    for share in args.shares:
        *falls, texts = faithfulness(model, *columns, share=share)
        print(f"| {share:.0%} | {' | '.join(f'{fall:.3f}' for fall in falls)} | {texts:,} |")


if __name__ == "__main__":
    main()
