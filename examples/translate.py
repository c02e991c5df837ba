"""Train a translator on pairs of texts, then translate a test set by beam search.

With no flags it learns to put dates from sixteen languages into English, and needs no network.
"""

from types import SimpleNamespace
from typing import Any

import keras_attn_quiet  # noqa: F401  Keeps harmless lines of TensorFlow's log off the screen.

import keras

from keras_attn import (
    KeepBest,
    RecurrentTranslator,
    Tokenizer,
    TransformerTranslator,
    WarmupDecay,
    export,
)
from keras_attn.cli import flags, report
from keras_attn.cli.runs import Run
from keras_attn.data.splits import Corpus, Split
from keras_attn.text.models.translator import Translator

# `--preset paper` is Transformer-tiny, the model that papers report on Multi30k.
PAPER = SimpleNamespace(
    sizes={"num_layers": 4, "width": 128, "ff_dim": 256, "num_heads": 4, "dropout": 0.3},
    vocab_size=5000,
    batch_tokens=4096,
    epochs=60,
    peak_rate=5e-3,
    warmup_steps=1000,
    adam={"beta_2": 0.98, "epsilon": 1e-8, "weight_decay": 0.05, "global_clipnorm": 1.0},
    search={"beam_size": 5, "length_penalty": 1.4},
)
LENGTH_PENALTIES = (0.6, 1.0, 1.4, 1.8, 2.2)


def new_model(pairs: Split, kind: str, preset: str | None) -> Translator:
    """`for_corpus` trains one tokenizer on both languages, and picks a size to suit the corpus."""
    if preset:
        texts = pairs.inputs + pairs.outputs
        size = max(PAPER.vocab_size, 2 * len(set().union(*texts)))  # For scripts such as Chinese.
        return TransformerTranslator(Tokenizer.train(texts, vocab_size=size), **PAPER.sizes)
    if kind == "transformer":
        return TransformerTranslator.for_corpus(*pairs)
    return RecurrentTranslator.for_corpus(*pairs, attention=kind)


def default_training(model: Translator, pairs: Split, epochs: int | None) -> tuple[Any, int]:
    """Compile with label smoothing, a warm-up and a decay. Returns the batches and the epochs."""
    batches = model.dataset(*pairs)
    epochs = epochs or model.suggest_epochs(batches)
    model.compile(total_steps=epochs * len(batches))
    return batches, epochs


def paper_training(model: Translator, pairs: Split, epochs: int | None) -> tuple[Any, int]:
    """The same, with every choice made by hand."""
    batches = model.dataset(*pairs, batch_tokens=PAPER.batch_tokens)
    epochs = epochs or PAPER.epochs
    steps = epochs * len(batches)
    rate = WarmupDecay(PAPER.peak_rate, min(PAPER.warmup_steps, steps // 4 + 1), steps)
    model.compile(keras.optimizers.Adam(rate, **PAPER.adam))
    return batches, epochs


def choose_length_penalty(model: Translator, corpus: Corpus) -> float:
    """Raise the penalty, which lengthens translations, for as long as validation BLEU rises."""
    sources, references = (column[:: len(column) // 2000 + 1] for column in corpus.valid)
    best, best_score = LENGTH_PENALTIES[0], -1.0
    for penalty in LENGTH_PENALTIES:
        translations = model.translate(sources, length_penalty=penalty)
        score = report.bleu(translations, references, corpus.bleu_tokenizer) or 0.0
        print(f"With length penalty {penalty}, validation BLEU is {score:.2f}.")
        if score <= best_score:
            break
        best, best_score = penalty, score
    print(f"The predictions, the page and the export use length penalty {best}.")
    return best


def main() -> None:
    parser = flags.example_parser("translate", __doc__)
    models = ("transformer", "bahdanau", "luong", "local")
    parser.add_argument("--model", choices=models, default=models[0], help="default: %(default)s")
    parser.add_argument("--preset", choices=["paper"], help="Transformer-tiny, trained for long")
    chosen = "default: chosen on the validation data, or the preset's"
    parser.add_argument("--length-penalty", type=flags.non_negative, metavar="X", help=chosen)
    args = parser.parse_args()
    if args.preset and args.model != "transformer":
        parser.error(f"--preset paper is a Transformer, so it cannot go with --model {args.model}")
    corpus = flags.read_corpus(parser, args, default="dates")
    run = Run(parser, args, corpus)  # Finds the GPUs, or the other workers in TF_CONFIG.
    keras.utils.set_random_seed(args.seed)

    with run.scope():
        with flags.plain_messages(parser):
            model = run.saved_model() or new_model(corpus.train, args.model, args.preset)
        training = paper_training if args.preset else default_training
        batches, epochs = training(model, corpus.train, run.epochs)
        model.fit(
            batches,
            validation_data=model.dataset(*corpus.valid, shuffle=False),
            epochs=epochs,
            callbacks=[KeepBest()],
            checkpoint=run.checkpoint,  # Saved after each epoch, and what --resume goes on from.
        )
    model = run.save(model)  # As model.keras. The tokenizer is inside.
    if not run.is_chief:
        return

    sources, references = corpus.test
    search = dict(PAPER.search) if args.preset else {}
    if args.length_penalty is not None:
        search["length_penalty"] = args.length_penalty
    elif not args.preset:
        search["length_penalty"] = choose_length_penalty(model, corpus)
    translations = model.translate(sources, **search)
    with flags.saving(parser, args):
        report.write_predictions(args.out / "predictions.txt", translations)
        model.explain(report.samples(sources), **search).save_html(args.out / "attention.html")
        export(model, args.out / "serving", **search)  # The next version for TF Serving.
    report.show_samples(sources, translations, references)
    if any(references):
        print(f"exactly right {report.accuracy(translations, references):.3f}")
        print(f"chrF {report.chrf(translations, references):.1f}")
        print(f"BLEU {report.bleu(translations, references, corpus.bleu_tokenizer):.1f}")


if __name__ == "__main__":
    main()
