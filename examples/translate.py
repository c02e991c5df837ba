"""Train a translator on pairs of texts, then translate a test set by beam search.

With no flags it learns to put dates from sixteen languages into English, and needs no network.
"""

import os

os.environ.setdefault("TF_ENABLE_ONEDNN_OPTS", "1")  # Up to twice as fast on some processors.

import keras

from keras_attn import KeepBest, RecurrentTranslator, TransformerTranslator
from keras_attn.text import flags, report


def main() -> None:
    parser = flags.example_parser("translate", __doc__)
    models = ("transformer", "bahdanau", "luong", "local")
    parser.add_argument("--model", choices=models, default=models[0], help="default: %(default)s")
    args = parser.parse_args()
    corpus = flags.read_corpus(parser, args, default="dates")
    keras.utils.set_random_seed(args.seed)

    # `for_corpus` trains one tokenizer on both languages and picks a size to suit the corpus.
    if args.model == "transformer":
        model = TransformerTranslator.for_corpus(*corpus.train)
    else:
        model = RecurrentTranslator.for_corpus(*corpus.train, attention=args.model)

    # The defaults are label smoothing, and Adam with a warm-up and a decay to the last step.
    batches = model.dataset(*corpus.train)
    epochs = args.epochs or model.suggest_epochs(batches)
    model.compile(total_steps=epochs * len(batches))
    model.fit(
        batches,
        validation_data=model.dataset(*corpus.valid, shuffle=False),
        epochs=epochs,
        callbacks=[KeepBest()],
        shuffle=False,  # The dataset shuffles itself.
    )
    model.save(args.out / "model.keras")  # The tokenizer is inside.

    sources, references = corpus.test
    translations = model.translate(sources, beam_size=4, length_penalty=0.6)
    report.write_predictions(args.out / "predictions.txt", translations)
    model.explain(report.samples(sources)).save_html(args.out / "attention.html")
    report.show_samples(sources, translations, references)
    if any(references):
        print(f"exactly right {report.accuracy(translations, references):.3f}")
        print(f"BLEU {report.bleu(translations, references, corpus.bleu_tokenizer):.1f}")


if __name__ == "__main__":
    main()
