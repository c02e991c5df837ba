"""Train a classifier of what a sentence says about each thing that it mentions.

With no flags it learns from generated restaurant reviews, and needs no network.
"""

import keras_attn_quiet  # noqa: F401  Keeps harmless lines of TensorFlow's log off the screen.

import keras

from keras_attn import AspectClassifier, KeepBest, export
from keras_attn.cli import class_scores, flags, report
from keras_attn.cli.runs import Run
from keras_attn.data.splits import Split


def columns(rows: Split) -> tuple[list[str], list[str], list[str]]:
    """Texts, aspects and labels."""
    return [text for text, _ in rows.inputs], [aspect for _, aspect in rows.inputs], rows.outputs


def main() -> None:
    parser = flags.example_parser("aspect", __doc__)
    args = parser.parse_args()
    corpus = flags.read_corpus(parser, args, default="opinions")
    run = Run(parser, args, corpus)  # Finds the GPUs, or the other workers in TF_CONFIG.
    keras.utils.set_random_seed(args.seed)

    with run.scope():
        with flags.plain_messages(parser):
            model = run.saved_model() or AspectClassifier.for_corpus(
                *columns(corpus.train), vectors=args.vectors, encoder=args.encoder
            )
        batches = model.dataset(*columns(corpus.train))
        epochs = run.epochs or model.suggest_epochs(batches)
        model.compile(total_steps=epochs * len(batches))
        model.fit(
            batches,
            validation_data=model.dataset(*columns(corpus.valid), shuffle=False),
            epochs=epochs,
            # Here the validation loss turns upwards long before the accuracy stops rising.
            callbacks=[KeepBest(by_accuracy=True)],
            checkpoint=run.checkpoint,  # Saved after each epoch, and what --resume goes on from.
        )
    model = run.save(model)  # As model.keras.
    if not run.is_chief:
        return

    texts, aspects, labels = columns(corpus.test)
    predictions = model.classify(texts, aspects)
    with flags.saving(parser, args):
        report.write_predictions(args.out / "predictions.txt", predictions)
        explained = model.explain(report.samples(texts), report.samples(aspects))
        explained.save_html(args.out / "attention.html")
        export(model, args.out / "serving")  # The next numbered version for TF Serving.
    report.show_samples(corpus.test.inputs, predictions, labels)
    if any(labels):
        class_scores.show_classes(predictions, labels)

    sentence, both = "The food was delicious but the service was terrible.", ["food", "service"]
    print(sentence, dict(zip(both, model.classify([sentence] * 2, both), strict=True)))
    if any(labels):
        class_scores.show_accuracy(predictions, labels)


if __name__ == "__main__":
    main()
