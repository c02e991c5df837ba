"""The least training that shows a model to be wired for learning."""

import numpy as np


def train_briefly(model, batches, eager=True):
    """The default optimizer must reach every weight, and lower the loss."""
    inputs, targets = next(iter(batches))

    def loss():
        return float(model.compute_loss(inputs, targets, model(inputs)))

    model.compile(total_steps=100 if eager else 10, run_eagerly=eager)
    before = loss()
    model.fit(batches, epochs=1 if eager else 3, verbose=0)  # In a graph, only the first is slow.
    assert loss() < before
    # Adam's mean square of the gradients. A weight itself would move by decay alone.
    squares = [x for x in model.optimizer.variables if x.name.endswith("velocity")]
    assert len(squares) == len(model.trainable_weights)
    assert [x.name for x in squares if not np.any(x.numpy())] == []
