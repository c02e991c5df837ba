"""The scores. Each projects queries and keys apart, so that keys are projected only once."""

import math
from collections.abc import Callable
from typing import Any

import keras
from keras import ops

from keras_attn.layers.core import checks
from keras_attn.layers.core.base import MaskedLayer
from keras_attn.layers.custom_score import CustomScore
from keras_attn.ops.masks import mask_or_ones, real_positions
from keras_attn.ops.scores import additive_scores, dot_scores, mlp_scores
from keras_attn.ops.tensors import Shape, Tensor, linear, split_heads

LUONG_SCORES = ("dot", "scaled_dot", "general", "concat", "mlp", "location")
HIDDEN_LAYER_SCORES = ("concat", "mlp", "additive")


class Score(MaskedLayer):
    """The weights of a score, and what they do before its kernel pairs queries with keys.

    Attributes:
        pairwise: The function from `ops.kernels` that takes the projections and `parameters`.
        max_keys: If set, only so many real keys can be scored, and later ones are hidden.
    """

    pairwise: Callable = staticmethod(dot_scores)
    max_keys: int | None = None

    def project_query(self, query: Tensor) -> Tensor:
        """`(batch, queries, width)` to `(batch, heads, queries, features)`."""
        return split_heads(query, 1)

    def project_key(self, key: Tensor, mask: Tensor | None) -> Tensor:
        """`(batch, keys, width)` to `(batch, 1, keys, features)`."""
        return split_heads(key, 1)

    def pairwise_parameters(self) -> tuple[Tensor, ...]:
        """The weights that `pairwise` takes after the projections."""
        return ()


class DotScore(Score):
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

    def project_query(self, query: Tensor) -> Tensor:
        return split_heads(query / math.sqrt(query.shape[-1]) if self.scaled else query, 1)


class BilinearScore(Score):
    """`qᵀ W_g k`, with one matrix for each of `groups`."""

    def __init__(self, *, groups: int = 1, **kwargs: Any) -> None:
        super().__init__(**kwargs)
        self.groups = groups

    def build(self, query_shape: Shape, key_shape: Shape) -> None:
        # Glorot's range for one matrix; Keras would count the groups into the fans.
        limit = math.sqrt(6 / (query_shape[-1] + key_shape[-1]))
        shape = (self.groups, query_shape[-1], key_shape[-1])
        self.kernel = self._weight("kernel", shape, keras.initializers.RandomUniform(-limit, limit))

    def project_query(self, query: Tensor) -> Tensor:
        side_by_side = ops.reshape(ops.transpose(self.kernel, (1, 0, 2)), (query.shape[-1], -1))
        return split_heads(linear(query, side_by_side), self.groups)


class AdditiveScore(Score):
    """`wᵀ tanh(W q + U k + b)`, with one w for each of `groups`."""

    pairwise: Callable = staticmethod(additive_scores)

    def __init__(
        self, units: int | None, *, groups: int = 1, use_bias: bool = True, **kwargs: Any
    ) -> None:
        super().__init__(**kwargs)
        self.units = units
        self.groups = groups
        self.use_bias = use_bias

    def build(self, query_shape: Shape, key_shape: Shape) -> None:
        units = self.units or key_shape[-1]
        self.query_kernel = self._kernel("query_kernel", query_shape[-1], units)
        self.key_kernel = self._kernel("key_kernel", key_shape[-1], units)
        self.bias = self._bias("bias", units) if self.use_bias else None
        self.output_kernel = self._kernel("output_kernel", units, self.groups)

    def project_query(self, query: Tensor) -> Tensor:
        return split_heads(linear(query, self.query_kernel), 1)

    def project_key(self, key: Tensor, mask: Tensor | None) -> Tensor:
        return split_heads(linear(key, self.key_kernel, self.bias), 1)

    def pairwise_parameters(self) -> tuple[Tensor, ...]:
        return (ops.cast(self.output_kernel, self.compute_dtype),)


class MLPScore(AdditiveScore):
    """Weights in proportion to `sigmoid(w₂ᵀ tanh(W₁ [q; k] + b₁) + b₂)`."""

    pairwise = staticmethod(mlp_scores)

    def build(self, query_shape: Shape, key_shape: Shape) -> None:
        super().build(query_shape, key_shape)
        self.output_bias = self._bias("output_bias", 1)

    def pairwise_parameters(self) -> tuple[Tensor, ...]:
        return (*super().pairwise_parameters(), ops.cast(self.output_bias, self.compute_dtype))


class LocationScore(Score):
    """`(W q)_j` for the key at position j: a dot score whose keys are the columns of W."""

    def __init__(self, max_length: int | None, **kwargs: Any) -> None:
        super().__init__(**kwargs)
        self.max_keys: int = checks.size("max_length", max_length)

    def build(self, query_shape: Shape, key_shape: Shape) -> None:
        self.kernel = self._kernel("kernel", query_shape[-1], self.max_keys)

    def project_key(self, key: Tensor, mask: Tensor | None) -> Tensor:
        positions = ops.minimum(real_positions(mask_or_ones(mask, key)), self.max_keys - 1)
        columns = ops.transpose(ops.cast(self.kernel, self.compute_dtype))
        return split_heads(ops.take(columns, positions, axis=0), 1)


class KeyScore(Score):
    """`w · k`: all that is left of a linear score on `[k; q]`, as q cancels in the softmax."""

    def build(self, query_shape: Shape, key_shape: Shape) -> None:
        self.kernel = self._kernel("kernel", key_shape[-1], 1)

    def project_query(self, query: Tensor) -> Tensor:
        return split_heads(ops.ones_like(query[..., :1]), 1)

    def project_key(self, key: Tensor, mask: Tensor | None) -> Tensor:
        return split_heads(linear(key, self.kernel), 1)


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
) -> Score | CustomScore:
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
        return AdditiveScore(units, use_bias=False, **common)
    if name == "mlp":
        return MLPScore(units, **common)
    if name == "general":
        return BilinearScore(**common)
    return DotScore(scaled=name == "scaled_dot", **common)
