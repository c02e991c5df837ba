"""The requests that TF Serving runs on a version before it sends traffic there."""

from collections.abc import Iterable
from pathlib import Path

from keras_attn.ops.tensors import Tensors

# Field numbers in Serving's .proto files. These few are not worth a dependency on
# tensorflow-serving-api, with which a test reads the records back.
_PREDICT_LOG = 6  # Of PredictionLog.
_REQUEST = 1  # Of PredictLog.
_MODEL_SPEC, _INPUTS = 1, 2  # Of PredictRequest.
_SIGNATURE_NAME = 3  # Of ModelSpec.
_KEY, _VALUE = 1, 2  # Of an entry in any map.


def write_warmup(folder: Path, signatures: Iterable[str], request: Tensors) -> None:
    """Write a `PredictionLog` record of `request` for each signature."""
    import tensorflow as tf

    inputs = b""
    for name, tensor in request.items():
        value = tf.make_tensor_proto(tensor.numpy(), tensor.dtype).SerializeToString()
        inputs += _field(_INPUTS, _field(_KEY, name.encode()) + _field(_VALUE, value))

    path = folder / "assets.extra" / "tf_serving_warmup_requests"
    path.parent.mkdir()
    with tf.io.TFRecordWriter(str(path)) as records:
        for signature in signatures:
            spec = _field(_MODEL_SPEC, _field(_SIGNATURE_NAME, signature.encode()))
            records.write(_field(_PREDICT_LOG, _field(_REQUEST, spec + inputs)))


def _field(number: int, content: bytes) -> bytes:
    """A string or message field in protobuf's wire format: tag, varint length, content."""
    header, size = [number << 3 | 2], len(content)
    while size >= 0x80:
        header.append(size & 0x7F | 0x80)
        size >>= 7
    return bytes([*header, size]) + content
