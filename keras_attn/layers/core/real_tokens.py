"""The one stage that skips padding: the outermost layer packs, and those inside it are told."""

import functools
from collections.abc import Callable

import keras
from keras import ops

from keras_attn.layers.core.base import is_ours
from keras_attn.layers.core.recording import current_record
from keras_attn.layers.core.steps import Steps
from keras_attn.layers.core.sublayers import all_layers, made_order
from keras_attn.layers.position_bias import PositionBias
from keras_attn.ops import target
from keras_attn.ops.fast.bins import bins_pay, in_bins
from keras_attn.ops.fast.packing import Packing, packing_pays
from keras_attn.ops.fast.paths import is_long_and_causal
from keras_attn.ops.masks import mask_or_ones
from keras_attn.ops.noise import vary_seed
from keras_attn.ops.tensors import Tensor, Tensors


class Packed(Packing):
    """The `packing` argument of a layer whose inputs are real tokens, each a row of one step."""

    def __init__(self, steps: Steps, memory: Steps | None) -> None:
        super().__init__(mask_or_ones(steps.mask, steps.x))
        self.steps = steps  # The input as it was.
        self.memory = memory and Packing(mask_or_ones(memory.mask, memory.x))


def token_runner(layer: keras.Layer, *inputs: Steps, causal: bool = False) -> Callable | None:
    """If the layer would gain by it, `run(call, *memories)`, which works on real tokens alone."""
    steps = inputs[0]
    if causal and is_long_and_causal(steps.x.shape[1], layer.num_heads):
        return None  # Flash attention needs whole rows.
    # Rows that share a bin are its segments, which cannot each read a memory or drop a path.
    reads_memory = getattr(layer, "cross_attention", hasattr(layer, "prepare"))
    needs_rows = reads_memory or getattr(layer, "drop_path", 0)
    plain = not needs_rows and steps.grid is None and steps.segments is None
    binned = plain and bins_pay(steps.x, steps.mask)
    pays = binned or any(packing_pays(x.x, x.mask) for x in inputs)
    if not (pays and current_record() is None and _takes_tokens(layer)):
        return None
    return functools.partial(_on_bins, layer, steps) if binned else functools.partial(_pack, steps)


def _pack(steps: Steps, call: Callable, *memories: Steps) -> Tensor:
    packing = Packed(steps, memories[0] if memories else None)
    packed = [packing.memory.pack(memory.x) for memory in memories] if packing.memory else []
    return steps.give_back(packing.unpack(call(packing.pack(steps.x), *packed, packing=packing)))


def _on_bins(layer: keras.Layer, steps: Steps, call: functools.partial) -> Tensor:
    """The gradient runs each turn again, so weights and seeds go into the loop as tensors."""
    generators = [x for part in all_layers(layer) if (x := getattr(part, "seed_generator", None))]
    variables = [*layer.weights, *(generator.state for generator in generators)]
    values = {str(number): ops.reshape(x, x.shape) for number, x in enumerate(variables)}
    if call.keywords["training"]:
        for generator in generators:
            generator.next()

    def forward(turn: Tensor, x: Tensor, mask: Tensor, ids: Tensor, values: Tensors) -> Tensor:
        state = [(variable, values[str(number)]) for number, variable in enumerate(variables)]
        # A turn counts on from its seed, so those of successive batches must lie apart.
        seeds = [
            (v, vary_seed(8 * seed, stream=4, step=turn)) for v, seed in state[len(layer.weights) :]
        ]
        with (
            keras.StatelessScope(state + seeds, initialize_variables=False),
            target.resolved(by_length=True),
        ):
            return call(x, mask=mask, segment_ids=ids)

    width = layer.compute_output_shape(steps.x.shape)[-1]
    return steps.give_back(in_bins(forward, steps.x, steps.mask, values, width))


def _takes_tokens(layer: keras.Layer) -> bool:
    """A user's own part may need the tokens in their rows, and XLA would compile for each batch."""
    return getattr(layer, "jit_compile", None) is not True and all(
        is_ours(part) and part.activity_regularizer is None and _takes_tokens(part)
        for part in made_order(layer)
        if not isinstance(part, PositionBias)
    )
