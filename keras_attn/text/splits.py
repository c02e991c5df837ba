"""A released path of `keras_attn.data.splits`."""

from keras_attn.data.splits import *  # noqa: F403
