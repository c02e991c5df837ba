import math
import warnings

import keras
import numpy as np

from keras_attn.layers.core import checks


class KeepBest(keras.callbacks.Callback):
    """Ends `fit` with the weights of the epoch that had the lowest validation loss.

    Args:
        by_accuracy: Take the highest validation accuracy instead; the loss breaks ties.

    Example:
        >>> model = keras.Sequential([keras.layers.Dense(1)])
        >>> model.compile("adam", "mse")
        >>> x, y, keep = np.ones((8, 2)), np.ones(8), keras_attn.KeepBest()
        >>> _ = model.fit(x, y, validation_split=0.25, epochs=2, callbacks=[keep], verbose=0)
    """

    def __init__(self, *, by_accuracy: bool = False) -> None:
        super().__init__()
        self.by_accuracy = checks.flag("by_accuracy", by_accuracy)

    def on_train_begin(self, logs: dict | None = None) -> None:
        self._merit = (-math.inf, -math.inf)
        self._weights: list | None = None

    def on_epoch_end(self, epoch: int, logs: dict | None = None) -> None:
        if not logs or "val_loss" not in logs:  # `validation_freq` may skip an epoch.
            return
        if self.by_accuracy and "val_accuracy" not in logs:
            raise ValueError(
                '`KeepBest(by_accuracy=True)` needs a metric named "accuracy". Compile with one, '
                f"or leave out `by_accuracy`. The epoch reported: {', '.join(logs)}"
            )
        merit = (logs["val_accuracy"] if self.by_accuracy else 0.0, -logs["val_loss"])
        if math.isfinite(logs["val_loss"]) and merit > self._merit:
            self._merit, self._weights = merit, self.model.get_weights()

    def get_state(self) -> list[np.ndarray]:
        """The best epoch's scores and weights so far, for `fit(checkpoint=)`."""
        return [np.array(self._merit), *(self._weights or [])]

    def set_state(self, state: list[np.ndarray]) -> None:
        """Go on from what `get_state` returned."""
        self._merit, self._weights = tuple(state[0]), state[1:] or None

    def on_train_end(self, logs: dict | None = None) -> None:
        if self._weights is None:
            warnings.warn(
                "`KeepBest` saw no finite validation loss, so the last weights stay. "
                "Check that `fit` has `validation_data`.",
                stacklevel=2,
            )
        else:
            self.model.set_weights(self._weights)
