"""The one stage that skips padding: the outermost layer packs, and those inside it are told."""

from collections.abc import Callable, Sequence

import keras

from keras_attn.layers.core.base import is_ours
from keras_attn.layers.core.recording import current_record
from keras_attn.layers.core.steps import Steps
from keras_attn.layers.core.sublayers import made_order
from keras_attn.layers.position_bias import PositionBias
from keras_attn.ops.fast.packing import Packing, packing_pays
from keras_attn.ops.fast.paths import is_long_and_causal
from keras_attn.ops.masks import mask_or_ones
from keras_attn.ops.tensors import Tensor


class Packed(Packing):
    """The `packing` argument of a layer whose inputs are real tokens, each a row of one step.

    Attributes:
        steps: The input as it was.
        memory: The packing of any memory.
    """

    def __init__(self, steps: Steps, memory: Steps | None) -> None:
        super().__init__(mask_or_ones(steps.mask, steps.x))
        self.steps = steps
        self.memory = memory and Packing(mask_or_ones(memory.mask, memory.x))


def skips_padding(layer: keras.Layer, *inputs: Steps, causal: bool = False) -> bool:
    """Whether a multi-head layer, block or stack can run on real tokens alone, and would gain."""
    if causal and is_long_and_causal(inputs[0].x.shape[1], layer.num_heads):
        return False  # Flash attention needs whole rows.
    pays = any(packing_pays(steps.x, steps.mask) for steps in inputs)
    return pays and current_record() is None and _takes_tokens(layer)


def on_real_tokens(call: Callable, steps: Steps, memories: Sequence[Steps] = ()) -> Tensor:
    """`call(inputs, *memories, packing=...)`, with its output put back among the padding."""
    packing = Packed(steps, memories[0] if memories else None)
    packed = [packing.memory.pack(memory.x) for memory in memories] if packing.memory else []
    return steps.give_back(packing.unpack(call(packing.pack(steps.x), *packed, packing=packing)))


def _takes_tokens(layer: keras.Layer) -> bool:
    """A user's own part may need the tokens in their rows, and XLA would compile for each batch."""
    return getattr(layer, "jit_compile", None) is not True and all(
        is_ours(part) and part.activity_regularizer is None and _takes_tokens(part)
        for part in made_order(layer)
        if not isinstance(part, PositionBias)
    )
