"""What the examples leave on the screen of TensorFlow's logs."""

import os
import shutil
import subprocess
import sys
from pathlib import Path

EXAMPLES = Path(__file__).parents[2] / "examples"

# Importing an example sets TensorFlow up. What follows would log too.
PROGRAM = """
import classify, keras_attn_quiet, os, tensorflow as tf
tf.config.list_logical_devices("GPU")
tf.function(tf.square, jit_compile=True)(2.0)
with keras_attn_quiet.without_harmless_lines():
    os.write(2, b"E0000 00:00:01 1 gpu.cc:1] The card is on fire\\n")
"""


def test_an_example_copied_alone_starts_and_shows_only_real_errors(tmp_path):
    shutil.copy(EXAMPLES / "classify.py", tmp_path)
    ours = ("TF_CPP_MIN_LOG_LEVEL", "TF_ENABLE_ONEDNN_OPTS")
    environment = {name: x for name, x in os.environ.items() if name not in ours}
    command = [sys.executable, "-B", "-c", PROGRAM]
    done = subprocess.run(command, cwd=tmp_path, env=environment, capture_output=True, text=True)
    assert done.stderr == "E0000 00:00:01 1 gpu.cc:1] The card is on fire\n"
