"""Train an attention classifier on labelled texts, then label a test set.

With no flags it learns which package of Python's standard library a paragraph of documentation
comes from, and needs no network.
"""

import os

os.environ.setdefault("TF_ENABLE_ONEDNN_OPTS", "1")  # Up to twice as fast on some processors.

import keras_attn_quiet  # noqa: F401  Keeps harmless lines of TensorFlow's log off the screen.

import keras

from keras_attn import DocumentClassifier, KeepBest, TextClassifier, cli, export


def new_model(
    rows: cli.Split, kind: str, vectors: str | None, encoder: str | None = None
) -> DocumentClassifier | TextClassifier:
    """`for_corpus` collects the names of the labels, and trains a tokenizer or loads an encoder."""
    if kind == "hierarchical":
        return DocumentClassifier.for_corpus(*rows, vectors=vectors)
    return TextClassifier.for_corpus(*rows, vectors=vectors, encoder=encoder, architecture=kind)


def main() -> None:
    parser = cli.script_parser("classify", __doc__)
    args = parser.parse_args()
    if args.encoder and args.model != "lstm":
        parser.error(f"--encoder takes the place of --model {args.model}, so give only one")
    built_in = "modules" if args.model == "hierarchical" else "docstrings"
    corpus = cli.read_corpus(parser, args, default=built_in)
    run = cli.Run(parser, args, corpus)  # Finds the GPUs, or the other workers in TF_CONFIG.
    keras.utils.set_random_seed(args.seed)

    with run.scope():
        with cli.plain_messages(parser):
            model = run.saved_model() or new_model(
                corpus.train, args.model, args.vectors, args.encoder
            )

        # The default optimizer is Adam, with a warm-up and a decay to the last step.
        batches = model.dataset(*corpus.train)
        epochs = run.epochs or model.suggest_epochs(batches)
        model.compile(total_steps=epochs * len(batches))
        valid = model.dataset(*corpus.valid, shuffle=False) if corpus.valid.inputs else None
        # A pretrained encoder's validation loss turns upwards while its accuracy still rises.
        keep_best = KeepBest(by_accuracy=bool(args.encoder) and not model.multi_label)
        model.fit(
            batches,
            validation_data=valid,
            epochs=epochs,
            callbacks=[keep_best] if corpus.valid.inputs else [],
            checkpoint=run.checkpoint,  # Saved after each epoch, and what --resume goes on from.
        )
    model = run.save(model)  # As model.keras. The tokenizer and the labels are inside.
    if not run.is_chief:
        return

    texts, labels = corpus.test
    predictions = model.classify(texts)
    with run.writing() as out:
        cli.write_predictions(out / "predictions.txt", predictions)
        model.explain(cli.samples(texts)).save_html(out / "attention.html")
        export(model, out / "serving")  # The next numbered version for TF Serving.
    cli.show_samples(texts, predictions, labels)
    if any(labels):
        cli.show_classes(predictions, labels)
        cli.show_accuracy(predictions, labels)


if __name__ == "__main__":
    main()
