"""The built-in scores. Each projects queries and keys apart, so keys are projected only once."""

import math
from collections.abc import Callable
from typing import Any

import keras
from keras import ops

from keras_attn.layers.core import checks
from keras_attn.layers.core.projection import Projection
from keras_attn.layers.core.score import CustomScore
from keras_attn.layers.core.weighted import WeightedLayer
from keras_attn.ops.masks import mask_or_ones, real_positions
from keras_attn.ops.scores import additive_scores, mlp_scores
from keras_attn.ops.tensors import Shape, Tensor, linear, split_heads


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
