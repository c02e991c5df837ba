"""Finding and naming the layers inside a layer. Keras lists them publicly only for a model."""

from collections import Counter
from collections.abc import Iterable, Iterator

import keras


def sublayers(layer: keras.Layer) -> list[keras.Layer]:
    """The layers directly inside `layer`."""
    if isinstance(layer, keras.Model):
        return layer.layers
    return layer._flatten_layers(include_self=False, recursive=False)


def all_layers(root: keras.Layer) -> list[keras.Layer]:
    """`root`, and every layer inside it at any depth."""
    return root._flatten_layers()


def numbered(names: Iterable[str]) -> Iterator[str]:
    """The names, with ":1", ":2" after later namesakes."""
    uses: Counter[str] = Counter()
    for name in names:
        yield f"{name}:{uses[name]}" if uses[name] else name
        uses[name] += 1
