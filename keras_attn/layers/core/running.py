"""The parts of an attention layer: its way to the core, and its heads. Neither is a layer."""

import math
from typing import Any

import keras
from keras import ops

from keras_attn.layers.core import checks
from keras_attn.layers.core.weighted import Projection, own_weight
from keras_attn.ops.alignment import ALIGNMENTS
from keras_attn.ops.attention import Attended, Operands, Recipe, clear_unused, combine
from keras_attn.ops.fast.groups import attend_in_groups
from keras_attn.ops.fast.paths import route_for
from keras_attn.ops.fast.xla import warn_of_many_compilations
from keras_attn.ops.masks import zero_masked
from keras_attn.ops.tensors import Shape, Tensor, merge_heads, shape_of, split_heads


class Core:
    """Attends as its owner's `alignment`, `dropout`, `seed`, `jit_compile` and `softcap` say."""

    def __init__(self, owner: Any) -> None:
        self._owner = owner
        self.align = ALIGNMENTS[owner.alignment]
        owner.seed_generator = keras.random.SeedGenerator(owner.seed) if owner.dropout else None

    def seed(self, training: bool | None) -> Tensor | None:
        generator = self._owner.seed_generator
        return generator.next() if training and generator else None

    def recipe(self, **choices: Any) -> Recipe:
        return Recipe(align=self.align, softcap=getattr(self._owner, "softcap", None), **choices)

    def run(
        self, operands: Operands, weights_shape: Shape | None, masks: tuple = (), **choices: Any
    ) -> Attended:
        """With `weights_shape`, the result has its weights too, in that shape.

        `masks` are those from which the queries were packed and, if they are others, the keys.
        """
        warn_of_many_compilations(operands)
        operands = clear_unused(operands)
        route = route_for(operands, self._owner.jit_compile)
        rate = 0.0 if operands.seed is None else self._owner.dropout
        if weights_shape is None:
            recipe = self.recipe(dropout=rate, **choices)
            if masks:
                return attend_in_groups(route, recipe, operands, *masks)
            return route(recipe, operands)
        attended = route(self.recipe(return_weights=True, **choices), operands)
        # Compute the context from the returned weights, so that it has a gradient to them.
        weights = ops.reshape(attended.weights, weights_shape)
        context = combine(ops.reshape(weights, shape_of(attended.weights)), rate, operands)
        return attended._replace(context=context, weights=weights)


class Heads:
    """The sizes of its owner's heads, their norms, and the way from contexts to the output."""

    def __init__(self, owner: Any) -> None:
        self._owner = owner
        self.shared = owner.num_key_value_heads or owner.num_heads  # Heads of keys and of values.
        checks.divides("num_key_value_heads", self.shared, "`num_heads`", owner.num_heads)

    def size_for(self, query_width: int) -> None:
        owner, count = self._owner, self._owner.num_heads
        if owner.key_dim is None:
            cure = ", unless `key_dim` is given"
            checks.divides("num_heads", count, "the input's width", query_width, cure)
        self.key_width = key = owner.key_dim or query_width // count
        self.value_width = owner.value_dim or key
        self.widths = (count * key, self.shared * key, self.shared * self.value_width)
        self.scale = owner.scale or 1 / math.sqrt(key)

    def build(self, query_width: int) -> None:
        """Make the weights that come after the owner's own."""
        owner, joined = self._owner, self._owner.num_heads * self.value_width
        self._output = Projection(owner, "output_kernel", (joined, owner.output_dim or query_width))
        self._gate = owner.use_gate and Projection(owner, "gate_kernel", (query_width, joined))
        for name in ("query_gamma", "key_gamma") if owner.qk_norm else ():
            own_weight(owner, name, (self.key_width,), "ones")

    def split(self, name: str, x: Tensor) -> Tensor:
        """The heads of a projected "query", "key" or "value", after any `qk_norm`."""
        heads = split_heads(x, self._owner.num_heads if name == "query" else self.shared)
        if name == "value" or not self._owner.qk_norm:
            return heads
        return ops.rms_normalization(heads, getattr(self._owner, f"{name}_gamma"), epsilon=1e-6)

    def join(self, attended: Attended, query: Tensor) -> Tensor:
        context = merge_heads(attended.context)
        output = self._output(context * ops.sigmoid(self._gate(query)) if self._gate else context)
        # A query that saw nothing must not come out as the bias.
        return zero_masked(output, None if attended.active is None else ops.any(attended.active, 1))
