"""Train a translator on pairs of texts, then translate a test set by beam search.

With no flags it learns to put dates from sixteen languages into English, and needs no network.
"""

import os
from types import SimpleNamespace
from typing import Any

os.environ.setdefault("TF_ENABLE_ONEDNN_OPTS", "1")  # Up to twice as fast on some processors.

import keras_attn_quiet  # noqa: F401  Keeps harmless lines of TensorFlow's log off the screen.

import keras

from keras_attn import (
    KeepBest,
    RecurrentTranslator,
    Tokenizer,
    TransformerTranslator,
    WarmupDecay,
    cli,
    export,
)

# `--preset paper` is Transformer-tiny, the model that papers report on Multi30k.
PAPER = SimpleNamespace(
    sizes={"num_layers": 4, "width": 128, "ff_dim": 256, "num_heads": 4, "dropout": 0.3},
    vocab_size=5000,
    batch_tokens=4096,
    epochs=60,
    peak_rate=5e-3,
    warmup_steps=1000,
    adam={"beta_2": 0.98, "epsilon": 1e-8, "weight_decay": 0.05, "global_clipnorm": 1.0},
    beam_size=5,
    length_penalty=1.4,
)
LENGTH_PENALTIES = (0.6, 1.0, 1.4, 1.8, 2.2)

Translator = RecurrentTranslator | TransformerTranslator


def new_model(pairs: cli.Split, kind: str, preset: str | None) -> Translator:
    """`for_corpus` trains one tokenizer on both languages, and picks a size to suit the corpus."""
    if preset:
        texts = pairs.inputs + pairs.outputs
        size = max(PAPER.vocab_size, 2 * len(set().union(*texts)))  # For scripts such as Chinese.
        return TransformerTranslator(Tokenizer.train(texts, vocab_size=size), **PAPER.sizes)
    if kind == "transformer":
        return TransformerTranslator.for_corpus(*pairs)
    return RecurrentTranslator.for_corpus(*pairs, attention=kind)


def default_training(model: Translator, pairs: cli.Split, epochs: int | None) -> tuple[Any, int]:
    """Compile with label smoothing, a warm-up and a decay. Returns the batches and the epochs."""
    batches = model.dataset(*pairs)
    epochs = epochs or model.suggest_epochs(batches)
    model.compile(total_steps=epochs * len(batches))
    return batches, epochs


def paper_training(model: Translator, pairs: cli.Split, epochs: int | None) -> tuple[Any, int]:
    """The same, with every choice made by hand."""
    batches = model.dataset(*pairs, batch_tokens=PAPER.batch_tokens)
    epochs = epochs or PAPER.epochs
    steps = epochs * len(batches)
    rate = WarmupDecay(PAPER.peak_rate, min(PAPER.warmup_steps, steps // 4 + 1), steps)
    model.compile(keras.optimizers.Adam(rate, **PAPER.adam))
    return batches, epochs


def choose_length_penalty(model: Translator, corpus: cli.Corpus) -> float:
    """Raise the penalty, which lengthens translations, for as long as validation BLEU rises."""
    sources, references = (column[:: len(column) // 2000 + 1] for column in corpus.valid)
    best, best_score = LENGTH_PENALTIES[0], -1.0
    for penalty in LENGTH_PENALTIES:
        translations = model.translate(sources, length_penalty=penalty)
        score = cli.bleu(translations, references, corpus.bleu_tokenizer) or 0.0
        print(f"With length penalty {penalty}, validation BLEU is {score:.2f}.")
        if score <= best_score:
            break
        best, best_score = penalty, score
    print(f"The model keeps length penalty {best}.")
    return best


def main() -> None:
    parser = cli.script_parser("translate", __doc__)
    args = parser.parse_args()
    if args.preset and args.model != "transformer":
        parser.error(f"--preset paper is a Transformer, so it cannot go with --model {args.model}")
    corpus = cli.read_corpus(parser, args, default="dates")
    run = cli.Run(parser, args, corpus)  # Finds the GPUs, or the other workers in TF_CONFIG.
    keras.utils.set_random_seed(args.seed)

    with run.scope():
        with cli.plain_messages(parser):
            model = run.saved_model() or new_model(corpus.train, args.model, args.preset)
        training = paper_training if args.preset else default_training
        batches, epochs = training(model, corpus.train, run.epochs)
        valid = model.dataset(*corpus.valid, shuffle=False) if corpus.valid.inputs else None
        model.fit(
            batches,
            validation_data=valid,
            epochs=epochs,
            callbacks=[KeepBest()] if corpus.valid.inputs else [],
            checkpoint=run.checkpoint,  # Saved after each epoch, and what --resume goes on from.
        )
    model = run.save(model)  # As model.keras. The tokenizer is inside.
    if not run.is_chief:
        return

    if args.preset:
        model.beam_size, model.length_penalty = PAPER.beam_size, PAPER.length_penalty
    if args.length_penalty is not None:
        model.length_penalty = args.length_penalty
    elif corpus.valid.inputs and not args.preset:
        model.length_penalty = choose_length_penalty(model, corpus)
    run.save_model(model)  # Again, now with its way to search.

    sources, references = corpus.test
    translations = model.translate(sources)
    with run.writing() as out:
        cli.write_predictions(out / "predictions.txt", translations)
        model.explain(cli.samples(sources)).save_html(out / "attention.html")
        export(model, out / "serving")  # The next version for TF Serving.
    cli.show_samples(sources, translations, references)
    if any(references):
        print(f"exactly right {cli.accuracy(translations, references):.3f}")
        print(f"chrF {cli.chrf(translations, references):.1f}")
        print(f"BLEU {cli.bleu(translations, references, corpus.bleu_tokenizer):.1f}")


if __name__ == "__main__":
    main()
