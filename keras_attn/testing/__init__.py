"""The contract of the library's layers, to run on your own with any test runner and backend."""

from keras_attn.testing.contract import OPTIONAL_RULES, RULES, check_layer

__all__ = ["OPTIONAL_RULES", "RULES", "check_layer"]
