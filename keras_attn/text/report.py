"""A released path of `keras_attn.cli.report`."""

from keras_attn.cli.report import *  # noqa: F403
