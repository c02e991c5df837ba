"""Train a classifier of what a sentence says about each thing that it mentions.

With no flags it learns from generated restaurant reviews, and needs no network.
"""

import os

os.environ.setdefault("TF_ENABLE_ONEDNN_OPTS", "1")  # Up to twice as fast on some processors.

import keras_attn_quiet  # noqa: F401  Keeps harmless lines of TensorFlow's log off the screen.

import keras

from keras_attn import AspectClassifier, KeepBest, cli, export


def columns(rows: cli.Split) -> tuple[list[str], list[str], list[str]]:
    """Texts, aspects and labels."""
    return [text for text, _ in rows.inputs], [aspect for _, aspect in rows.inputs], rows.outputs


def main() -> None:
    parser = cli.script_parser("aspect", __doc__)
    args = parser.parse_args()
    corpus = cli.read_corpus(parser, args, default="opinions")
    run = cli.Run(parser, args, corpus)  # Finds the GPUs, or the other workers in TF_CONFIG.
    keras.utils.set_random_seed(args.seed)

    with run.scope():
        with cli.plain_messages(parser):
            model = run.saved_model() or AspectClassifier.for_corpus(
                *columns(corpus.train), vectors=args.vectors, encoder=args.encoder
            )
        batches = model.dataset(*columns(corpus.train))
        epochs = run.epochs or model.suggest_epochs(batches)
        model.compile(total_steps=epochs * len(batches))
        validates = bool(corpus.valid.inputs)
        valid = model.dataset(*columns(corpus.valid), shuffle=False) if validates else None
        model.fit(
            batches,
            validation_data=valid,
            epochs=epochs,
            # Here the validation loss turns upwards long before the accuracy stops rising.
            callbacks=[KeepBest(by_accuracy=True)] if validates else [],
            checkpoint=run.checkpoint,  # Saved after each epoch, and what --resume goes on from.
        )
    model = run.save(model)  # As model.keras.
    if not run.is_chief:
        return

    texts, aspects, labels = columns(corpus.test)
    predictions = model.classify(texts, aspects)
    with run.writing() as out:
        cli.write_predictions(out / "predictions.txt", predictions)
        explained = model.explain(cli.samples(texts), cli.samples(aspects))
        explained.save_html(out / "attention.html")
        export(model, out / "serving")  # The next numbered version for TF Serving.
    cli.show_samples(corpus.test.inputs, predictions, labels)
    if any(labels):
        cli.show_classes(predictions, labels)

    sentence, both = "The food was delicious but the service was terrible.", ["food", "service"]
    print(sentence, dict(zip(both, model.classify([sentence] * 2, both), strict=True)))
    if any(labels):
        cli.show_accuracy(predictions, labels)


if __name__ == "__main__":
    main()
