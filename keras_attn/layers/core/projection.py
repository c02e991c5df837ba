"""The one way in which a layer holds a kernel and its bias."""

from typing import Any

import keras

from keras_attn.ops.tensors import Shape, Tensor, linear


class Projection:
    """`x @ kernel + bias`.

    It is no layer: its variables are its owner's, under attributes of their own names, which is
    where saved files have them.

    Args:
        name: The kernel's, such as "query_kernel".
        bias: The bias's name, or None for none. By default it follows the kernel's: "query_bias".
    """

    def __init__(
        self,
        owner: keras.Layer,
        name: str,
        shape: Shape,
        *,
        bias: str | None = "",
        initializer: Any = "glorot_uniform",
    ) -> None:
        self._kernel = own_weight(owner, name, shape, initializer)
        self.bias = None
        if bias is not None:
            self.bias = own_weight(
                owner, bias or name.replace("kernel", "bias"), shape[-1:], "zeros"
            )

    @property
    def kernel(self) -> Tensor:
        """The kernel to compute with."""
        return self._kernel

    def __call__(self, x: Tensor) -> Tensor:
        return linear(x, self.kernel, self.bias)


def own_weight(owner: keras.Layer, name: str, shape: Shape, initializer: Any) -> keras.Variable:
    """A new variable, which is also the attribute `name` of `owner`."""
    # Each use casts for itself: Keras's autocast would round in `call` but not in `attend`.
    variable = owner.add_weight(name=name, shape=shape, initializer=initializer, autocast=False)
    setattr(owner, name, variable)
    return variable
