"""The options that layers share. A name means the same in every layer, and is checked here."""

import functools
from collections.abc import Callable
from typing import Any

import keras

from keras_attn.layers.core import checks
from keras_attn.ops.alignment import ALIGNMENTS

DENSE_DEFAULTS: dict[str, Any] = {
    "use_bias": True,
    "kernel_initializer": "glorot_uniform",
    "bias_initializer": "zeros",
    **dict.fromkeys(("kernel_regularizer", "bias_regularizer", "kernel_constraint")),
    **dict.fromkeys(("bias_constraint", "lora_rank", "lora_alpha")),
}
"""What every layer takes as `keras.layers.Dense` does."""


def _initializer(name: str, value: Any) -> Any:
    """The default stays a name: making it would draw a seed, and change every seeded model."""
    is_default = isinstance(value, str) and value == DENSE_DEFAULTS[name]
    return value if is_default else keras.initializers.get(value)


_NAMES: dict[Callable, str] = {
    checks.size: """num_layers num_heads ff_dim groups hops episodes ratio kernel_size count
        max_distance""",
    checks.optional_size: """units key_dim value_dim output_dim num_key_value_heads window
        rotary_dim max_length buckets axes lora_rank""",
    checks.flag: """use_bias use_gate gate gated qk_norm rotary norm_first causal cross_attention
        return_state learned bidirectional""",
    checks.rate: "dropout attention_dropout drop_path",
    checks.positive: "epsilon rotary_base",
    checks.optional_positive: "scale softcap layer_scale lora_alpha",
    checks.non_negative: "penalty coverage_penalty",
    functools.partial(checks.option, choices=ALIGNMENTS): "alignment",
    functools.partial(checks.option, choices=("auto", True, False)): "jit_compile",
    functools.partial(checks.option, choices=("layer", "rms")): "normalization",
    lambda _, value: checks.seed(value): "seed",
    _initializer: "kernel_initializer bias_initializer",
    lambda _, value: keras.regularizers.get(value): "kernel_regularizer bias_regularizer",
    lambda _, value: keras.constraints.get(value): "kernel_constraint bias_constraint",
}
CHECKS = {name: check for check, names in _NAMES.items() for name in names.split()}
"""For each option, a function from its name and the value given to the value that is kept."""
