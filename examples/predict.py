"""Run a saved text model over a new file, and write its answers and probabilities as a CSV.

The model comes from classify, aspect or translate, from `model.save`, or from Hugging Face. The
file is in any form that those scripts read, or has a text on each line.
"""

import os

os.environ.setdefault("TF_ENABLE_ONEDNN_OPTS", "1")  # Up to twice as fast on some processors.

import keras_attn_quiet  # noqa: F401  Keeps harmless lines of TensorFlow's log off the screen.

from keras_attn import cli


def main() -> None:
    parser = cli.script_parser("predict", __doc__)
    args = parser.parse_args()
    outputs = cli.Outputs(parser, args)
    with cli.plain_messages(parser):
        model = cli.load_text_model(args.model, pairs=None if args.pair_column is None else True)
        inputs = cli.read_inputs(model, args)
        outputs.write_csv(args.out.name, cli.answer_rows(model, inputs, args))
    print(f"Wrote the answers for {len(inputs):,} records to {args.out}")


if __name__ == "__main__":
    main()
