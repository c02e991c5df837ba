"""Layers that find masks as the public ones do, and take a tenth of the time to wire and call."""

import keras
from keras import ops

from keras_attn.layers.core.base import MaskedLayer

register = keras.saving.register_keras_serializable(package="tests")


def _real(inputs, mask):
    return ops.ones_like(inputs[..., 0]) if mask is None else ops.cast(mask, inputs.dtype)


def _mean(inputs, mask):
    real, steps = _real(inputs, mask)[..., None], tuple(range(1, len(inputs.shape) - 1))
    return ops.sum(inputs * real, steps) / ops.maximum(ops.sum(real, steps), 1)


@register
class Found(MaskedLayer):
    """Gives the mask that it finds, in ones and zeros."""

    keeps_mask = False

    def call(self, inputs, mask=None):
        return _real(inputs, mask)


@register
class Pool(MaskedLayer):
    """The mean of the real steps."""

    keeps_mask = False

    def call(self, inputs, mask=None):
        return _mean(inputs, mask)


@register
class Mix(MaskedLayer):
    """Adds that mean to each real step of a sequence."""

    def call(self, inputs, mask=None):
        return (inputs + _mean(inputs, mask)[:, None]) * _real(inputs, mask)[..., None]
