"""The base of the layers that run the attention core."""

import dataclasses
from typing import Any, ClassVar

import keras
from keras import ops

from keras_attn.layers.core import checks
from keras_attn.layers.core.weighted import WeightedLayer
from keras_attn.ops.alignment import ALIGNMENTS
from keras_attn.ops.attention import Attended, Operands, Recipe, clear_unused, combine
from keras_attn.ops.fast.groups import attend_in_groups
from keras_attn.ops.fast.paths import route_for
from keras_attn.ops.fast.xla import warn_of_many_compilations
from keras_attn.ops.tensors import Shape, Tensor


class AttentionLayer(WeightedLayer):
    """A layer that runs the attention core."""

    samples: ClassVar[bool] = False
    """Whether the layer draws random numbers even without dropout."""

    def __init__(
        self,
        *,
        alignment: str = "softmax",
        dropout: float = 0.0,
        seed: int | None = None,
        jit_compile: bool | str = "auto",
        **kwargs: Any,
    ) -> None:
        super().__init__(**kwargs)
        self.alignment = checks.option("alignment", alignment, ALIGNMENTS)
        self.dropout = checks.rate("dropout", dropout)
        self.seed = checks.seed(seed)
        self.jit_compile = checks.option("jit_compile", jit_compile, ("auto", True, False))
        random = self.dropout or self.samples
        self.seed_generator = keras.random.SeedGenerator(self.seed) if random else None

    def _draw_seed(self, training: bool | None) -> Tensor | None:
        return self.seed_generator.next() if training and self.seed_generator else None

    def _recipe(self) -> Recipe:
        """This layer's choices."""
        return Recipe(align=ALIGNMENTS[self.alignment])

    def _run(
        self,
        recipe: Recipe,
        operands: Operands,
        weights_shape: Shape | None,
        packed_from: tuple = (),
    ) -> Attended:
        """Run the core. With `weights_shape`, the result has its weights too, in that shape.

        `packed_from` has the masks of any packed queries and, if they are others, keys.
        """
        warn_of_many_compilations(operands)
        operands = clear_unused(operands)
        route = route_for(operands, self.jit_compile)
        rate = 0.0 if operands.seed is None else self.dropout
        if weights_shape is None:
            recipe = dataclasses.replace(recipe, dropout=rate)
            if packed_from:
                return attend_in_groups(route, recipe, operands, *packed_from)
            return route(recipe, operands)
        attended = route(dataclasses.replace(recipe, return_weights=True), operands)
        # Compute the context from the returned weights, so that it has a gradient to them.
        weights = ops.reshape(attended.weights, weights_shape)
        context = combine(ops.reshape(weights, ops.shape(attended.weights)), rate, operands)
        return attended._replace(context=context, weights=weights)


def child_seed(seed: int | None, index: int) -> int | None:
    """A seed for a sublayer, unlike its siblings' and those under neighbouring seeds."""
    return None if seed is None else (seed * 7919 + index) % 2**31
