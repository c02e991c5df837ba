"""What the tests of several devices and of several workers share."""

import json

import light_models
import numpy as np


def assert_equals_one_device(folder, kind):
    """The reference is plain `fit` on one device, in this process."""
    found = json.loads((folder / "results.json").read_text())[kind]
    expected = light_models.train(kind)
    for ours, theirs in zip(found["weights"], expected["weights"], strict=True):
        np.testing.assert_allclose(ours, theirs, atol=2e-6)
    assert found["logs"].keys() == {"loss", "accuracy", "val_loss", "val_accuracy"}
    for name, values in expected["logs"].items():
        np.testing.assert_allclose(found["logs"][name], values, rtol=1e-5, err_msg=name)
