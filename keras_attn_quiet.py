"""Import this first, and TensorFlow starts without its harmless log lines.

It is outside the package because importing any part of that starts TensorFlow.
Set TF_CPP_MIN_LOG_LEVEL=0 to see all that TensorFlow logs.
"""

import os
import re
import sys
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager

os.environ.setdefault("TF_CPP_MIN_LOG_LEVEL", "2")  # Errors only.

# That level misses what is logged before it is read, and the errors that only mean "no GPU".
HARMLESS = re.compile(
    rb"^(WARNING: All log messages before absl.*|I\d{4} .*|.*Unable to register cu\w+ factory.*"
    rb"|.*failed call to cuInit.*(\n=== Source Location Trace.*(\n\S+:\d+)*\n?)?)\n",
    re.MULTILINE,
)


@contextmanager
def without_harmless_lines() -> Iterator[None]:
    """Hold back what the process writes to its standard error, then show the rest of it."""
    with tempfile.TemporaryFile() as held, open(os.dup(2), "wb") as screen:
        os.dup2(held.fileno(), 2)
        try:
            yield
        finally:
            sys.stderr.flush()
            os.dup2(screen.fileno(), 2)
            held.seek(0)
            screen.write(HARMLESS.sub(b"", held.read()))


if os.environ["TF_CPP_MIN_LOG_LEVEL"] != "0":
    with without_harmless_lines():
        import keras

        if keras.backend.backend() == "tensorflow":
            import tensorflow as tf

            tf.config.list_physical_devices("GPU")  # The first look is the one that logs.
