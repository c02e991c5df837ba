"""How the text models show themselves to `keras_attn.explain`."""

import functools
from typing import Any

from keras_attn.text.explain import classification, text_models, translation
from keras_attn.text.explain.deletion import faithfulness
from keras_attn.text.explain.translation import for_replay

__all__ = ["classified", "faithfulness", "for_replay", "translated"]


def classified(model: Any, method: Any, texts: list[str], inputs: Any, lengths: Any) -> Any:
    """A classifier's explanations of `texts`, which it encoded as `inputs` of those `lengths`."""
    explain_batch = functools.partial(classification.explain_batch, model, method)
    return text_models.explain(explain_batch, texts, inputs, lengths)


def translated(model: Any, options: tuple, texts: list[str], inputs: Any, lengths: Any) -> Any:
    """A translator's, for the winners of a search with those `options`."""
    explain_batch = functools.partial(translation.explain_batch, model, options)
    return text_models.explain(explain_batch, texts, inputs, lengths)
