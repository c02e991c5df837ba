"""A released path of `keras_attn.cli.runs`."""

from keras_attn.cli.runs import Run

__all__ = ["Run"]
