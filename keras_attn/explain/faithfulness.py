"""Whether attention points at the words that a decision rests on."""

from typing import Any

from keras_attn.layers.core import checks


def faithfulness(
    model: Any, texts: Any, aspects: Any = None, *, share: float = 0.2, seed: int = 0
) -> Any:
    """Delete some of each text's words, and measure how far the prediction's probability falls.

    Where a text can have several labels, the likeliest is followed.

    Args:
        model: A `TextClassifier`, `DocumentClassifier` or `AspectClassifier`.
        texts: Strings, as the model's `classify` takes them.
        aspects: For an `AspectClassifier`. An aspect's own words are never deleted.
        share: The share of each text's words to delete, rounded to a count of at least one.
        seed: Seeds the random deletions.

    Returns:
        The mean fall in probability after deleting the most attended words (`attention`), as many
        at random (`random`), or those with the largest gradient times input (`gradient`); and the
        number of texts that had a word to delete (`texts`).

    Example:
        >>> model = keras_attn.TextClassifier.for_corpus(["good food", "bad food"], ["up", "down"])
        >>> keras_attn.faithfulness(model, ["good food", ""], share=0.5).texts
        1
    """
    share = checks.positive("share", checks.non_negative("share", share, below=1))
    if not hasattr(model, "faithfulness"):
        raise ValueError(
            "`faithfulness` follows a class's probability, so `model` must be a `TextClassifier`, "
            f"`DocumentClassifier` or `AspectClassifier`. Received: a {type(model).__name__}"
        )
    return model.faithfulness(texts, aspects, share=share, seed=checks.seed(seed))
