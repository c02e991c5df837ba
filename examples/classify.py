"""Train an attention classifier on labelled texts, then label a test set.

With no flags it learns which package of Python's standard library a paragraph of documentation
comes from, and needs no network.
"""

import keras_attn_quiet  # noqa: F401  Keeps harmless lines of TensorFlow's log off the screen.

import keras

from keras_attn import DocumentClassifier, KeepBest, TextClassifier, export
from keras_attn.cli import class_scores, flags, report
from keras_attn.cli.runs import Run
from keras_attn.data.splits import Split


def new_model(
    rows: Split, kind: str, vectors: str | None, encoder: str | None = None
) -> DocumentClassifier | TextClassifier:
    """`for_corpus` collects the names of the labels, and trains a tokenizer or loads an encoder."""
    if kind == "hierarchical":
        return DocumentClassifier.for_corpus(*rows, vectors=vectors)
    return TextClassifier.for_corpus(*rows, vectors=vectors, encoder=encoder, architecture=kind)


def main() -> None:
    parser = flags.example_parser("classify", __doc__)
    models = ("lstm", "structured", "multidim", "transformer", "hierarchical")
    parser.add_argument("--model", choices=models, default=models[0], help="default: %(default)s")
    args = parser.parse_args()
    if args.encoder and args.model != models[0]:
        parser.error(f"--encoder takes the place of --model {args.model}, so give only one")
    built_in = "modules" if args.model == "hierarchical" else "docstrings"
    corpus = flags.read_corpus(parser, args, default=built_in)
    run = Run(parser, args, corpus)  # Finds the GPUs, or the other workers in TF_CONFIG.
    keras.utils.set_random_seed(args.seed)

    with run.scope():
        with flags.plain_messages(parser):
            model = run.saved_model() or new_model(
                corpus.train, args.model, args.vectors, args.encoder
            )

        # The default optimizer is Adam, with a warm-up and a decay to the last step.
        batches = model.dataset(*corpus.train)
        epochs = run.epochs or model.suggest_epochs(batches)
        model.compile(total_steps=epochs * len(batches))
        model.fit(
            batches,
            validation_data=model.dataset(*corpus.valid, shuffle=False),
            epochs=epochs,
            # A pretrained encoder's validation loss turns upwards while its accuracy still rises.
            callbacks=[KeepBest(by_accuracy=bool(args.encoder) and not model.multi_label)],
            checkpoint=run.checkpoint,  # Saved after each epoch, and what --resume goes on from.
        )
    model = run.save(model)  # As model.keras. The tokenizer and the labels are inside.
    if not run.is_chief:
        return

    texts, labels = corpus.test
    predictions = model.classify(texts)
    with flags.saving(parser, args):
        report.write_predictions(args.out / "predictions.txt", predictions)
        model.explain(report.samples(texts)).save_html(args.out / "attention.html")
        export(model, args.out / "serving")  # The next numbered version for TF Serving.
    report.show_samples(texts, predictions, labels)
    if any(labels):
        class_scores.show_classes(predictions, labels)
        class_scores.show_accuracy(predictions, labels)


if __name__ == "__main__":
    main()
