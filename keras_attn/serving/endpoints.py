from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import numpy as np

from keras_attn.ops.tensors import Tensors


class Endpoints(NamedTuple):
    """What a model offers to a server: signatures that all take the same inputs."""

    inputs: dict[str, Any]  # Each one's `tf.TensorSpec`.
    signatures: dict[str, Callable[[Tensors], Tensors]]
    warmup: Tensors  # One request, for the server to run before it takes traffic.


def as_request(values: Any, specs: dict[str, Any]) -> Tensors:
    """Check a user's `warmup` against the inputs: a server drops a version whose warm-up fails."""
    import tensorflow as tf

    if not isinstance(values, Mapping) or values.keys() != specs.keys():
        received = list(values) if isinstance(values, Mapping) else f"a {type(values).__name__}"
        raise ValueError(
            f"`warmup` must be a dict with a batch for each of {list(specs)}. Received: {received}"
        )
    request = {}
    for name, spec in specs.items():
        wanted = f"`warmup[{name!r}]` must be {spec.dtype.name} of shape {spec.shape}."
        try:
            array = np.asarray(values[name], spec.dtype.as_numpy_dtype)
            request[name] = tf.constant(array, spec.dtype)
        except (TypeError, ValueError) as error:
            raise ValueError(f"{wanted} Received: {values[name]!r:.60}") from error
        if not spec.is_compatible_with(request[name]):
            raise ValueError(f"{wanted} Received: shape {array.shape}")
    rows = {name: len(tensor) for name, tensor in request.items()}
    if len(set(rows.values())) > 1 or 0 in rows.values():
        raise ValueError(f"`warmup` needs equally many rows, 1 or more, of each. Received: {rows}")
    return request
