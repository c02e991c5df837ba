"""The protocol of every score, a user's or built in."""

import inspect
from typing import Any

import keras
from keras import ops

from keras_attn.layers.core import checks
from keras_attn.layers.core.owner import SublayerOwner
from keras_attn.ops.scores import dot_scores
from keras_attn.ops.tensors import Shape, Tensor, split_heads


class CustomScore(SublayerOwner):
    """Subclass this, and pass an instance as the `score` of a query layer.

        score(q, k) = pairwise(query_features(q), key_features(k), *pairwise_parameters())

    Make the weights in `build(query_shape, key_shape)`, and override any of the four methods above.
    The features are `(batch, queries, features)` and `(batch, keys, features)`. `pairwise` is a
    static method that gets them with an axis of size 1 after the batch, and gives
    `(batch, 1, queries, keys)`, or a score for each group in `MultiDimensionalAttention`. By
    default it is the dot product.

    A score may depend on nothing but its own query and key, since the layer may pad the inputs or
    cut them into blocks. It and its gradient must be finite for vectors of zeros, which is what
    padding becomes. It runs in the dtype of its variables, so in float32 under mixed precision.

    Example:
        >>> class Bounded(keras_attn.CustomScore):
        ...     def key_features(self, key):
        ...         return keras.ops.tanh(key)
        >>> keras_attn.LuongAttention(Bounded())(keras.Input((5, 8)), keras.Input((7, 8))).shape
        (None, 5, 8)
    """

    max_keys: int | None = None
    """If set, only so many real keys can be scored, and later ones are hidden."""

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
    """The score of each pair of features, `(batch, 1, queries, keys)`."""

    def add_weight(self, *args: Any, **kwargs: Any) -> keras.Variable:
        # Keras would round the weight inside the attention layer's `call`, but not in `attend`.
        return super().add_weight(*args, **{"autocast": False, **kwargs})

    @property
    def score_dtype(self) -> str:
        return self.variable_dtype

    def project_query(self, query: Tensor) -> Tensor:
        return self._as_one_head("query_features", query)

    def project_key(self, key: Tensor, mask: Tensor | None) -> Tensor:
        return self._as_one_head("key_features", key)

    def core_parameters(self) -> tuple[Tensor, ...]:
        parameters = self.pairwise_parameters()
        if not isinstance(parameters, tuple | list):
            raise ValueError(
                f"`{type(self).__name__}.pairwise_parameters` must return a tuple, as in "
                f"`return (self.scale,)`. Received: a {type(parameters).__name__}"
            )
        dtype = self.score_dtype
        return tuple((ops.cast if hasattr(x, "dtype") else ops.array)(x, dtype) for x in parameters)

    def build_for(self, query_width: int, key_width: int, heads: int) -> None:
        """Build, and run once: that builds any sublayers, and shows a wrong shape."""
        if not self.built:  # Layers may share a score.
            self.build((None, None, query_width), (None, None, key_width))
        query = self.project_query(ops.ones((2, 3, query_width)))
        key = self.project_key(ops.ones((2, 5, key_width)), None)
        parameters = self.core_parameters()
        asked = (
            f"`{type(self).__name__}.pairwise` must take shapes {tuple(query.shape)} and "
            f"{tuple(key.shape)} to {(2, heads, 3, 5)}, "
            "one score for each pair of a query and a key."
        )
        try:
            scores = self.pairwise(query, key, *parameters)
        except Exception as error:
            raise ValueError(f"{asked} It raised {type(error).__name__}: {error}") from error
        if tuple(scores.shape) != (2, heads, 3, 5):
            raise ValueError(f"{asked} It gave {tuple(scores.shape)}.")

    def _as_one_head(self, method: str, x: Tensor) -> Tensor:
        features = getattr(self, method)(ops.cast(x, self.score_dtype))
        if not checks.fits(tuple(features.shape), (*x.shape[:2], None)):
            raise ValueError(
                f"`{type(self).__name__}.{method}` must give one vector for each that it takes. "
                f"It took shape {tuple(x.shape)} and gave {tuple(features.shape)}."
            )
        return split_heads(ops.cast(features, self.score_dtype), 1)
