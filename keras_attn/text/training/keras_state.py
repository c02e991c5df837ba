"""The state of training that Keras saves nowhere, behind `get_state` and `set_state`."""

import json
from typing import Any, NamedTuple

import keras
import numpy as np
from keras.callbacks import EarlyStopping, ModelCheckpoint, ReduceLROnPlateau

from keras_attn.layers.core.sublayers import all_layers, numbered

_COUNTERS = ("best", "wait", "best_epoch", "stopped_epoch", "cooldown_counter")


class _Monitor(NamedTuple):
    """A callback that compares each epoch with the best so far."""

    callback: Any

    def get_state(self) -> list[np.ndarray]:
        counters = {name: x for name, x in vars(self.callback).items() if name in _COUNTERS}
        best_weights = getattr(self.callback, "best_weights", None) or []
        return [np.array(json.dumps(counters, default=float)), *best_weights]

    def set_state(self, state: list[np.ndarray]) -> None:
        vars(self.callback).update(json.loads(state[0].item()), best_weights=state[1:] or None)


class _Lora(NamedTuple):
    """A file holds LoRA's factors merged into their kernel, but training goes on from each."""

    model: keras.Model

    def get_state(self) -> list[np.ndarray]:
        return self.model.get_weights()

    def set_state(self, state: list[np.ndarray]) -> None:
        self.model.set_weights(state)


def keras_keepers(model: keras.Model, callbacks: list[Any]) -> dict[str, Any]:
    """Each holder of such state, under a name by which a later run finds it."""
    kinds = (EarlyStopping, ModelCheckpoint, ReduceLROnPlateau)
    monitors = [callback for callback in callbacks if isinstance(callback, kinds)]
    names = numbered(f"{type(callback).__name__} {callback.monitor}" for callback in monitors)
    keepers: dict[str, Any] = dict(zip(names, map(_Monitor, monitors), strict=True))
    if any(getattr(layer, "lora_enabled", False) for layer in all_layers(model)):
        keepers["LoRA"] = _Lora(model)
    return keepers


def stopped_early(keeper: Any, state: list[np.ndarray]) -> bool:
    """Whether `keeper` is an `EarlyStopping` whose patience had run out in `state`."""
    if not isinstance(getattr(keeper, "callback", None), EarlyStopping):
        return False
    counters = json.loads(state[0].item())
    return counters["stopped_epoch"] > 0 and counters["wait"] >= keeper.callback.patience
