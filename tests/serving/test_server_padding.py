"""The manual's advice on batching, against padding as `pad_variable_length_inputs` does it."""

from pathlib import Path

import keras
import numpy as np
from exporting import with_random_weights

import keras_attn as ka


def joined(*requests):
    """Serving's batching_util.cc pads each request with that tensor's first element."""
    longest = max(len(request[0]) for request in requests)
    return np.concatenate(
        [np.pad(x, [(0, 0), (0, longest - len(x[0]))], constant_values=x[0][0]) for x in requests]
    )


def test_only_the_advised_requests_get_the_same_answer_beside_a_longer_one():
    model = keras.Sequential(
        [
            keras.Input((None,), dtype="int32"),
            keras.layers.Embedding(9, 4, mask_zero=True),
            ka.PositionalEncoding(),
            ka.AttentionPooling(),
        ]
    )
    alone = with_random_weights(model)(np.array([[3, 1]]))[0]

    def error(*requests):
        return np.abs(model(joined(*requests))[0] - alone).max()

    assert error([[3, 1]], [[5, 6, 7, 8]]) > 0.01
    assert error([[3, 1, 0, 0]], [[5, 6, 7, 8]]) < 1e-6  # One fixed length.
    assert error([[0, 3, 1]], [[0, 5, 6, 7, 8]]) < 1e-6  # A padding id first.
    manual = (Path(__file__).parents[2] / "docs/serving.md").read_text("utf-8")
    assert "first element" in manual
