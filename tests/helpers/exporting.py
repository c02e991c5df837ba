"""What the tests of exports share."""

import contextlib
import sys

import keras
import numpy as np
import pytest
import tensorflow as tf
from c_loader import meta_graph
from tensorflow_serving.apis.prediction_log_pb2 import PredictionLog

from keras_attn.ops import backend

on_linux = pytest.mark.skipif(sys.platform != "linux", reason="The C loader is opened as on Linux.")


@contextlib.contextmanager
def as_if_on_a_gpu():
    """Keras then traces cuDNN's RNNs, and the layers choose XLA."""
    real_devices = tf.config.list_logical_devices

    def devices(device_type=None):
        if device_type == "GPU":
            return [tf.config.LogicalDevice("/device:GPU:0", "GPU")]
        return real_devices(device_type)

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(tf.config, "list_logical_devices", devices)
        patch.setattr(backend, "gpu_visible", lambda: True)
        yield


def with_random_weights(model, seed=0):
    random = np.random.default_rng(seed)
    model.set_weights([random.normal(0, 0.6, weight.shape) for weight in model.get_weights()])
    return model


def reloaded(model, folder):
    model.save(folder / "model.keras")
    return keras.saving.load_model(folder / "model.keras")


def op_names(graph):
    nodes = [*graph.node, *(n for function in graph.library.function for n in function.node_def)]
    return {node.op for node in nodes}


def forces_xla(folder):
    functions = meta_graph(folder).graph_def.library.function
    return any(function.attr["_XlaMustCompile"].b for function in functions)


def warmup_requests(folder):
    """Each signature's inputs, read with Serving's own protos."""
    records = tf.data.TFRecordDataset(str(folder / "assets.extra/tf_serving_warmup_requests"))
    requests = [PredictionLog.FromString(x.numpy()).predict_log.request for x in records]
    return {
        request.model_spec.signature_name: {
            name: tf.make_ndarray(tensor) for name, tensor in request.inputs.items()
        }
        for request in requests
    }
