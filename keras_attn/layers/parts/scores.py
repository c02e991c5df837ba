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

LUONG_SCORES = ("dot", "scaled_dot", "general", "concat", "mlp", "location")
HIDDEN_LAYER_SCORES = ("concat", "mlp", "additive")


class _BuiltInScore(WeightedLayer, CustomScore):
    """Known to be sound in half precision, and in its shapes."""

    @property
    def score_dtype(self) -> str:
        return self.compute_dtype

    def build_for(self, query_width: int, key_width: int, heads: int) -> None:
        self.build((None, None, query_width), (None, None, key_width))


class DotScore(_BuiltInScore):
    """`q · k`, over `√width` if `scaled`."""

    def __init__(self, *, scaled: bool, **kwargs: Any) -> None:
        super().__init__(**kwargs)
        self.scaled = scaled

    def build(self, query_shape: Shape, key_shape: Shape) -> None:
        if query_shape[-1] != key_shape[-1]:
            raise ValueError(
                f"A dot score needs `query` and `key` of one width. Received: {query_shape[-1]} "
                f'and {key_shape[-1]}. Use score="general", which learns to compare them.'
            )

    def query_features(self, query: Tensor) -> Tensor:
        return query / math.sqrt(query.shape[-1]) if self.scaled else query


class BilinearScore(_BuiltInScore):
    """`qᵀ W_g k`, with one matrix for each of `groups`."""

    def __init__(self, *, groups: int = 1, **kwargs: Any) -> None:
        super().__init__(**kwargs)
        self.groups = groups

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

    def __init__(
        self, units: int | None, *, groups: int = 1, has_bias: bool = True, **kwargs: Any
    ) -> None:
        super().__init__(**kwargs)
        self.units = units
        self.groups = groups
        self.has_bias = has_bias

    def build(self, query_shape: Shape, key_shape: Shape) -> None:
        units = self.units or key_shape[-1]
        self._query = Projection(self, "query_kernel", (query_shape[-1], units), bias=None)
        bias = "bias" if self.has_bias else None
        self._key = Projection(self, "key_kernel", (key_shape[-1], units), bias=bias)
        bias = "output_bias" if self.pairwise is mlp_scores else None
        self._output = Projection(
            self, "output_kernel", (units, self.groups), bias=bias, small=True
        )

    def query_features(self, query: Tensor) -> Tensor:
        return self._query(query)

    def key_features(self, key: Tensor) -> Tensor:
        return self._key(key)

    def pairwise_parameters(self) -> tuple[Tensor, ...]:
        return (self._output.kernel,)


class MLPScore(AdditiveScore):
    """Weights in proportion to `sigmoid(w₂ᵀ tanh(W₁ [q; k] + b₁) + b₂)`."""

    pairwise = staticmethod(mlp_scores)

    def pairwise_parameters(self) -> tuple[Tensor, ...]:
        return self._output.kernel, 0.0 if self._output.bias is None else self._output.bias


class LocationScore(_BuiltInScore):
    """`(W q)_j` for the key at position j: a dot score whose keys are the columns of W."""

    def __init__(self, max_length: int | None, **kwargs: Any) -> None:
        super().__init__(**kwargs)
        self.max_keys = self.max_length = checks.size("max_length", max_length)

    def build(self, query_shape: Shape, key_shape: Shape) -> None:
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


def check_score(score: Any, names: tuple[str, ...]) -> Any:
    """One of `names`, or a user's own score."""
    if isinstance(score, CustomScore) or (isinstance(score, str) and score in names):
        return score
    raise ValueError(
        f"`score` must be one of {', '.join(map(repr, names))}, or an instance of your own "
        f"subclass of `keras_attn.CustomScore`. Received: score={score!r}"
    )


def refuse_unused_units(score: str | CustomScore, units: int | None) -> None:
    """Refuse a width for a hidden layer that `score` does not have."""
    if units is not None and isinstance(score, CustomScore):
        raise ValueError(
            f"A `CustomScore` sizes its own weights, so the layer takes no `units`. "
            f"Received: units={units}. Pass it to `{type(score).__name__}` instead."
        )
    if units is not None and score not in HIDDEN_LAYER_SCORES:
        raise ValueError(
            f"score={score!r} has no hidden layer, so it takes no `units`. "
            f"Received: units={units}. Leave it out, or choose a score that has one."
        )


def luong_score(
    name: str | CustomScore, units: int | None, max_length: int | None, dtype: Any
) -> CustomScore:
    """The score that Luong's layers know by `name`, or the user's own as it is."""
    check_score(name, LUONG_SCORES)
    common = {"dtype": dtype, "name": "score"}
    if name == "location":
        return LocationScore(max_length, **common)
    if max_length is not None:
        raise ValueError(
            f'`max_length` is only for score="location". Received: max_length={max_length} '
            f"with score={name!r}. Leave it out."
        )
    if isinstance(name, CustomScore):
        return name
    if name == "concat":
        return AdditiveScore(units, has_bias=False, **common)
    if name == "mlp":
        return MLPScore(units, **common)
    if name == "general":
        return BilinearScore(**common)
    return DotScore(scaled=name == "scaled_dot", **common)
