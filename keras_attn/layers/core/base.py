"""What every layer shares: config, symbolic calls, seeds, and the way into the core."""

import dataclasses
from typing import Any, ClassVar, TypeAlias

import keras
from keras import ops

from keras_attn.layers.core import checks
from keras_attn.layers.core.masking import first_given
from keras_attn.layers.core.recording import gives_weights, recordable
from keras_attn.ops.attention import Attended, Operands, Recipe, clear_unused
from keras_attn.ops.fast.paths import lengths_up_to, run_attention
from keras_attn.ops.tensors import Shape, Tensor

register = keras.saving.register_keras_serializable(package="keras_attn")

SEQUENCE = "batch, steps, width"
STEP = "batch, width"

ConfigKeys: TypeAlias = tuple[str, ...]


class MaskedLayer(keras.Layer):
    """A layer that takes padding masks, implicit or given by hand.

    Attributes:
        config_keys: The constructor's arguments, each kept in an attribute of its name.
        keeps_mask: Whether the first input's mask goes on with the first output.
    """

    config_keys: ClassVar[ConfigKeys] = ()
    keeps_mask: ClassVar[bool] = True

    def __init_subclass__(cls, **kwargs: Any) -> None:
        """Let `attention_weights` hear every method of ours that can return weights."""
        super().__init_subclass__(**kwargs)
        if not cls.__module__.startswith("keras_attn."):
            return  # A user's subclass is heard where it calls `super()`.
        # Not `__call__`, which `TimeDistributed` and users' decoding loops go around.
        for name in ("call", "attend"):
            if name in vars(cls) and gives_weights(vars(cls)[name]):
                setattr(cls, name, recordable(vars(cls)[name]))

    def compute_mask(self, inputs: Tensor, previous_mask: Tensor | None = None) -> Tensor | None:
        return previous_mask if self.keeps_mask else None

    def compute_output_spec(self, *args: Any, **kwargs: Any) -> Any:
        """Trace `call`, so that a functional model is refused what a real call would be."""
        for name, x in [*(("input", x) for x in args), *kwargs.items()]:
            checks.not_ragged(name, x)
        try:
            with lengths_up_to(1):  # Every path gives the same shapes.
                outputs = keras.Operation.compute_output_spec(self, *args, **kwargs)
        except ValueError as error:  # Keras buries the cause under advice on shape inference.
            raise (error.__context__ or error) from None
        mask = first_given(*map(kwargs.get, ("mask", "query_mask", "inputs_mask")))
        if self.keeps_mask and mask is not None:
            keras.tree.flatten(outputs)[0]._keras_mask = mask
        return outputs

    def get_config(self) -> dict[str, Any]:
        return {**super().get_config(), **{key: getattr(self, key) for key in self.config_keys}}

    def _inputs_mask(self, inputs: Tensor, mask: Any, inputs_mask: Any) -> Tensor | None:
        """The one mask behind two names. Beside a hand-given `mask`, the other is implicit."""
        name = "inputs_mask" if mask is None else "mask"
        return checks.padding_mask(name, first_given(mask, inputs_mask), inputs)

    def _as_input(self, name: str, x: Tensor, width: int, *layouts: str) -> Tensor:
        """Check and cast a tensor, also where `__call__` has not."""
        checks.not_ragged(name, x)
        x = ops.convert_to_tensor(x)
        checks.tensor(name, x, width, *layouts)
        return ops.cast(x, self.compute_dtype)

    def _require_built(self, method: str) -> None:
        if not self.built:
            raise ValueError(
                f"`{method}` needs the weights of layer '{self.name}', which is not built. "
                "Call the layer once, or call its `build` with the shapes of the inputs."
            )

    def _kernel(self, name: str, *shape: int) -> keras.Variable:
        return self._weight(name, shape, "glorot_uniform")

    def _bias(self, name: str, width: int) -> keras.Variable:
        return self._weight(name, (width,), "zeros")

    def _weight(self, name: str, shape: Shape, initializer: Any) -> keras.Variable:
        # Each use casts for itself: Keras's autocast would round in `call` but not in `attend`.
        return self.add_weight(name=name, shape=shape, initializer=initializer, autocast=False)


class AttentionLayer(MaskedLayer):
    """A layer that runs the attention core.

    Args:
        dropout: The share of attention weights dropped in training.
        seed: Seeds dropout and sampling. None follows `keras.utils.set_random_seed`.
        jit_compile: Whether XLA compiles score, align and combine. "auto" does on a GPU, and on
            a CPU where it is faster; it never does in an export.
    """

    config_keys: ClassVar[ConfigKeys] = ("dropout", "seed", "jit_compile")
    samples: ClassVar[bool] = False
    """Whether the layer draws random numbers even without dropout."""

    def __init__(
        self,
        *,
        dropout: float = 0.0,
        seed: int | None = None,
        jit_compile: bool | str = "auto",
        **kwargs: Any,
    ) -> None:
        super().__init__(**kwargs)
        self.dropout = checks.rate("dropout", dropout)
        self.seed = checks.seed(seed)
        self.jit_compile = checks.option("jit_compile", jit_compile, ("auto", True, False))
        random = self.dropout or self.samples
        self.seed_generator = keras.random.SeedGenerator(self.seed) if random else None

    def _draw_seed(self, training: bool | None) -> Tensor | None:
        return self.seed_generator.next() if training and self.seed_generator else None

    def _run(self, recipe: Recipe, operands: Operands, return_weights: bool) -> Attended:
        recipe = dataclasses.replace(recipe, dropout=self.dropout, return_weights=return_weights)
        return run_attention(recipe, clear_unused(operands), self.jit_compile)


def child_seed(seed: int | None, index: int) -> int | None:
    """A seed for a sublayer, unlike its siblings' and those under neighbouring seeds."""
    return None if seed is None else (seed * 7919 + index) % 2**31
