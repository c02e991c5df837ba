"""What each of Keras's layers and operations does to the steps of a sequence or a grid.

A move takes a call, its first tensor and that tensor's mask, which covers the leading axes. It
returns the mask of the output, or None if the output has no padded steps, or raises `Unknown`.
"""

import math
import re
from collections.abc import Callable
from functools import cache
from typing import Any

import keras
import numpy as np
from keras import ops

from keras_attn.layers.core.lost_masks.graph import Node, arguments
from keras_attn.ops.tensors import Tensor


class Unknown(Exception):
    """Where the steps go is not known."""


def require(condition: Any) -> None:
    if not condition:
        raise Unknown


def keras_name(operation: Any) -> str:
    """The class's name if Keras wrote it, else "". A subclass may do anything."""
    kind = type(operation)
    return kind.__name__ if kind.__module__.startswith("keras.") else ""


IN_PLACE = frozenset(
    """
    Add Subtract Multiply Divide DivideNoNan TrueDivide FloorDivide Mod Power Maximum Minimum Where
    Equal NotEqual Greater GreaterEqual Less LessEqual LogicalAnd LogicalOr LogicalXor LogicalNot
    Logaddexp Hypot Arctan2 Negative Abs Absolute Sign Square Sqrt Rsqrt Reciprocal Exp Exp2 Expm1
    Log Log2 Log10 Log1p Erf Sin Cos Tan Sinh Cosh Tanh Arcsin Arccos Arctan Arcsinh Arccosh Arctanh
    Ceil Floor Round Trunc Clip NanToNum Isnan Isinf Isfinite Cast SaturateCast ConvertToTensor
    Array Copy StopGradient Relu Relu6 LeakyRelu Elu Selu Celu Gelu Silu
    HardSilu Sigmoid HardSigmoid LogSigmoid HardTanh Softplus Softsign Squareplus Threshold Softmax
    LogSoftmax Sparsemax Normalize BatchNorm LayerNorm RMSNorm RMSNormalization Embedding
    Cumsum Cumprod
    """.split()  # noqa: SIM905
)
"""Each step stays where it is. With several tensors, they broadcast against each other."""


def _step_axes(axis: Any, rank: int, mask: Tensor) -> list[int]:
    require(axis is not None)
    axes = [int(a) % rank for a in np.ravel(axis) if a % rank < mask.ndim]
    require(0 not in axes)
    return axes


def _along_axes(node: Node, x: Tensor, mask: Tensor) -> Tensor:
    """Most of these operations are known only where they work on the features."""
    operation, name = node.operation, keras_name(node.operation)
    for axis in _step_axes(operation.axis, max(x.ndim, node.outputs[0].ndim), mask):
        if name == "Flip":
            mask = ops.flip(mask, axis)
        elif name == "Roll" and np.ndim(operation.axis) == 0:
            mask = ops.roll(mask, operation.shift, axis)
        else:
            require(name == "Repeat")
            mask = ops.repeat(mask, operation.repeats, axis)
    return mask


def _reduce(node: Node, x: Tensor, mask: Tensor) -> Tensor | None:
    axis = node.operation.axis
    axes = [] if axis is None else _step_axes(axis, x.ndim, mask)
    if axis is None or len(axes) == mask.ndim - 1:
        return None
    return ops.any(mask, axes, keepdims=node.outputs[0].ndim == x.ndim) if axes else mask


def _index(node: Node, x: Tensor, mask: Tensor) -> Tensor | None:
    key = arguments(node)["key"]
    key = list(key) if isinstance(key, list | tuple) else [key]
    key += [] if any(part is ... for part in key) else [...]
    at = key.index(...)
    key[at : at + 1] = [slice(None)] * (x.ndim + 1 - sum(part is not None for part in key))
    key = key[: mask.ndim]
    require(isinstance(key[0], slice) and None not in key)
    return None if all(isinstance(part, int) for part in key[1:]) else _sliced(mask, key)


def _sliced(mask: Tensor, key: list[Any]) -> Tensor:
    whole = all(part in (slice(None), slice(None, None, 1)) for part in key[: mask.ndim])
    return mask if whole else mask[tuple(key[: mask.ndim])]


def _transpose(node: Node, x: Tensor, mask: Tensor) -> Tensor:
    operation = node.operation
    if keras_name(operation) == "Swapaxes":
        require(not _step_axes([operation.axis1, operation.axis2], x.ndim, mask))
        return mask
    axes = (0, *operation.dims) if isinstance(operation, keras.Layer) else operation.axes
    require(axes is not None and list(axes[: mask.ndim]) == list(range(mask.ndim)))
    return mask


def _reshape(node: Node, x: Tensor, mask: Tensor) -> Tensor:
    shape = node.outputs[0].shape
    before, after = x.shape[mask.ndim :], shape[mask.ndim :]
    require(None not in before)
    same_vectors = None not in after and math.prod(before) == math.prod(after)
    if same_vectors and (mask.ndim == 2 or shape[1 : mask.ndim] == mask.shape[1:]):
        return mask
    require(before == shape[-1:] and None not in shape[1:] and len(shape) > 2)
    return ops.reshape(mask, (-1, *shape[1:-1]))


def _product(node: Node, x: Tensor, mask: Tensor) -> Tensor | None:
    """The last axis is mixed away."""
    if x.ndim == 2:
        return None
    require(mask.ndim < x.ndim == node.outputs[0].ndim)
    return mask


def _einsum(node: Node, x: Tensor, mask: Tensor) -> Tensor:
    operation = node.operation
    equation = operation.equation if isinstance(operation, keras.Layer) else operation.subscripts
    operands, _, result = equation.replace(" ", "").partition("->")
    require(mask.ndim < x.ndim and operands[: mask.ndim] == result[: mask.ndim])
    return mask


def _spatial(node: Node, mask: Tensor, sizes: Any) -> list[Any]:
    """A layer's sizes for each axis that has steps."""
    require(getattr(node.operation, "data_format", "channels_last") == "channels_last")
    require(mask.ndim < node.outputs[0].ndim)
    return np.asarray(sizes).tolist()[: mask.ndim - 1]


def _window(node: Node, x: Tensor, mask: Tensor) -> Tensor:
    """Keep the outputs that the row would have without its padding."""
    layer = node.operation
    strides = _spatial(node, mask, layer.strides)
    size = np.array(getattr(layer, "kernel_size", None) or layer.pool_size)
    spans = _spatial(node, mask, (size - 1) * getattr(layer, "dilation_rate", 1) + 1)
    for axis, span in enumerate(spans if layer.padding == "valid" else (), 1):
        whole, covered = [slice(None)] * axis, 1
        while covered < span:  # Each pass at most doubles the window that must be all real.
            more = min(covered, span - covered)
            ends = (_sliced(mask, [*whole, end]) for end in (slice(-more), slice(more, None)))
            mask, covered = ops.logical_and(*ends), covered + more
    return _sliced(mask, [slice(None), *(slice(None, None, step) for step in strides)])


def _stretch(node: Node, x: Tensor, mask: Tensor) -> Tensor:
    layer = node.operation
    require(getattr(layer, "padding", "same") == "same")
    factors = np.ravel(layer.strides if hasattr(layer, "strides") else layer.size)
    for axis, factor in enumerate(_spatial(node, mask, factors), 1):
        mask = ops.repeat(mask, factor, axis) if factor > 1 else mask
    return mask


def _crop(node: Node, x: Tensor, mask: Tensor) -> Tensor:
    ends = _spatial(node, mask, np.reshape(node.operation.cropping, (-1, 2)))
    return _sliced(mask, [slice(None), *(slice(start, -end or None) for start, end in ends)])


def _pad(node: Node, x: Tensor, mask: Tensor) -> Tensor:
    """The new steps are real: the row would have them without its padding too."""
    operation = node.operation
    if isinstance(operation, keras.Layer):
        widths = [[0, 0], *_spatial(node, mask, np.reshape(operation.padding, (-1, 2)))]
    else:
        widths = np.broadcast_to(operation.pad_width, (x.ndim, 2)).tolist()[: mask.ndim]
    if not np.any(widths):
        return mask
    require(getattr(operation, "mode", "constant") == "constant")
    return ops.equal(ops.pad(ops.cast(ops.equal(mask, False), "int32"), widths), 0)


def _time_distributed(node: Node, x: Tensor, mask: Tensor) -> Tensor:
    if mask.ndim > 2 and node.outputs[0].ndim == 3:  # A sentence is real if any of its words is.
        return ops.any(mask, list(range(2, mask.ndim)))
    require(mask.ndim == 2 or node.operation.layer.supports_masking)
    return mask


_MOVES: dict[str, Callable[[Node, Tensor, Tensor], Tensor | None]] = {
    r"Split|Unstack|Take|TakeAlongAxis|Sort|Glu|Diff|Squeeze|ExpandDims|OneHot": _along_axes,
    r"Flip|Roll|Repeat": _along_axes,
    r"Sum|Mean|Prod|Max|Min|Amax|Amin|Argmax|Argmin|Std|Var|Any|All|Logsumexp|Norm": _reduce,
    r"GetItem": _index,
    r"Permute|Transpose|Swapaxes": _transpose,
    r"Reshape": _reshape,
    r"Dense|Matmul": _product,
    r"EinsumDense|Einsum": _einsum,
    r"(Separable|Depthwise)?Conv\dD|(Max|Average)Pooling\dD": _window,
    r"UpSampling\dD|Conv\dDTranspose": _stretch,
    r"Cropping\dD": _crop,
    r"ZeroPadding\dD|Pad": _pad,
    r"TimeDistributed": _time_distributed,
    r"Global(Max|Average)Pooling\dD|RepeatVector|(Ones|Zeros|Full)Like": lambda *_: None,
}


@cache
def move_of(name: str) -> Callable | None:
    return next((move for names, move in _MOVES.items() if re.fullmatch(names, name)), None)
