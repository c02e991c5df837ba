"""The base class of a user's own score."""

import inspect
from collections.abc import Sequence
from typing import Any

import keras
from keras import ops

from keras_attn.layers.core import checks
from keras_attn.ops.scores import dot_scores
from keras_attn.ops.tensors import Shape, Tensor, dtype_of, split_heads


class CustomScore(keras.Layer):
    """Subclass this, and pass an instance as the `score` of a query layer.

        score(q, k) = pairwise(query_features(q), key_features(k), *pairwise_parameters())

    A score may depend on nothing but its own query and key, since the layer may pad the inputs or
    cut them into blocks. It and its gradient must be finite for vectors of zeros, which is what
    padding becomes. It runs in the dtype of its variables, so in float32 under mixed precision.
    """

    max_keys = None

    def __init__(self, **kwargs: Any) -> None:
        super().__init__(**kwargs)
        if not isinstance(inspect.getattr_static(self, "pairwise"), staticmethod):
            raise ValueError(
                f"`{type(self).__name__}.pairwise` must be a `@staticmethod`: it is compiled and "
                "differentiated apart from its layer. Hand it weights and settings through "
                "`pairwise_parameters`."
            )

    def build(self, query_shape: Shape, key_shape: Shape) -> None:
        """Make the weights. Only the last size of each shape is known."""

    def query_features(self, query: Tensor) -> Tensor:
        """`(batch, queries, width)` to `(batch, queries, features)`. By default the queries."""
        return query

    def key_features(self, key: Tensor) -> Tensor:
        """`(batch, keys, width)` to `(batch, keys, features)`. A decoder runs it only once."""
        return key

    def pairwise_parameters(self) -> tuple[Tensor, ...]:
        """The weights and numbers that `pairwise` takes after the features."""
        return ()

    pairwise: Any = staticmethod(dot_scores)
    """`(batch, 1, queries, features)` and `(batch, 1, keys, features)` to
    `(batch, 1, queries, keys)`. By default the dot product."""

    def add_weight(self, *args: Any, **kwargs: Any) -> keras.Variable:
        # Keras would round the weight inside the attention layer's `call`, but not in `attend`.
        return super().add_weight(*args, **{"autocast": False, **kwargs})

    def project_query(self, query: Tensor) -> Tensor:
        features = self.query_features(ops.cast(query, self.variable_dtype))
        return self._one_head("query_features", features, query)

    def project_key(self, key: Tensor, mask: Tensor | None) -> Tensor:
        features = self.key_features(ops.cast(key, self.variable_dtype))
        return self._one_head("key_features", features, key)

    def _one_head(self, method: str, features: Tensor, x: Tensor) -> Tensor:
        if not checks.fits(tuple(features.shape), (*x.shape[:2], None)):
            raise ValueError(
                f"`{type(self).__name__}.{method}` must give one vector for each that it takes. "
                f"It took shape {tuple(x.shape)} and gave {tuple(features.shape)}."
            )
        return split_heads(ops.cast(features, self.variable_dtype), 1)


def as_parameters(values: Sequence[Any], query: Tensor) -> tuple[Tensor, ...]:
    """Variables and numbers as the tensors that a kernel takes beside `query`."""
    dtype = dtype_of(query)
    return tuple(ops.cast(x, dtype) if hasattr(x, "dtype") else ops.array(x, dtype) for x in values)


def try_score(score: CustomScore, query_width: int, key_width: int, heads: int) -> None:
    """Run a score once. That builds its sublayers, and shows a shape that would broadcast."""
    query = score.project_query(ops.ones((2, 3, query_width)))
    key = score.project_key(ops.ones((2, 5, key_width)), None)
    name, parameters = type(score).__name__, score.pairwise_parameters()
    if not isinstance(parameters, (tuple, list)):
        raise ValueError(
            f"`{name}.pairwise_parameters` must return a tuple, as in `return (self.scale,)`. "
            f"Received: a {type(parameters).__name__}"
        )
    asked = (
        f"`{name}.pairwise` must take shapes {tuple(query.shape)} and {tuple(key.shape)} to "
        f"{(2, heads, 3, 5)}, one score for each pair of a query and a key."
    )
    try:
        scores = score.pairwise(query, key, *as_parameters(parameters, query))
    except Exception as error:
        raise ValueError(f"{asked} It raised {type(error).__name__}: {error}") from error
    if tuple(scores.shape) != (2, heads, 3, 5):
        raise ValueError(f"{asked} It gave {tuple(scores.shape)}.")
