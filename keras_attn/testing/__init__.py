"""Checks of your own layers and models, to run with any test runner and backend."""

from keras_attn.testing.contract import OPTIONAL_RULES, RULES, check_layer
from keras_attn.testing.padding import check_padding

__all__ = ["OPTIONAL_RULES", "RULES", "check_layer", "check_padding"]
