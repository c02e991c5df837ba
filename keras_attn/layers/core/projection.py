"""The one way in which a layer holds a kernel and its bias: plain, with LoRA, or in int8."""

import functools
from collections.abc import Callable
from typing import Any

import keras
from keras import ops

from keras_attn.layers.core.options import DENSE_DEFAULTS
from keras_attn.layers.core.sublayers import forget_variable
from keras_attn.ops import target
from keras_attn.ops.tensors import Shape, Tensor, linear, widen


class Projection:
    """`x @ kernel + bias`, made as the options of its owner, a `WeightedLayer`, say.

    It is no layer: its variables are its owner's, under attributes of their own names, which is
    where saved files have them. `stored` is the kernel's, which may be int8 and has no LoRA update.

    Args:
        name: The kernel's, such as "query_kernel".
        shape: `(inputs, outputs)`, or `(groups, inputs, outputs)`.
        bias: The bias's name, or None for none. By default it follows the kernel's: "query_bias".
        initializer: In place of the default, for an owner that was given none.
        small: It is a few vectors or a table, which neither LoRA nor int8 would gain from.
    """

    def __init__(
        self,
        owner: Any,
        name: str,
        shape: Shape,
        *,
        bias: str | None = "",
        initializer: Any = None,
        small: bool = False,
    ) -> None:
        self.name, self.shape = name, shape
        self.bias: keras.Variable | None = None
        self._scale: keras.Variable | None = None
        self._lora: tuple[keras.Variable, keras.Variable, float] | None = None
        if initializer is None or owner.kernel_initializer != DENSE_DEFAULTS["kernel_initializer"]:
            initializer = _for_each_matrix(owner.kernel_initializer, shape)
        if owner.quantization_mode and not small:
            self._make_int8(owner)
        else:
            rules = {"regularizer": owner.kernel_regularizer, "constraint": owner.kernel_constraint}
            self.stored = own_weight(owner, name, shape, initializer, **rules)
        if bias is not None and owner.use_bias:
            rules = {"regularizer": owner.bias_regularizer, "constraint": owner.bias_constraint}
            bias = bias or name.replace("kernel", "bias")
            self.bias = own_weight(owner, bias, shape[-1:], fresh(owner.bias_initializer), **rules)
        if not small:
            owner._take_projection(self)

    @property
    def kernel(self) -> Tensor:
        """The kernel to compute with: in floating point, and with any LoRA update."""
        kernel = self.stored
        if self._scale is not None:
            kernel = ops.cast(_unfolded(kernel), self._scale.dtype) / self._scale
        if self._lora:
            first, second, factor = self._lora
            first = first if self._scale is None else _unfolded(first)
            kernel = kernel + factor * ops.matmul(first, second)
        return kernel

    def __call__(self, x: Tensor, activation: Callable | None = None) -> Tensor:
        kernel, bias = self.kernel, self.bias
        if kernel is not self.stored and target.current().portable:
            # TFLite drops the ReLU after a computed kernel whose bias is absent or all zeros.
            bias = (ops.zeros(self.shape[-1:]) if bias is None else bias) + 1e-30
        return linear(x, kernel, bias, activation)

    def add_lora(self, owner: Any, holder: keras.Layer, initializers: tuple[Any, Any]) -> None:
        """Freeze the kernel, and learn an update of low rank, whose weights `holder` keeps."""
        rank = owner.lora_rank
        shapes = {"a": (*self.shape[:-1], rank), "b": (rank, self.shape[-1])}
        first, second = (
            own_weight(holder, f"{self.name}_{part}", shape, fresh(start))
            for (part, shape), start in zip(shapes.items(), initializers, strict=True)
        )
        first.regularizer = second.regularizer = owner.kernel_regularizer
        self.stored.trainable = False
        self._lora = first, second, (owner.lora_alpha or rank) / rank

    def quantize(self, owner: keras.Layer) -> None:
        """Replace the kernel by int8 and a scale for each output."""
        whole, scale = _as_int8(self.stored)
        forget_variable(owner, self.stored)
        for variable, value in zip(self._make_int8(owner), (whole, scale), strict=True):
            variable.assign(value)

    def merged(self) -> dict[int, Any]:
        """What to save in place of each variable, by its `id`, so that a file needs no LoRA."""
        if not self._lora:
            return {}
        values = (self.kernel,) if self._scale is None else _as_int8(self.kernel)
        pairs = zip((self.stored, self._scale), values, strict=False)
        return {id(variable): ops.convert_to_numpy(value) for variable, value in pairs}

    def clear_lora(self) -> None:
        """Set the update to zero. Its first factor stays, or it could never learn again."""
        if self._lora:
            self._lora[1].assign(ops.zeros(self._lora[1].shape, self._lora[1].dtype))

    def _make_int8(self, owner: keras.Layer) -> tuple[keras.Variable, keras.Variable]:
        fixed = functools.partial(own_weight, owner, trainable=False)
        self.stored = fixed(self.name, self.shape, "zeros", dtype="int8")
        self._scale = fixed(f"{self.name}_scale", self.shape[-1:], "ones")
        return self.stored, self._scale


def learned_vectors(owner: Any, name: str, shape: Shape) -> Projection:
    """A table, whose rows by default start as small normal numbers."""
    start = keras.initializers.RandomNormal(stddev=0.02)
    return Projection(owner, name, shape, bias=None, initializer=start, small=True)


def own_weight(owner: Any, name: str, shape: Shape, start: Any, **options: Any) -> keras.Variable:
    """A new variable, which is also the attribute `name` of `owner`."""
    # Each use casts for itself: Keras's autocast would round in `call` but not in `attend`.
    variable = owner.add_weight(shape, start, name=name, autocast=False, **options)
    setattr(owner, name, variable)
    return variable


def fresh(option: Any) -> Any:
    """An initializer anew, since one without a seed gives the same numbers at every use."""
    if isinstance(option, keras.initializers.Initializer):
        return type(option).from_config(option.get_config())
    return option


def _for_each_matrix(initializer: Any, shape: Shape) -> Any:
    """Keras would count the groups of a stack of matrices into their fans."""
    if len(shape) == 2:
        return fresh(initializer)
    starts = [keras.initializers.get(fresh(initializer)) for _ in range(shape[0])]
    return lambda shape, dtype: ops.stack([start(shape[1:], dtype=dtype) for start in starts])


def _unfolded(weight: Tensor) -> Tensor:
    """`weight`, as an ONNX file will keep it, in place of the floats that are computed from it."""
    if target.current().export != "onnx":
        return weight
    # tf2onnx works out whatever is constant, unless a step on the way is this large. onnxruntime
    # then does it once, on loading.
    zero = ops.min(ops.broadcast_to(ops.arange(2, dtype="int32"), (1_500_000, 2)))
    return ops.take(ops.expand_dims(weight, 0), zero, axis=0)


def _as_int8(kernel: Tensor) -> tuple[Tensor, Tensor]:
    """Whole numbers, and for each output what to divide them by."""
    inputs = tuple(range(len(kernel.shape) - 1))
    whole, scale = keras.quantizers.abs_max_quantize(widen(kernel), inputs)
    return whole, ops.reshape(scale, (-1,))
