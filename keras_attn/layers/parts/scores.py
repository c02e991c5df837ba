"""The protocol of a score, and the built-in ones. Each projects its keys only once."""

import inspect
import math
from collections.abc import Callable
from typing import Any

import keras
from keras import ops

from keras_attn.layers.core import checks
from keras_attn.layers.core.owner import SublayerOwner
from keras_attn.layers.core.weighted import Projection, WeightedLayer
from keras_attn.ops.masks import mask_or_ones, real_positions
from keras_attn.ops.scores import additive_scores, dot_scores, mlp_scores
from keras_attn.ops.tensors import Shape, Tensor, linear, split_heads


class CustomScore(SublayerOwner):
    """Subclass this, and pass an instance as the `score` of a query layer.

        score(q, k) = pairwise(query_features(q), key_features(k), *pairwise_parameters())

    Make the weights in `build(query_shape, key_shape)`, and override any of the four methods above.
    `pairwise` is a static method, by default the dot product. It gets the features with an axis of
    size 1 after the batch, and gives `(batch, 1, queries, keys)`, or a score for each group in
    `MultiDimensionalAttention`.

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


class _BuiltInScore(WeightedLayer, CustomScore):
    """Known to be sound in half precision, and in its shapes."""

    config_keys = ("units", "groups", "max_length")
    groups = 1

    @property
    def score_dtype(self) -> str:
        return self.compute_dtype

    def build_for(self, query_width: int, key_width: int, heads: int) -> None:
        self.build((None, None, query_width), (None, None, key_width))


class DotScore(_BuiltInScore):
    """`q · k`."""

    def build(self, query_shape: Shape, key_shape: Shape) -> None:
        if query_shape[-1] != key_shape[-1]:
            raise ValueError(
                f"A dot score needs `query` and `key` of one width. Received: {query_shape[-1]} "
                f'and {key_shape[-1]}. Use score="general", which learns to compare them.'
            )


class ScaledDotScore(DotScore):
    def query_features(self, query: Tensor) -> Tensor:
        return query / math.sqrt(query.shape[-1])


class BilinearScore(_BuiltInScore):
    """`qᵀ W_g k`, with one matrix for each of `groups`."""

    def build(self, query_shape: Shape, key_shape: Shape) -> None:
        # Glorot's range for one matrix; Keras would count the groups into the fans.
        limit = math.sqrt(6 / (query_shape[-1] + key_shape[-1]))
        start = keras.initializers.RandomUniform(-limit, limit)
        shape = (self.groups, query_shape[-1], key_shape[-1])
        self._matrices = Projection(self, "kernel", shape, bias=None, initializer=start)

    def project_query(self, query: Tensor) -> Tensor:
        matrices = ops.transpose(self._matrices.kernel, (1, 0, 2))
        side_by_side = ops.reshape(matrices, (query.shape[-1], -1))
        return split_heads(linear(ops.cast(query, self.score_dtype), side_by_side), self.groups)


class AdditiveScore(_BuiltInScore):
    """`wᵀ tanh(W q + U k + b)`, with one w for each of `groups`."""

    pairwise: Callable = staticmethod(additive_scores)
    _biases: tuple[str | None, str | None] = ("bias", None)  # Of the hidden layer, and the output.

    def build(self, query_shape: Shape, key_shape: Shape) -> None:
        units, (inner, outer) = self.units or key_shape[-1], self._biases
        self._query = Projection(self, "query_kernel", (query_shape[-1], units), bias=None)
        self._key = Projection(self, "key_kernel", (key_shape[-1], units), bias=inner)
        self._last = Projection(self, "output_kernel", (units, self.groups), bias=outer, small=True)

    def query_features(self, query: Tensor) -> Tensor:
        return self._query(query)

    def key_features(self, key: Tensor) -> Tensor:
        return self._key(key)

    def pairwise_parameters(self) -> tuple[Tensor, ...]:
        return (self._last.kernel,)


class ConcatScore(AdditiveScore):
    _biases = (None, None)


class MLPScore(AdditiveScore):
    """Weights in proportion to `sigmoid(w₂ᵀ tanh(W₁ [q; k] + b₁) + b₂)`."""

    pairwise = staticmethod(mlp_scores)
    _biases = ("bias", "output_bias")

    def pairwise_parameters(self) -> tuple[Tensor, ...]:
        return self._last.kernel, 0.0 if self._last.bias is None else self._last.bias


class LocationScore(_BuiltInScore):
    """`(W q)_j` for the key at position j: a dot score whose keys are the columns of W."""

    def build(self, query_shape: Shape, key_shape: Shape) -> None:
        self.max_keys = self.max_length
        self._columns = Projection(self, "kernel", (query_shape[-1], self.max_length), bias=None)

    def project_key(self, key: Tensor, mask: Tensor | None) -> Tensor:
        positions = ops.minimum(real_positions(mask_or_ones(mask, key)), self.max_length - 1)
        columns = ops.transpose(ops.cast(self._columns.kernel, self.score_dtype))
        return split_heads(ops.take(columns, positions, axis=0), 1)


class KeyScore(_BuiltInScore):
    """`w · k`: all that is left of a linear score on `[k; q]`, as q cancels in the softmax."""

    def build(self, query_shape: Shape, key_shape: Shape) -> None:
        self._key = Projection(self, "kernel", (key_shape[-1], 1), bias=None, small=True)

    def query_features(self, query: Tensor) -> Tensor:
        return ops.ones_like(query[..., :1])

    def key_features(self, key: Tensor) -> Tensor:
        return self._key(key)


_LUONG_SCORES = {"dot": DotScore, "scaled_dot": ScaledDotScore, "general": BilinearScore}
_LUONG_SCORES |= {"concat": ConcatScore, "mlp": MLPScore, "location": LocationScore}


def set_score(
    layer: Any, score: Any, kinds: dict = _LUONG_SCORES, uses_units: bool = False
) -> None:
    """Give a query layer its `score`, and the `scorer` that is one of `kinds` or the user's own."""
    if not (isinstance(score, CustomScore) or (isinstance(score, str) and score in kinds)):
        raise ValueError(
            f"`score` must be one of {', '.join(map(repr, kinds))}, or an instance of your own "
            f"subclass of `keras_attn.CustomScore`. Received: score={score!r}"
        )
    for name, taker in (("units", AdditiveScore), ("max_length", LocationScore)):
        value = getattr(layer, name, None)
        takers = [key for key, kind in kinds.items() if issubclass(kind, taker)]
        if value is not None and score not in takers and not (name == "units" and uses_units):
            raise ValueError(
                f"`{name}` is only for the score {' or '.join(map(repr, takers))}, so leave it "
                f"out. Received: {name}={value} with score={score!r}"
            )
    if score == "location":
        checks.size("max_length", layer.max_length)
    layer.score = score
    layer.scorer = score if isinstance(score, CustomScore) else layer._part(kinds[score], "score")
