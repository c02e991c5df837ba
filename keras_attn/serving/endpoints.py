"""What a model offers to a server."""

from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import numpy as np

from keras_attn.ops.tensors import Tensor, Tensors


class Endpoints(NamedTuple):
    """The signatures of one export, which all take the same inputs.

    Attributes:
        inputs: The `tf.TensorSpec` of each input, by name.
        signatures: By name, functions from named inputs to named outputs.
        warmup: The inputs of one request, for the server to run before it takes traffic.
    """

    inputs: dict[str, Any]
    signatures: dict[str, Callable[[Tensors], Tensors]]
    warmup: Tensors


def as_request(values: Any, specs: dict[str, Any]) -> Tensors:
    """Check a user's `warmup` against the inputs: a server drops a version whose warm-up fails."""
    import tensorflow as tf

    if not isinstance(values, Mapping) or values.keys() != specs.keys():
        received = list(values) if isinstance(values, Mapping) else f"a {type(values).__name__}"
        raise ValueError(
            f"`warmup` must be a dict with a batch for each of {list(specs)}. Received: {received}"
        )
    request = {name: _as_input(name, values[name], spec) for name, spec in specs.items()}
    rows = {name: int(tf.shape(tensor)[0]) for name, tensor in request.items()}
    if len(set(rows.values())) > 1 or 0 in rows.values():
        raise ValueError(f"`warmup` needs equally many rows, 1 or more, of each. Received: {rows}")
    return request


def _as_input(name: str, value: Any, spec: Any) -> Tensor:
    import tensorflow as tf

    wanted = f"`warmup[{name!r}]` must be {spec.dtype.name} of shape {spec.shape}."
    try:
        tensor = tf.constant(np.asarray(value, spec.dtype.as_numpy_dtype), spec.dtype)
    except (TypeError, ValueError) as error:
        raise ValueError(f"{wanted} Received: {value!r:.60}") from error
    if not spec.is_compatible_with(tensor):
        raise ValueError(f"{wanted} Received: shape {tensor.shape}")
    return tensor
