from typing import Any

import keras
from keras import ops

from keras_attn.layers.core import checks
from keras_attn.layers.core.recording import Axes
from keras_attn.layers.core.running import Core
from keras_attn.layers.core.weighted import Projection, WeightedLayer
from keras_attn.layers.parts.scores import AdditiveScore, KeyScore
from keras_attn.ops.attention import Operands, combine
from keras_attn.ops.masks import clear_masked, non_empty, zero_masked
from keras_attn.ops.rules import Padding
from keras_attn.ops.tensors import Shape, Tensor, shape_of, split_heads


class RecurrentMemoryAttention(WeightedLayer):
    """Several rounds of attention over one memory, joined by a GRU (Chen et al. 2017).

    Episode t scores `[m_j; e_(t-1); query]` with weights of its own, reads the context `i_t`, and
    sets `e_t = GRU(i_t, e_(t-1))`. From a `(batch, width)` query and a `(batch, keys, width)` value
    it gives the last e, `(batch, units)`, and weights `(batch, episodes, keys)`.

    Args:
        units: The width of the state e, and of the score's hidden layer.
        episodes: The number of rounds.
        score: "tanh" has a hidden layer. "linear" is the paper's, in which e and the query
            cancel in the softmax, so that the weights depend on the memory alone.
        start: The first state: "zeros", or "query" for a projection of the query.
        alignment, dropout, seed, jit_compile, find_mask: As in `LuongAttention`.
        use_bias, kernel_*, bias_*, lora_*: As in `Dense`, for all parts.

    Call arguments:
        value_mask: The `(batch, keys)` padding mask.
        return_attention_scores: Return `(output, weights)`.

    Example:
        >>> keras_attn.RecurrentMemoryAttention(16)(keras.Input((8,)), keras.Input((7, 12))).shape
        (None, 16)
    """

    weight_axes = (Axes("pooling", keys="value", rows="episode"),)
    keeps_mask = False

    def __init__(
        self,
        units: int,
        score: str = "tanh",
        *,
        episodes: int = 3,
        start: str = "zeros",
        alignment: str = "softmax",
        dropout: float = 0.0,
        seed: int | None = None,
        jit_compile: bool | str = "auto",
        find_mask: bool = True,
        use_bias: bool = True,
        kernel_initializer: Any = "glorot_uniform",
        bias_initializer: Any = "zeros",
        kernel_regularizer: Any = None,
        bias_regularizer: Any = None,
        kernel_constraint: Any = None,
        bias_constraint: Any = None,
        lora_rank: int | None = None,
        lora_alpha: float | None = None,
        **kwargs: Any,
    ) -> None:
        super().__init__(**locals())
        checks.size("units", units)
        self._core = Core(self)
        self.score = checks.option("score", score, ("tanh", "linear"))
        self.start = checks.option("start", start, ("zeros", "query"))
        kind = AdditiveScore if score == "tanh" else KeyScore
        self.scorers = [self._part(kind, f"score_{index}") for index in range(episodes)]
        self.cell = keras.layers.GRUCell(self.units, dtype=self.dtype_policy, name="cell")

    def build(self, query_shape: Shape, value_shape: Shape) -> None:
        self.query_width = checks.layout("query", query_shape, checks.STEP)
        self.value_width = checks.layout("value", value_shape, checks.SEQUENCE)
        if self.start == "query":
            shape = (self.query_width, self.units)
            self._start = Projection(self, "start_kernel", shape, bias=None)
        for scorer in self.scorers:
            scorer.build_for(self.units + self.query_width, self.value_width, 1)
        self.cell.build((None, self.value_width))

    def call(
        self,
        query: Tensor,
        value: Tensor,
        *,
        value_mask: Tensor | None = None,
        return_attention_scores: bool = False,
        training: bool | None = None,
    ) -> Any:
        query = self._as_input("query", query, self.query_width, checks.STEP)
        value = self._as_input("value", value, self.value_width, checks.SEQUENCE)
        checks.same_batch(query=query, value=value)
        mask = checks.padding_mask("value_mask", value_mask, value)
        value = clear_masked(value, mask)

        batch, keys, _ = shape_of(value)
        first = ops.zeros((batch, self.units), self.compute_dtype)
        episode = first = self._start(query) if self.start == "query" else first
        shape, rounds = (batch, 1, keys) if return_attention_scores else None, []
        for scorer in self.scorers:
            asked = scorer.project_query(ops.concatenate([episode, query], axis=-1)[:, None])
            heads = asked, scorer.project_key(value, mask), split_heads(value, 1)
            seed = self._core.seed(training)
            operands = Operands(*heads, scorer.core_parameters(), (Padding(keys=mask),), seed)
            attended = self._core.run(operands, shape, score=scorer.pairwise)
            episode = self._update(episode, attended.context)
            rounds.append((attended.weights, operands))
        if not return_attention_scores:
            return zero_masked(episode, non_empty(mask, value))

        # Recompute the output from the returned weights, so that it has a gradient to them.
        episode, weights = first, ops.concatenate([found for found, _ in rounds], axis=1)
        for own, (_, operands) in zip(ops.unstack(weights, axis=1), rounds, strict=True):
            context = combine(ops.expand_dims(own, (1, 2)), self.dropout, operands)
            episode = self._update(episode, context)
        return zero_masked(episode, non_empty(mask, value)), weights

    def _update(self, episode: Tensor, context: Tensor) -> Tensor:
        return ops.cast(self.cell(ops.squeeze(context, (1, 2)), [episode])[0], self.compute_dtype)

    def compute_output_shape(self, query_shape: Shape, value_shape: Shape) -> Shape:
        return (query_shape[0], self.units)
