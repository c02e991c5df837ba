"""Reading a trained multi-head layer of Keras into the options and weights of ours."""

from collections.abc import Iterator
from typing import Any

import keras
import numpy as np
from keras import ops

from keras_attn.layers.core.checks import DENSE_DEFAULTS
from keras_attn.layers.weights.names import assign_weights

_INPUTS = ("query", "key", "value")
_SAME_OPTIONS = ("dropout", "seed", "name", "trainable", "use_gate", *DENSE_DEFAULTS)
_WITHOUT = (
    "To go without it, build a Keras layer that lacks it, call its "
    "`set_weights(layer.get_weights())`, and convert that"
)


def convert(source: Any, kind: type, overrides: dict[str, Any], *, alone: bool) -> Any:
    """A built `kind` that computes `source(query, value, key)` or, if `alone`, `source(x, x)`."""
    if type(source) not in (keras.layers.MultiHeadAttention, keras.layers.GroupQueryAttention):
        raise ValueError(
            "`from_keras` takes a `keras.layers.MultiHeadAttention` or `GroupQueryAttention`, and "
            f"no subclass, which may compute something else. Received: a {type(source).__name__}"
        )
    if not source.built:
        raise ValueError(f"Layer '{source.name}' is not built. Call it once, or load its model.")
    config = source.get_config()
    names = (*_INPUTS, "output", *(["gate"] if config.get("use_gate") else []))
    # `GroupQueryAttention` has no public names for these. Saved files hold them, so they are fixed.
    denses = {name: getattr(source, f"_{name}_dense") for name in names}
    for what, why in _obstacles(config, denses, alone):
        raise ValueError(f"`from_keras` cannot carry over {what} of layer '{source.name}': {why}.")

    options = _options(source, config, denses) | overrides
    weights = {key: x for name in names for key, x in _flat_weights(name, denses[name]).items()}
    for part in ("kernel", "bias") if alone else ():
        if f"query_{part}" in weights:
            apart = [weights.pop(f"{name}_{part}") for name in _INPUTS]
            weights[f"qkv_{part}"] = np.concatenate(apart, axis=-1)
    rank, alpha = options.pop("lora_rank", None), options.pop("lora_alpha", None)
    layer, inputs = kind(**options), ["query"] if alone else ["query", "value", "key"]
    layer.build(*((None, None, denses[name].kernel.shape[0]) for name in inputs))
    assign_weights(layer, weights)
    if all(dense.quantization_mode for dense in denses.values()):
        layer.quantize("int8", type_check=False)  # Both scale alike, so the integers stay.
    if rank:
        layer.enable_lora(rank, alpha)
    return layer


def _options(source: keras.Layer, config: dict[str, Any], denses: dict[str, Any]) -> dict[str, Any]:
    width, heads, key_dim = denses["query"].kernel.shape
    _, shared, value_dim = denses["value"].kernel.shape
    output_dim = denses["output"].kernel.shape[2]
    options = {
        "num_heads": heads,
        "key_dim": key_dim,
        "num_key_value_heads": None if shared == heads else shared,
        "value_dim": None if value_dim == key_dim else value_dim,
        "output_dim": None if output_dim == width else output_dim,
        "dtype": source.dtype_policy,
        **{name: config[name] for name in _SAME_OPTIONS if name in config},
    }
    if config.get("sliding_window"):
        options["window"] = config["sliding_window"] - 1  # Keras counts the token itself.
    for dense in (dense for dense in denses.values() if dense.lora_enabled):
        # KerasHub freezes the layer, and then thaws the sublayers that it adapts.
        options["trainable"] = any(weight.trainable for weight in source.weights)
        options |= {"lora_rank": dense.lora_rank, "lora_alpha": dense.lora_alpha}
    return options


def _flat_weights(name: str, dense: Any) -> dict[str, np.ndarray]:
    """In floating point, with the heads' axes joined."""
    saved: dict[str, Any] = {}
    dense.save_own_variables(saved)  # This adds any LoRA update into the kernel.
    kernel, *others = map(ops.convert_to_numpy, saved.values())
    kernel = kernel.reshape((-1, kernel.shape[2]) if name == "output" else (len(kernel), -1))
    if dense.quantization_mode:
        kernel = kernel / others.pop().reshape(-1)
    return {f"{name}_kernel": kernel, **{f"{name}_bias": bias.reshape(-1) for bias in others}}


def _obstacles(config: dict, denses: dict[str, Any], alone: bool) -> Iterator[tuple[str, str]]:
    for mode in {dense.quantization_mode for dense in denses.values()} - {None, "int8"}:
        yield f"quantization_mode={mode!r}", "only int8 works here. Convert before `quantize`"
    axes, window = tuple(config.get("attention_axes", (1,))), config.get("sliding_window")
    ranks = {denses[name].equation.index(",") for name in _INPUTS}
    if (axes, ranks) not in [((1,), {3}), ((1, 2), {4})]:
        reason = "attention here is along the steps of a sequence, or over the whole of a grid"
        yield f"attention_axes={axes} on inputs of rank {max(ranks)}", reason
    if len(shape := tuple(denses["output"].kernel.shape[2:])) > 1:
        yield f"output_shape={shape}", "each query gives one vector here. Add a `Reshape` after it"
    if config.get("activity_regularizer"):
        yield "activity_regularizer", f"Keras has it on each projection, not the output. {_WITHOUT}"
    for name in ("kernel_constraint", "bias_constraint"):
        if getattr(getattr(denses["query"], name), "axis", 0) != 0:
            yield name, f"its `axis` counts an axis of heads, which kernels here lack. {_WITHOUT}"
    if alone and len(widths := {denses[name].kernel.shape[0] for name in _INPUTS}) > 1:
        yield f"the input widths {sorted(widths)}", "use `MultiHeadCrossAttention.from_keras`"
    if not alone and (window or len(axes) > 1):
        option = f"sliding_window={window}" if window else f"attention_axes={axes}"
        yield option, "only `MultiHeadSelfAttention.from_keras` takes that"
    if window == 1:
        yield "sliding_window=1", "a window here spans at least three tokens"
    if window and len(axes) > 1:
        yield "sliding_window", "on a grid, a window here holds along each axis"
