"""Reading a trained multi-head layer of Keras into the options and weights of ours."""

import math
from typing import Any, NamedTuple

import keras
import numpy as np
from keras import ops

from keras_attn.layers.weights.names import assign_weights

_INPUTS = ("query", "key", "value")
_TRAINING_ONLY = (
    *("kernel_regularizer", "bias_regularizer", "activity_regularizer"),
    *("kernel_constraint", "bias_constraint"),
)


class _Converted(NamedTuple):
    """A Keras layer in our terms. The weights have the names of `MultiHeadCrossAttention`'s."""

    options: dict[str, Any]
    weights: dict[str, np.ndarray]
    widths: dict[str, int]
    sliding_window: int | None


def to_self_attention(kind: type, source: keras.Layer, options: dict[str, Any]) -> Any:
    """A built `kind` that computes `source(x, x)`."""
    converted = _convert(source)
    if len(set(converted.widths.values())) > 1:
        raise ValueError(
            f"Layer '{source.name}' was built for inputs of widths {converted.widths}, so it is "
            "not self-attention. Use `MultiHeadCrossAttention.from_keras`."
        )
    if converted.sliding_window == 1:
        raise _refusal(source, "sliding_window=1", "a window here holds a neighbour on each side")
    # Keras counts the token itself.
    window = converted.sliding_window and converted.sliding_window - 1
    layer = kind(**{**converted.options, "window": window, **options})
    layer.build((None, None, converted.widths["query"]))
    weights = converted.weights
    for part in ("kernel", "bias"):
        apart = [weights.pop(f"{name}_{part}") for name in _INPUTS]
        weights[f"qkv_{part}"] = np.concatenate(apart, axis=-1)
    assign_weights(layer, weights)
    return layer


def to_cross_attention(kind: type, source: keras.Layer, options: dict[str, Any]) -> Any:
    """A built `kind` that computes `source(query, value, key)`."""
    converted = _convert(source)
    if converted.sliding_window:
        reason = "only `MultiHeadSelfAttention.from_keras` takes a window"
        raise _refusal(source, f"sliding_window={converted.sliding_window}", reason)
    layer = kind(**{**converted.options, **options})
    layer.build(*((None, None, converted.widths[name]) for name in ("query", "value", "key")))
    assign_weights(layer, converted.weights)
    return layer


def _convert(source: keras.Layer) -> _Converted:
    _check_kind(source)
    config = source.get_config()
    # `GroupQueryAttention` has no public names for these. Saved files hold them, so they are fixed.
    denses = {name: getattr(source, f"_{name}_dense") for name in (*_INPUTS, "output")}
    _check_options(source, config, denses)
    _, heads, key_dim = denses["query"].kernel.shape
    _, memory_heads, value_dim = denses["value"].kernel.shape
    options = {
        "num_heads": heads,
        "key_dim": max(key_dim, value_dim),
        "num_key_value_heads": None if memory_heads == heads else memory_heads,
        "dtype": source.dtype_policy,
        **{name: config[name] for name in ("dropout", "seed", "name", "trainable")},
    }
    widths = {name: denses[name].kernel.shape[0] for name in _INPUTS}
    weights = _flat_weights(denses, options["key_dim"])
    # We divide the scores by the root of the head's width, which `value_dim` may have raised.
    for name in ("query_kernel", "query_bias"):
        weights[name] = weights[name] * math.sqrt(options["key_dim"] / key_dim)
    return _Converted(options, weights, widths, config.get("sliding_window"))


def _flat_weights(denses: dict[str, Any], head_width: int) -> dict[str, np.ndarray]:
    """Join the heads' axes. Narrow heads are filled with zeros, to which no gradient flows."""

    def joined(x: np.ndarray) -> np.ndarray:
        filled = np.pad(x, [(0, 0)] * (x.ndim - 1) + [(0, head_width - x.shape[-1])])
        return filled.reshape(*x.shape[:-2], -1)

    weights: dict[str, np.ndarray] = {}
    for name, dense in denses.items():
        kernel = ops.convert_to_numpy(dense.kernel)  # With any LoRA update added in.
        flat = joined(kernel.transpose(2, 0, 1)).T if name == "output" else joined(kernel)
        bias = np.zeros(flat.shape[1])
        if dense.bias is not None:
            bias = ops.convert_to_numpy(dense.bias)
            bias = bias if name == "output" else joined(bias)
        weights |= {f"{name}_kernel": flat, f"{name}_bias": bias}
    return weights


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
        if dense.quantization_mode:
            reason = "the weights here are floating-point. Convert the model before `quantize`"
            raise _refusal(source, f"quantization_mode={dense.quantization_mode!r}", reason)
    if config.get("use_gate"):
        raise _refusal(source, "use_gate=True", "the heads here have no gate")
    axes = tuple(config.get("attention_axes", (1,)))
    ranks = {denses[name].equation.index(",") for name in _INPUTS}
    if axes != (1,) or ranks != {3}:
        reason = "queries here are (batch, steps, width), and attend along the steps"
        raise _refusal(source, f"attention_axes={axes} on inputs of rank {max(ranks)}", reason)
    width, output_shape = denses["query"].kernel.shape[0], tuple(denses["output"].kernel.shape[2:])
    if output_shape != (width,):
        reason = f"the output here is as wide as the query, {width}"
        raise _refusal(source, f"output_shape={output_shape}", reason)
    for name in _TRAINING_ONLY:
        if config.get(name):
            reason = (
                "further training would silently go without it. If that is fine, build a Keras "
                "layer without it, call its `set_weights(layer.get_weights())`, and convert that"
            )
            raise _refusal(source, name, reason)


def _refusal(source: keras.Layer, option: str, reason: str) -> ValueError:
    return ValueError(
        f"`from_keras` cannot carry over {option} of layer '{source.name}': {reason}."
    )
