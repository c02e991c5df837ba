"""A SavedModel under the C++ loader and session that TF Serving uses, with XLA off as it is there.

`Loader` runs this file as a process of its own, which imports no TensorFlow, Keras or keras_attn.
If `SERVING_PYTHON` names another environment's Python, the process takes its TensorFlow libraries.
"""

import ctypes
import functools
import importlib.util
import os
import pickle
import subprocess
import sys
from ctypes import c_char_p, c_int, c_int64, c_size_t, c_void_p
from pathlib import Path

import numpy as np

DTYPES = {1: "float32", 2: "float64", 3: "int32", 7: "object", 9: "int64", 10: "bool"}
"""By TensorFlow's numbers. REST carries all of these, and an output of another type fails here."""
STRING_SIZE = 24
TEXT_LIBRARIES = (
    "_regex_split_ops.so",
    "_normalize_ops.so",
    "_sentencepiece_tokenizer.so",
    "_wordpiece_tokenizer.so",
)


def meta_graph(folder):
    from tensorflow.core.protobuf import saved_model_pb2

    saved = saved_model_pb2.SavedModel.FromString((folder / "saved_model.pb").read_bytes())
    return saved.meta_graphs[0]


class Loader:
    def __init__(self, xla=False):
        command = [os.environ.get("SERVING_PYTHON", sys.executable), __file__, *["--xla"] * xla]
        self.process = subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE)
        self.signatures = functools.cache(lambda folder: meta_graph(folder).signature_def)

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.process.communicate()

    def run(self, folder, signature="serving_default", **inputs):
        """The outputs as arrays. Strings are decoded, which fails unless they are valid UTF-8."""
        definition = self.signatures(folder)[signature]
        assert inputs.keys() == set(definition.inputs)
        feeds = {
            info.name: (info.dtype, np.array(inputs[name], DTYPES[info.dtype]))
            for name, info in definition.inputs.items()
        }
        fetches = {name: info.name for name, info in definition.outputs.items()}
        pickle.dump((str(folder), feeds, fetches), self.process.stdin)
        self.process.stdin.flush()
        answer = pickle.load(self.process.stdout)
        if isinstance(answer, Exception):
            raise answer
        return answer


class Port(ctypes.Structure):
    _fields_ = (("operation", c_void_p), ("index", c_int))


class Runtime:
    def __init__(self, xla):
        def package(name):
            return Path(importlib.util.find_spec(name).origin).parent

        ctypes.CDLL(package("tensorflow") / "libtensorflow_framework.so.2", ctypes.RTLD_GLOBAL)
        self.library = ctypes.CDLL(package("tensorflow") / "libtensorflow_cc.so.2")
        if not xla:
            self.library._ZN10tensorflow21DisableXlaCompilationEv()
        self.status = self.pointer("NewStatus")
        for name in TEXT_LIBRARIES:
            self.checked("LoadLibrary", bytes(package("tensorflow_text") / "python/ops" / name))
        self.load = functools.cache(self.load)

    def call(self, returns, name, *arguments):
        function = getattr(self.library, f"TF_{name}")
        function.restype = returns
        return function(*arguments)

    def pointer(self, name, *arguments):
        return c_void_p(self.call(c_void_p, name, *arguments))

    def checked(self, name, *arguments):
        result = self.pointer(name, *arguments, self.status)
        if self.call(c_int, "GetCode", self.status):
            raise RuntimeError(self.call(c_char_p, "Message", self.status).decode(errors="replace"))
        return result

    def load(self, folder):
        graph, options = self.pointer("NewGraph"), self.pointer("NewSessionOptions")
        tags = (c_char_p * 1)(b"serve")
        arguments = (options, None, folder.encode(), tags, 1, graph, None)
        return graph, self.checked("LoadSessionFromSavedModel", *arguments)

    def ports(self, graph, names):
        ports = (Port * len(names))()
        for port, name in zip(ports, names, strict=True):
            operation, index = name.split(":")
            port.operation = self.pointer("GraphOperationByName", graph, operation.encode())
            port.index = int(index)
        return ports

    def tensor(self, dtype, array):
        is_text = array.dtype == object
        size = c_size_t(array.size * STRING_SIZE if is_text else array.nbytes)
        shape = (c_int64 * array.ndim)(*array.shape)
        tensor = self.pointer("AllocateTensor", dtype, shape, array.ndim, size)
        data = self.call(c_void_p, "TensorData", tensor)
        if not is_text:
            ctypes.memmove(data, array.tobytes(), array.nbytes)
            return tensor
        for index, text in enumerate(array.flat):
            raw = text.encode() if isinstance(text, str) else text
            string = c_void_p(data + index * STRING_SIZE)
            self.call(None, "StringInit", string)
            self.call(None, "StringCopy", string, raw, c_size_t(len(raw)))
        return tensor

    def array(self, tensor):
        rank = self.call(c_int, "NumDims", tensor)
        shape = [self.call(c_int64, "Dim", tensor, axis) for axis in range(rank)]
        array = np.empty(shape, DTYPES[self.call(c_int, "TensorType", tensor)])
        data = self.call(c_void_p, "TensorData", tensor)
        if array.dtype != object:
            ctypes.memmove(array.ctypes.data, data, array.nbytes)
            return array
        for index in range(array.size):
            string = c_void_p(data + index * STRING_SIZE)
            start = self.pointer("StringGetDataPointer", string)
            size = self.call(c_size_t, "StringGetSize", string)
            array.flat[index] = ctypes.string_at(start, size).decode()
        return array

    def run(self, folder, feeds, fetches):
        graph, session = self.load(folder)
        given = (c_void_p * len(feeds))(*(self.tensor(*feed) for feed in feeds.values()))
        taken = (c_void_p * len(fetches))()
        inputs = (self.ports(graph, feeds), given, len(feeds))
        outputs = (self.ports(graph, fetches.values()), taken, len(fetches))
        self.checked("SessionRun", session, None, *inputs, *outputs, None, 0, None)
        return {name: self.array(c_void_p(x)) for name, x in zip(fetches, taken, strict=True)}


def serve():
    runtime = Runtime(xla="--xla" in sys.argv)
    while sys.stdin.buffer.peek():
        try:
            answer = runtime.run(*pickle.load(sys.stdin.buffer))
        except Exception as error:
            answer = error
        pickle.dump(answer, sys.stdout.buffer)
        sys.stdout.buffer.flush()
    os._exit(0)  # The sessions were never closed.


if __name__ == "__main__":
    serve()
