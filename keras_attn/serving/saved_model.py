"""Writing a SavedModel with its warm-up, and refusing one that a stock TF Serving cannot run."""

import re
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any

import keras
import tensorflow as tf
from tensorflow.core.protobuf import saved_model_pb2

from keras_attn.layers.core.sublayers import all_layers
from keras_attn.ops.tensors import Tensors
from keras_attn.serving.endpoints import Endpoints

# The server links TensorFlow's own ops, and tensorflow-text's, whose names start like these.
_TEXT_OP = re.compile(
    r"TFText>|Sentence(piece|Fragments)|Fast(BertNormalize|Wordpiece)|(CaseFold|Normalize)UTF8"
    r"|(SplitMerge|UnicodeScript|Whitespace|Wordpiece|Phrase)Tokenize|TokenizerFromLogits|RougeL"
    r"|RegexSplitWithOffsets|FindSourceOffsets|ConstrainedSequence|MaxSpanningTree"
)
_NEEDS_XLA = "needs XLA: remove `jit_compile=True`, or pass `xla=True` for a server that has it"


def write_saved_model(folder: Path, model: keras.Model, endpoints: Endpoints) -> None:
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
    """Refuse the SavedModel in `folder` if it would fail there, naming each op at fault."""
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
