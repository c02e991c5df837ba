"""A released path of `keras_attn.cli.flags`."""

from keras_attn.cli.flags import *  # noqa: F403
