"""The base of the public layers: their options, and kernels that may have LoRA or be int8."""

import functools
from collections.abc import Callable
from typing import Any

import keras
from keras import ops

from keras_attn.layers.core import checks
from keras_attn.layers.core.base import MaskedLayer, is_ours
from keras_attn.layers.core.checks import CHECKS, DENSE_DEFAULTS
from keras_attn.layers.core.sublayers import (
    all_layers,
    forget_variable,
    mark_quantized,
    sublayers,
    unlocked,
)
from keras_attn.ops import target
from keras_attn.ops.tensors import Shape, Tensor, linear, widen

_LORA_START = ("he_uniform", "zeros")
# The other names under which Keras's RNN cells and norms keep an option.
_ALSO = {
    "use_bias": "center",
    **{f"kernel_{x}": f"recurrent_{x}" for x in ("initializer", "regularizer", "constraint")},
}


class WeightedLayer(MaskedLayer):
    """A layer whose kernels and biases are `Projection`s.

    A subclass names every argument, so that editors show it, and passes its `locals()` here. Those
    in `CHECKS` become attributes. It keeps the others itself: the order of sublayers is a format.
    """

    config_keys = tuple(DENSE_DEFAULTS)

    def __init__(self, /, **arguments: Any) -> None:
        arguments |= arguments.pop("kwargs", {})
        own = {*self.config_keys, "self", "__class__"} - {"find_mask"}
        super().__init__(**{name: x for name, x in arguments.items() if name not in own})
        for name, value in (DENSE_DEFAULTS | arguments).items():
            if name in CHECKS:
                setattr(self, name, CHECKS[name](name, value))
        self._check_mode(self.quantization_mode, ValueError)
        self._check_lora(self.lora_rank)
        self._projections: list[Projection] = []

    def compute_output_shape(self, inputs_shape: Shape, *others: Any, **named: Any) -> Any:
        return tuple(inputs_shape)

    @property
    def lora_enabled(self) -> bool:
        return self.built and bool(self.lora_rank)

    def enable_lora(
        self,
        rank: int,
        lora_alpha: float | None = None,
        a_initializer: Any = _LORA_START[0],
        b_initializer: Any = _LORA_START[1],
    ) -> None:
        """Freeze every kernel in the layer, and learn `lora_alpha / rank · A B` beside each.

        Biases, norms, RNN cells and single vectors still train. A saved file holds each
        kernel with its update added. A layer with a `kernel_constraint` is refused.
        """
        self._require_built("enable_lora")
        layers = [layer for layer in all_layers(self) if isinstance(layer, WeightedLayer)]
        if not any(layer._projections for layer in layers):
            raise ValueError(f"Layer '{self.name}' has no kernel to which LoRA could be added.")
        rank, alpha = checks.size("rank", rank), checks.optional_positive("lora_alpha", lora_alpha)
        for layer in (layer for layer in layers if layer._projections or layer is self):
            layer._check_lora(rank)
            if layer.lora_rank:
                raise ValueError(f"Layer '{layer.name}' has LoRA already. It is enabled only once.")
        for layer in layers:
            layer.lora_rank, layer.lora_alpha = rank, alpha
            for projection in layer._projections:
                layer._add_lora(projection, (a_initializer, b_initializer))

    def quantize(self, mode: Any = None, type_check: bool = True, config: Any = None) -> None:
        """Keep every kernel in the layer as int8, with a scale for each output."""
        self._quantize_own(mode, type_check, config)
        for layer in all_layers(self):
            if isinstance(layer, WeightedLayer) and (is_ours(layer) or not type_check):
                layer._quantize_own(mode, type_check, config)

    def quantized_call(self, *args: Any, **kwargs: Any) -> Any:
        return self.call(*args, **kwargs)

    def save_own_variables(self, store: Any) -> None:
        own: dict[str, keras.Variable] = {}
        super().save_own_variables(own)
        merged = {key: x for part in self._projections for key, x in part.merged().items()}
        for name, variable in own.items():
            store[name] = merged.get(id(variable), variable)

    def load_own_variables(self, store: Any) -> None:
        super().load_own_variables(store)
        for projection in self._projections:
            projection.clear_lora()

    def _part(self, kind: Any, name: str, **own: Any) -> Any:
        """A new sublayer. It gets `own`, and whichever of this layer's options it also takes."""
        shared = (CHECKS.keys() - DENSE_DEFAULTS) & {*self.config_keys} & {*kind.config_keys}
        options = {key: getattr(self, key) for key in shared} | own
        return kind(**options, dtype=self.dtype_policy, name=name)

    def _part_seed(self, index: int) -> int | None:
        """Unlike those of the other parts, and of layers with neighbouring seeds."""
        return None if self.seed is None else (self.seed * 7919 + index) % 2**31

    def _adapted_kernels(self) -> list[keras.Variable]:
        own = [projection.stored for projection in self._projections if self.lora_rank]
        return [*super()._adapted_kernels(), *own]

    def _adopt(self, child: keras.Layer) -> None:
        super()._adopt(child)
        given = {k: x for k in DENSE_DEFAULTS if (x := getattr(self, k)) != DENSE_DEFAULTS[k]}
        given |= {_ALSO[name]: given[name] for name in given.keys() & _ALSO.keys()}
        for layer in all_layers(child):
            for name in sorted(() if layer.built else given.keys() & vars(layer).keys()):
                setattr(layer, name, fresh(given[name]))
            if layer.quantization_mode and type(layer).quantize is keras.Layer.quantize:
                layer.dtype_policy = layer.dtype_policy.name.partition("_from_")[2]

    def _check_policy(self, policy: Any) -> None:
        super()._check_policy(policy)
        self._check_mode(policy.quantization_mode, ValueError)
        if self.built and self.quantization_mode and not policy.quantization_mode:
            raise ValueError(
                f"Layer '{self.name}' is quantized, which a policy cannot undo. Load the model as "
                "it was saved before."
            )

    def _take_projection(self, projection: "Projection") -> None:
        self._projections.append(projection)
        if self.quantization_mode:
            mark_quantized(self)
        if self.lora_rank:
            self._add_lora(projection, _LORA_START)
        elif sublayers(self):
            self._annex()

    def _add_lora(self, projection: "Projection", initializers: tuple[Any, Any]) -> None:
        with unlocked(annex := self._annex()):
            projection.add_lora(self, annex, initializers)

    def _annex(self) -> keras.Layer:
        if not hasattr(self, "lora"):
            # Its weights' paths extend this layer's, since paths in an `.h5` file must be unique.
            above = (self.path or "").rpartition("/")[0]
            with unlocked(self), keras.name_scope(self.name, override_parent=above):
                self.lora = _Annex(self._quantize_own, self.variable_dtype)
        return self.lora

    def _quantize_own(self, mode: str, type_check: bool, config: Any) -> None:
        # `model.quantize` turns this error into a warning, and goes on to the next layer.
        self._check_mode(mode, NotImplementedError)
        if (type_check and not is_ours(self)) or getattr(config, "weight_quantizer", None):
            raise NotImplementedError(
                f"Layer '{self.name}' stays as it is: it takes no `weight_quantizer`, and a "
                "subclass, which may read the kernels itself, needs `type_check=False`."
            )
        if mark_quantized(self):
            return
        with unlocked(self):
            for projection in self._projections:
                projection.quantize(self)
        if not self.quantization_mode:
            self.dtype_policy = f"int8_from_{self.dtype_policy.name}"

    def _check_mode(self, mode: str | None, error: type[Exception]) -> None:
        if mode not in (None, "int8"):
            raise error(f"Layer '{self.name}' can be quantized only to 'int8'. Received: {mode!r}")

    def _check_lora(self, rank: int | None) -> None:
        if rank is not None and self.kernel_constraint is not None:
            raise ValueError(
                f"Layer '{self.name}' cannot have both LoRA and a `kernel_constraint`, which the "
                "update would not obey. Leave one out."
            )


class OneInputAttention(WeightedLayer):
    """Pools or gates one input. A subclass's `_attend` gives the output and any weights."""

    _layouts: tuple[str, ...] = checks.PLACES

    def call(
        self,
        inputs: Tensor,
        *,
        mask: Tensor | None = None,
        inputs_mask: Tensor | None = None,
        return_attention_scores: bool = False,
        training: bool | None = None,
    ) -> Any:
        x = self._as_input("inputs", inputs, self.width, *self._layouts)
        mask = self._inputs_mask(x, mask, inputs_mask)
        output, weights = self._attend(x, mask, return_attention_scores, training)
        return (output, weights) if return_attention_scores else output


class _Annex(keras.Layer):
    """Holds a layer's LoRA weights, apart from those that are saved.

    It also hears `model.quantize` for that layer: Keras tells only those that have no sublayers.
    """

    def __init__(self, quantize_owner: Callable, dtype: str) -> None:
        super().__init__(name="lora", dtype=dtype)
        self._quantize_owner = quantize_owner
        self.build(())

    def build(self, input_shape: Shape) -> None:
        """It is never called, and gets its weights later."""

    def quantize(self, mode: Any = None, type_check: bool = True, config: Any = None) -> None:
        self._quantize_owner(mode, type_check, config)

    def save_own_variables(self, store: Any) -> None:
        """They are saved merged into the kernels."""

    def load_own_variables(self, store: Any) -> None:
        """As above."""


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
