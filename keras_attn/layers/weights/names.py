"""A layer's variables by name, for bringing in weights that were trained elsewhere."""

import difflib
from collections.abc import Iterator, Mapping
from typing import Any

import keras
import numpy as np
from keras import ops

from keras_attn.layers.core.sublayers import numbered, sublayers

_MOST_LISTED = 20


def named_weights(layer: keras.Layer) -> dict[str, keras.Variable]:
    """Every variable of a built Keras layer or model, in the order of `layer.weights`.

    A name is those of the sublayers that lead to the variable, then its own, joined by "/", as in
    "self_attention/qkv_kernel". Unlike `variable.path`, it does not depend on where the layer was
    built. A shared variable is listed once, and a repeated name gets ":1", ":2".

    Args:
        layer: The layer or model.

    Example:
        >>> block = keras_attn.TransformerBlock(num_heads=2, ff_dim=16)
        >>> block.build((None, None, 8))
        >>> tuple(keras_attn.named_weights(block)["self_attention/qkv_kernel"].shape)
        (8, 24)
    """
    if not isinstance(layer, keras.Layer):
        raise ValueError(f"`layer` must be a Keras layer or model, not a {type(layer).__name__}.")
    if not layer.built:
        raise ValueError(f"Layer '{layer.name}' is not built. Call it once, or call its `build`.")
    paths: dict[int, str] = {}
    for path, variable in _walk(layer, ""):
        paths.setdefault(id(variable), path)
    names = numbered(paths[id(variable)] for variable in layer.weights)
    return dict(zip(names, layer.weights, strict=True))


def assign_weights(layer: keras.Layer, weights: Mapping[str, Any]) -> None:
    """Set all of a layer's `named_weights` from arrays or tensors, cast to the variables' dtypes.

    An unknown name, a missing name or a wrong shape is refused before anything is changed.

    Args:
        layer: A built Keras layer or model.
        weights: An array for each name. PyTorch's tensors work too.

    Example:
        >>> layer = keras_attn.LuongAttention("general")
        >>> layer.build((None, None, 8), (None, None, 8))
        >>> keras_attn.assign_weights(layer, {"score/kernel": np.eye(8)[None]})
    """
    variables = named_weights(layer)
    if not isinstance(weights, Mapping):
        raise ValueError(
            "`weights` must map names to arrays. For a list, call `layer.set_weights`. "
            f"Received: a {type(weights).__name__}"
        )
    _check_names(layer, variables, weights)
    values = {name: _checked(name, weights[name], variables[name]) for name in variables}
    for name, value in values.items():
        variables[name].assign(value)


def _walk(layer: keras.Layer, prefix: str) -> Iterator[tuple[str, keras.Variable]]:
    """A variable comes first under the layer that owns it, and again under each enclosing one."""
    for child in sublayers(layer):
        yield from _walk(child, f"{prefix}{child.name}/")
    yield from ((prefix + variable.name, variable) for variable in layer.weights)


def _check_names(layer: keras.Layer, variables: Mapping[str, Any], weights: Mapping) -> None:
    missing = [name for name in variables if name not in weights]
    for name in weights:
        if name not in variables:
            close = difflib.get_close_matches(str(name), missing or variables, n=1)
            hint = f"Is it '{close[0]}'?" if close else "`named_weights(layer)` lists them."
            raise ValueError(f"Layer '{layer.name}' has no weight named {name!r}. {hint}")
    if missing:
        listed = ", ".join(f"'{x}' {tuple(variables[x].shape)}" for x in missing[:_MOST_LISTED])
        raise ValueError(
            f"`weights` lacks {len(missing)} of the weights of layer '{layer.name}': {listed}. To "
            "keep their values, pass `{**named_weights(layer), **weights}`."
        )


def _checked(name: str, value: Any, variable: keras.Variable) -> np.ndarray:
    if hasattr(value, "detach"):  # A PyTorch parameter, whichever backend Keras runs on.
        value = value.detach().cpu().double()
    is_ours = ops.is_tensor(value) or isinstance(value, keras.Variable)
    array = ops.convert_to_numpy(value) if is_ours else np.asarray(value)
    wanted = tuple(variable.shape)
    if array.shape != wanted:
        transposed = array.shape[::-1] == wanted
        hint = " Kernels are (inputs, outputs), so transpose it." if transposed else ""
        raise ValueError(
            f"Weight '{name}' must have shape {wanted}. Received: {array.shape}.{hint}"
        )
    if array.dtype.kind in "OSU":
        raise ValueError(f"Weight '{name}' must hold numbers. Received: dtype {array.dtype}")
    return array.astype(variable.dtype, copy=False)
