"""Run a saved text model over a new file, and write its answers and probabilities as a CSV.

The model comes from classify.py, aspect.py or translate.py, or from `model.save`. The file is in
any form that they read, or has a text on each line.
"""

import keras_attn_quiet  # noqa: F401  Keeps harmless lines of TensorFlow's log off the screen.

from keras_attn.cli import answers, flags
from keras_attn.cli.spreadsheets import write_csv


def main() -> None:
    parser = flags.predict_parser(__doc__)
    args = parser.parse_args()
    search = {x: getattr(args, x) for x in answers.SEARCH_FLAGS if getattr(args, x) is not None}
    with flags.plain_messages(parser):
        flags.check_out_file(args.out, inputs=[args.model, args.file])
        model = answers.load_text_model(args.model)
        inputs = answers.read_inputs(model, args)
        write_csv(args.out, answers.answer_rows(model, inputs, **search))
    print(f"Wrote the answers for {len(inputs):,} records to {args.out}")


if __name__ == "__main__":
    main()
