"""Reading a trained multi-head layer of Keras into the options and weights of ours."""

from typing import Any, NamedTuple

import keras
import numpy as np
from keras import ops

from keras_attn.layers.weights.names import assign_weights

_INPUTS = ("query", "key", "value")
# The options that have the same name and meaning here.
_SAME = (
    *("dropout", "seed", "name", "trainable", "use_bias", "use_gate"),
    *("kernel_initializer", "kernel_regularizer", "kernel_constraint"),
    *("bias_initializer", "bias_regularizer", "bias_constraint"),
)
_WITHOUT = (
    "To go without it, build a Keras layer that lacks it, call its "
    "`set_weights(layer.get_weights())`, and convert that"
)


class _Converted(NamedTuple):
    """A Keras layer in our terms. The weights have the names of `MultiHeadCrossAttention`'s."""

    options: dict[str, Any]
    weights: dict[str, np.ndarray]
    widths: dict[str, int]
    sliding_window: int | None
    on_grid: bool
    int8: bool


def to_self_attention(kind: type, source: keras.Layer, options: dict[str, Any]) -> Any:
    """A built `kind` that computes `source(x, x)`."""
    converted = _convert(source)
    if len(set(converted.widths.values())) > 1:
        raise ValueError(
            f"Layer '{source.name}' was built for inputs of widths {converted.widths}, so it is "
            "not self-attention. Use `MultiHeadCrossAttention.from_keras`."
        )
    if converted.sliding_window == 1:
        raise _refusal(source, "sliding_window=1", "a window here spans at least three tokens")
    if converted.sliding_window and converted.on_grid:
        raise _refusal(source, "sliding_window", "on a grid, a window here holds along each axis")
    # Keras counts the token itself.
    window = converted.sliding_window and converted.sliding_window - 1
    weights = converted.weights
    for part in ("kernel", "bias") if converted.options["use_bias"] else ("kernel",):
        apart = [weights.pop(f"{name}_{part}") for name in _INPUTS]
        weights[f"qkv_{part}"] = np.concatenate(apart, axis=-1)
    return _make(kind, converted, {"window": window, **options}, ["query"])


def to_cross_attention(kind: type, source: keras.Layer, options: dict[str, Any]) -> Any:
    """A built `kind` that computes `source(query, value, key)`."""
    converted = _convert(source)
    if converted.sliding_window:
        reason = "only `MultiHeadSelfAttention.from_keras` takes a window"
        raise _refusal(source, f"sliding_window={converted.sliding_window}", reason)
    if converted.on_grid:
        reason = "only `MultiHeadSelfAttention.from_keras` takes a grid of queries"
        raise _refusal(source, "attention_axes=(1, 2)", reason)
    return _make(kind, converted, options, ["query", "value", "key"])


def _make(kind: type, converted: _Converted, options: dict[str, Any], inputs: list[str]) -> Any:
    options = {**converted.options, **options}
    rank, alpha = options.pop("lora_rank", None), options.pop("lora_alpha", None)
    layer = kind(**options)
    layer.build(*((None, None, converted.widths[name]) for name in inputs))
    assign_weights(layer, converted.weights)
    if converted.int8:  # Both scale each output by its largest weight, so the integers stay.
        layer.quantize("int8", type_check=False)
    if rank:
        layer.enable_lora(rank, alpha)
    return layer


def _convert(source: keras.Layer) -> _Converted:
    _check_kind(source)
    config = source.get_config()
    names = (*_INPUTS, "output", *(["gate"] if config.get("use_gate") else []))
    # `GroupQueryAttention` has no public names for these. Saved files hold them, so they are fixed.
    denses = {name: getattr(source, f"_{name}_dense") for name in names}
    _check_options(source, config, denses)
    shapes = {name: dense.kernel.shape for name, dense in denses.items()}
    widths = {name: shapes[name][0] for name in _INPUTS}
    (_, heads, key_dim), (_, memory_heads, value_dim) = shapes["query"], shapes["value"]
    options = {
        "num_heads": heads,
        "key_dim": key_dim,
        "num_key_value_heads": None if memory_heads == heads else memory_heads,
        "value_dim": None if value_dim == key_dim else value_dim,
        "output_dim": None if shapes["output"][2] == widths["query"] else shapes["output"][2],
        "dtype": source.dtype_policy,
        **{name: config[name] for name in _SAME if name in config},
    }
    for dense in (dense for dense in denses.values() if dense.lora_enabled):
        # KerasHub freezes the layer, and then thaws the sublayers that it adapts.
        options["trainable"] = any(weight.trainable for weight in source.weights)
        options |= {"lora_rank": dense.lora_rank, "lora_alpha": dense.lora_alpha}
    weights = {key: x for name in names for key, x in _flat_weights(name, denses[name]).items()}
    int8 = all(dense.quantization_mode for dense in denses.values())
    on_grid = _input_rank(denses["query"]) == 4
    return _Converted(options, weights, widths, config.get("sliding_window"), on_grid, int8)


def _flat_weights(name: str, dense: Any) -> dict[str, np.ndarray]:
    """In floating point, with the heads' axes joined."""
    saved: dict[str, Any] = {}
    dense.save_own_variables(saved)  # This adds any LoRA update into the kernel.
    kernel, *others = map(ops.convert_to_numpy, saved.values())
    kernel = kernel.reshape((-1, kernel.shape[2]) if name == "output" else (len(kernel), -1))
    if dense.quantization_mode:
        kernel = kernel / others.pop().reshape(-1)
    return {f"{name}_kernel": kernel, **{f"{name}_bias": bias.reshape(-1) for bias in others}}


def _input_rank(dense: Any) -> int:
    return dense.equation.index(",")


def _check_kind(source: Any) -> None:
    if type(source) not in (keras.layers.MultiHeadAttention, keras.layers.GroupQueryAttention):
        raise ValueError(
            "`from_keras` takes a `keras.layers.MultiHeadAttention` or `GroupQueryAttention`, and "
            f"no subclass, which may compute something else. Received: a {type(source).__name__}"
        )
    if not source.built:
        raise ValueError(
            f"Layer '{source.name}' is not built, so it has no weights to carry over. Call it "
            "once, or load the trained model first."
        )


def _check_options(source: keras.Layer, config: dict[str, Any], denses: dict[str, Any]) -> None:
    for dense in denses.values():
        if dense.quantization_mode not in (None, "int8"):
            reason = "only int8 is supported here. Convert the model before `quantize`"
            raise _refusal(source, f"quantization_mode={dense.quantization_mode!r}", reason)
    axes = tuple(config.get("attention_axes", (1,)))
    ranks = {_input_rank(denses[name]) for name in _INPUTS}
    if (axes, ranks) not in [((1,), {3}), ((1, 2), {4})]:
        reason = "attention here is along the steps of a sequence, or over the whole of a grid"
        raise _refusal(source, f"attention_axes={axes} on inputs of rank {max(ranks)}", reason)
    if len(output_shape := tuple(denses["output"].kernel.shape[2:])) > 1:
        reason = "the output here is one vector for each query. Put a `Reshape` after the layer"
        raise _refusal(source, f"output_shape={output_shape}", reason)
    if config.get("activity_regularizer"):
        reason = f"Keras puts it on each projection, and here it is on the output. {_WITHOUT}"
        raise _refusal(source, "activity_regularizer", reason)
    for name in ("kernel_constraint", "bias_constraint"):
        if getattr(getattr(denses["query"], name), "axis", 0) != 0:
            reason = f"its `axis` counts an axis of heads, which the weights here lack. {_WITHOUT}"
            raise _refusal(source, name, reason)


def _refusal(source: keras.Layer, option: str, reason: str) -> ValueError:
    return ValueError(
        f"`from_keras` cannot carry over {option} of layer '{source.name}': {reason}."
    )
