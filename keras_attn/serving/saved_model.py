"""A model's signatures as a SavedModel with its warm-up, which a stock TF Serving can run."""

import functools
import re
import warnings
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any

import keras
import numpy as np
import tensorflow as tf
from tensorflow.core.protobuf import saved_model_pb2

from keras_attn.explain.weights import traced_weights
from keras_attn.layers.core.sublayers import all_layers
from keras_attn.ops.tensors import Tensors
from keras_attn.serving.endpoints import Endpoints, as_request

# Keras numbers these anew in every process, so a client could not rely on them.
_AUTOMATIC_NAME = re.compile(r"(keras_tensor|input_layer)(_\d+)?")
_GRAPH_NAME = re.compile(r"[A-Za-z][\w.-]*", re.ASCII)
_TRIAL_ROWS, _TRIAL_LENGTH = 3, 32
# The server links TensorFlow's own ops, and tensorflow-text's, whose names start like these.
_TEXT_OP = re.compile(
    r"TFText>|Sentence(piece|Fragments)|Fast(BertNormalize|Wordpiece)|(CaseFold|Normalize)UTF8"
    r"|(SplitMerge|UnicodeScript|Whitespace|Wordpiece|Phrase)Tokenize|TokenizerFromLogits|RougeL"
    r"|RegexSplitWithOffsets|FindSourceOffsets|ConstrainedSequence|MaxSpanningTree"
)
_NEEDS_XLA = "needs XLA: remove `jit_compile=True`, or pass `xla=True` for a server that has it"


def endpoints_of(model: keras.Model, warmup: Any, input_signature: Any) -> Endpoints:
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

    trial = {name: _made_up(spec) for name, spec in inputs.items()} if warmup is None else warmup
    request = as_request(trial, inputs)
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


def _made_up(spec: Any) -> np.ndarray:
    shape = [_TRIAL_ROWS, *(size or _TRIAL_LENGTH for size in spec.shape[1:])]
    return np.full(shape, "warm up" if spec.dtype == tf.string else 1)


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


def write_saved_model(folder: Path, model: keras.Model, endpoints: Endpoints, xla: bool) -> None:
    """Fill `folder` with the signatures, and only the state that they need."""

    def traced(name: str, function: Callable) -> Any:
        def signature(*tensors: Any) -> Any:
            return function(dict(zip(endpoints.inputs, tensors, strict=True)))

        signature.__name__ = name
        return tf.function(signature, [*endpoints.inputs.values()], autograph=False)

    root = tf.Module()  # Not the model itself, which would bring its optimizer and metrics along.
    root.state = _state(model)
    # They are traced inside `save`, where a distributed variable stands for its first copy.
    signatures = {name: traced(name, x) for name, x in endpoints.signatures.items()}
    options = tf.saved_model.SaveOptions(experimental_custom_gradients=False)
    try:
        tf.saved_model.save(root, str(folder), signatures, options)
        _write_warmup(folder, signatures, endpoints.warmup)
    except tf.errors.OpError as error:
        if str(folder) not in error.message:
            raise
        raise OSError(f"Could not write under {folder.parent}: {error.message}") from error
    check_runs_on_stock_server(folder, xla=xla)


def _state(model: keras.Model) -> list[Any]:
    """What the graphs may refer to: variables, tokenizers and lookup tables."""
    kinds = (tf.Variable, tf.Module, tf.saved_model.experimental.TrackableResource)
    values = (value for layer in all_layers(model) for value in vars(layer).values())
    parts = (x for value in values for x in (value if isinstance(value, list | tuple) else [value]))
    held = (part.resource if hasattr(type(part), "resource") else part for part in parts)
    return [*(x.value for x in model.variables), *(x for x in held if isinstance(x, kinds))]


def _write_warmup(folder: Path, signatures: Iterable[str], request: Tensors) -> None:
    """Write a `PredictionLog` of `request` for each signature, which the server runs first.

    The numbers are those of the fields in Serving's .proto files. These few are not worth a
    dependency on tensorflow-serving-api, with which a test reads the records back.
    """
    inputs = b""
    for name, tensor in request.items():
        value = tf.make_tensor_proto(tensor.numpy(), tensor.dtype).SerializeToString()
        inputs += _field(2, _field(1, name.encode()) + _field(2, value))  # inputs {key, value}
    (folder / "assets.extra").mkdir()
    with tf.io.TFRecordWriter(str(folder / "assets.extra/tf_serving_warmup_requests")) as records:
        for signature in signatures:
            spec = _field(1, _field(3, signature.encode()))  # model_spec {signature_name}
            records.write(_field(6, _field(1, spec + inputs)))  # predict_log {request}


def _field(number: int, content: bytes) -> bytes:
    """A string or message in protobuf's wire format, where only the first byte tells the field."""
    return bytes([number << 3 | 2]) + tf.train.BytesList(value=[content]).SerializeToString()[1:]


def check_runs_on_stock_server(folder: Path, *, xla: bool) -> None:
    saved = saved_model_pb2.SavedModel.FromString((folder / "saved_model.pb").read_bytes())
    graph = saved.meta_graphs[0].graph_def
    functions = {function.signature.name: function for function in graph.library.function}
    compiled = [name for name, x in functions.items() if not xla and x.attr["_XlaMustCompile"].b]
    faults = [f"The function `{name}` {_NEEDS_XLA}" for name in compiled]
    nodes = [*graph.node, *(node for function in functions.values() for node in function.node_def)]
    places = {node.op: node.name for node in nodes if node.op not in functions}.items()
    faults += [f"The op `{op}` at '{at}' {why}" for op, at in places if (why := _fault(op, xla))]
    if faults:
        listed = "".join(f"\n- {fault}." for fault in faults)
        raise ValueError(f"Nothing was exported, since a stock TF Serving cannot run it.{listed}")


def _fault(op: str, xla: bool) -> str | None:
    if op.startswith(("PyFunc", "EagerPyFunc")):
        return "calls Python: write that step with TensorFlow's ops"
    if op.startswith(("Cudnn", "Nccl")):
        return "needs a GPU: use Keras's own LSTM or GRU, which export without it"
    if op.startswith("Xla"):
        return None if xla else _NEEDS_XLA
    if hasattr(tf.raw_ops, op) or _TEXT_OP.match(op):
        return None
    return "is in neither TensorFlow nor tensorflow-text: use `model.export` and a custom server"
