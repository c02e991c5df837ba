"""Keras's implicit masks and `training`, through the public protocol of layers."""

import functools
from typing import Any

import keras

from keras_attn.ops.tensors import Tensor


class _MaskCarrier(keras.Layer):
    """Returns its input, on which Keras then sets the mask that the call was given."""

    def __init__(self) -> None:
        super().__init__(name="mask_carrier", autocast=False)
        self.supports_masking = True

    def call(self, inputs: Tensor, mask: Tensor | None = None) -> Tensor:
        return inputs


class _MaskReader(keras.Layer):
    def __init__(self) -> None:
        super().__init__(name="mask_reader", autocast=False)

    def call(self, inputs: Tensor, mask: Tensor | None = None) -> Tensor | None:
        return mask

    def compute_mask(self, inputs: Tensor, previous_mask: Tensor | None) -> None:
        return None


class _TrainingReader(_MaskReader):
    def call(self, inputs: Tensor, training: bool | None = None) -> bool:
        return bool(training)


_training_reader = functools.cache(_TrainingReader)
_carrier = functools.cache(_MaskCarrier)
_reader = functools.cache(_MaskReader)


def with_mask(x: Tensor, mask: Tensor | None) -> Tensor:
    """Attach `mask` to a newly computed `x`, for the next layer to find."""
    return x if mask is None else _carrier()(x, mask=mask)


def mask_of(x: Tensor, given: Tensor | None = None) -> Tensor | None:
    """The mask given by hand, or else the implicit one. For methods other than `call`."""
    return _reader()(x) if given is None else given


def inherited_training(x: Tensor) -> bool:
    """The `training` that a layer called here on `x` would get. For methods other than `call`."""
    return _training_reader()(x)


def first_given(*masks: Any) -> Any:
    return next((mask for mask in masks if mask is not None), None)
