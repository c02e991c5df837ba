"""Whether TensorFlow is tracing a model for ONNX, which nothing but the callers shows."""

import inspect

import keras

# The tests of exports to ONNX pin both.
_CONVERTERS = ("keras.src.export.onnx", "tf2onnx")


def is_exporting_to_onnx() -> bool:
    """Whether Keras's `export(format="onnx")`, or tf2onnx itself, is among the callers."""
    frame = inspect.currentframe() if keras.backend.backend() == "tensorflow" else None
    while frame and not frame.f_globals.get("__name__", "").startswith(_CONVERTERS):
        frame = frame.f_back
    return frame is not None
