"""The signatures of a user's own Keras model: its inputs and outputs, as a server carries them."""

import functools
import re
import warnings
from typing import Any

import keras
import numpy as np
import tensorflow as tf

from keras_attn.explain.weights import traced_weights
from keras_attn.ops.tensors import Tensors
from keras_attn.serving.endpoints import Endpoints, as_request

# Keras numbers these anew in every process, so a client could not rely on them.
_AUTOMATIC_NAME = re.compile(r"(keras_tensor|input_layer)(_\d+)?")
_GRAPH_NAME = re.compile(r"[A-Za-z][\w.-]*", re.ASCII)
_TRIAL_ROWS, _TRIAL_LENGTH = 3, 32


def endpoints(model: keras.Model, warmup: Any, input_signature: Any) -> Endpoints:
    """`serving_default`, and `explain` if the model holds attention layers of this library."""
    arguments = _own_signature(model) if input_signature is None else input_signature
    if not isinstance(arguments, list | tuple):
        arguments = [arguments]
    given = _by_name(arguments, "input")
    inputs = {name: _input_spec(name, spec) for name, spec in given.items()}

    def run(request: Tensors, explain: bool) -> tuple[Tensors, Tensors]:
        flat = [tf.cast(request[name], spec.dtype or "float32") for name, spec in given.items()]
        tensors = keras.tree.pack_sequence_as(arguments, flat)
        outputs, found = (
            traced_weights(model, *tensors) if explain else (model(*tensors, training=False), {})
        )
        # The key in `attention_weights` names them, and the two of a pair add `/0` and `/1`.
        return _by_name(outputs, "output"), {
            "/".join(["weights", key.replace(":", "_use_"), *map(str, path)]): weights
            for key in found
            for path, weights in keras.tree.flatten_with_path(found[key])
        }

    request = as_request(_made_up(inputs) if warmup is None else warmup, inputs)
    with_rows = _try_out(functools.partial(run, explain=True), request)
    if warmup is None:  # A batching server refuses more rows than its `max_batch_size`.
        request = {name: tensor[:1] for name, tensor in request.items()}

    def serve(request: Tensors, explain: bool) -> Tensors:
        outputs, weights = run(request, explain)
        outputs |= {name: x for name, x in weights.items() if name in with_rows}
        return {name: tf.cast(x, _as_sent(x.dtype)) for name, x in outputs.items()}

    signatures: dict[str, Any] = {"serving_default": functools.partial(serve, explain=False)}
    if with_rows:
        signatures["explain"] = functools.partial(serve, explain=True)
    return Endpoints(inputs, signatures, request)


def _own_signature(model: keras.Model) -> list[Any]:
    """The arguments of the model's call, as far as Keras knows them."""
    if isinstance(model, keras.Sequential) and getattr(model, "inputs", None):
        return model.inputs
    if isinstance(model, keras.Function):
        return [model.input]
    shape = (model.get_build_config() or {}).get("input_shape")
    if shape and all(size is None or isinstance(size, int) for size in shape):
        warnings.warn(
            f"'{model.name}' is exported for {model.input_dtype} inputs of shape "
            f"{(None, *shape[1:])}, as it was built. Pass `input_signature` for any other.",
            stacklevel=4,
        )
        return [keras.InputSpec(model.input_dtype, shape)]
    raise ValueError(
        f"The inputs of '{model.name}' are unknown. Pass `input_signature`, with an entry for each "
        'argument of its call, as in [keras.InputSpec("int32", (None, None), name="ids")].'
    )


def _by_name(nest: Any, kind: str) -> dict[str, Any]:
    """Name each leaf by its keys in dicts, or else by its own name, or else by its place."""
    named = {}
    for index, (path, leaf) in enumerate(keras.tree.flatten_with_path(nest)):
        own = getattr(leaf, "name", None) if kind == "input" else None
        if kind == "input":
            path = path[1:]  # Drop the argument's index.
        if any(isinstance(key, str) for key in path):
            name = "_".join(map(str, path))
        else:
            name = own if own and not _AUTOMATIC_NAME.fullmatch(own) else f"{kind}_{index}"
        if name in named:
            raise ValueError(f"Two {kind}s would be named '{name}'. Give each a name of its own.")
        named[name] = leaf
    return named


def _input_spec(name: str, spec: Any) -> Any:
    if not _GRAPH_NAME.fullmatch(name):  # TensorFlow would silently rename the input.
        raise ValueError(
            f"The input '{name}' needs another name: an ASCII letter, then letters, digits, "
            "'_', '-' or '.'."
        )
    if getattr(spec, "ragged", False) or getattr(spec, "sparse", False):
        raise ValueError(f"A request cannot carry the ragged or sparse input '{name}'. Pad it.")
    if not getattr(spec, "shape", None):
        raise ValueError(
            f"The input '{name}' needs a shape that starts with the batch, as in "
            f'keras.InputSpec("int32", (None, None)). Received: {spec}'
        )
    return tf.TensorSpec([None, *spec.shape[1:]], _as_sent(spec.dtype or "float32"), name)


def _as_sent(dtype: Any) -> Any:
    """REST carries no half precision."""
    return tf.float32 if tf.as_dtype(dtype) in (tf.float16, tf.bfloat16) else dtype


def _made_up(inputs: dict[str, Any]) -> dict[str, np.ndarray]:
    request = {}
    for name, spec in inputs.items():
        shape = [_TRIAL_ROWS, *(size or _TRIAL_LENGTH for size in spec.shape[1:])]
        request[name] = np.full(shape, "warm up" if spec.dtype == tf.string else 1)
    return request


def _try_out(run: Any, request: Tensors) -> set[str]:
    """Run the warm-up, check the outputs, and name the weights that have a row for each row."""
    try:
        with keras.StatelessScope():  # It discards what a call would change.
            outputs, weights = run(request)
    except Exception as error:
        given = {name: f"{x.dtype.name} {x.shape}" for name, x in request.items()}
        raise ValueError(
            f"The model fails on its warm-up request, {given}, so a server would not load it. "
            "Pass `warmup`, a dict with a real batch for each input. Pass `input_signature` if "
            "those are not the model's inputs."
        ) from error

    rows = next(iter(request.values())).shape[0]
    for name, x in outputs.items():
        if not isinstance(x, tf.Tensor) or x.dtype.is_complex:
            raise ValueError(
                f"A response cannot carry the output '{name}', which is ragged, sparse, complex "
                "or no tensor. Return a padded tensor of real numbers or strings."
            )
        if x.shape[:1] != [rows]:
            raise ValueError(
                f"A server splits each output by rows, but for {rows} rows '{name}' has the shape "
                f"{x.shape}. Give it the batch as its first axis."
            )
    return {name for name, x in weights.items() if x.shape[0] == rows}
