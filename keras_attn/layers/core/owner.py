"""Keeping a layer and its sublayers in step, in memory and through its config.

Keras hands `trainable=False` to no sublayer that a constructor makes, and a config says nothing of
what was done to one afterwards. So a frozen or quantized sublayer would come back as it was made.
"""

import functools
import json
import weakref
from typing import Any

import keras

from keras_attn.layers.core.sublayers import all_layers, made_order

# The name of each sublayer's dtype policy, as its constructor left it.
_first_policies: weakref.WeakKeyDictionary = weakref.WeakKeyDictionary()


class SublayerOwner(keras.Layer):
    """A layer or model that saves its sublayers' trainability, precision and adapters.

    `sublayers` comes from `sublayers_config` in a saved config. Users never pass it.
    """

    def __init__(self, *args: Any, sublayers: dict[str, Any] | None = None, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        # Kept as a string, because Keras would track a dict as state.
        self._saved_differences = json.dumps(sublayers or {})

    def __setattr__(self, name: str, value: Any) -> None:
        first = value[0] if isinstance(value, list | tuple) and len(value) else value
        if not isinstance(first, keras.Layer) or not hasattr(self, "_saved_differences"):
            return super().__setattr__(name, value)
        known = len(made_order(self))
        super().__setattr__(name, value)
        for number, child in enumerate(made_order(self)[known:], known):
            for layer in all_layers(child):
                _first_policies.setdefault(layer, layer.dtype_policy.name)
            self._adopt(child)
            _restore(child, json.loads(self._saved_differences).get(str(number), {}))

    @property
    def trainable(self) -> bool:
        return super().trainable

    @trainable.setter
    def trainable(self, value: bool) -> None:
        keras.Layer.trainable.fset(self, value)
        for kernel in self._adapted_kernels():  # Keras has just thawed them with all the rest.
            kernel.trainable = False

    def load_own_variables(self, store: Any) -> None:
        super().load_own_variables(store)
        for layer in _adapted_by_keras(self):  # Keras loads these next.
            layer.load_own_variables = functools.partial(_load_keeping_first_factor, layer)

    @property
    def dtype_policy(self) -> Any:
        return super().dtype_policy

    @dtype_policy.setter
    def dtype_policy(self, value: Any) -> None:
        policy = keras.dtype_policies.get(value)
        self._check_policy(policy)
        if not policy.quantization_mode:
            _hand_down_policy(self, policy)
        keras.Layer.dtype_policy.fset(self, policy)

    def _check_policy(self, policy: Any) -> None:
        if self.weights and policy.variable_dtype != self.variable_dtype:
            raise ValueError(
                f"Layer '{self.name}' has {self.variable_dtype} weights, which a policy cannot "
                f"turn into {policy.variable_dtype}. Make a new one with dtype={policy.name!r}, "
                "and call its `set_weights`."
            )

    def _adapted_kernels(self) -> list[keras.Variable]:
        """Those beside which LoRA learns an update."""
        weights = (weight for layer in _adapted_by_keras(self) for weight in layer.weights)
        return [weight for weight in weights if weight.name in ("kernel", "embeddings")]

    def _adopt(self, child: keras.Layer) -> None:
        if not self.trainable:
            child.trainable = False


def sublayers_config(layer: keras.Layer) -> dict[str, Any]:
    """What to add to a config: how each sublayer, by its number, differs. Mostly nothing."""
    each = enumerate(_differences(layer, child) for child in made_order(layer))
    found = {str(number): differences for number, differences in each if differences}
    return {"sublayers": found} if found else {}


def serialize(value: Any) -> Any:
    """An option for a config. A layer that several others hold comes back from a file as one."""
    if isinstance(value, keras.Layer):
        # While saving, Keras marks an object as shared the second time that it is serialised. It
        # then marks the first config too, but a model has already copied that one.
        keras.saving.serialize_keras_object(value)
    try:
        return keras.saving.serialize_keras_object(value)
    except ValueError:  # A pattern that no file could hold. A clone takes it, and saving refuses.
        return value


def _adapted_by_keras(owner: keras.Layer) -> list[keras.Layer]:
    """The layers inside `owner` that have Keras's own LoRA, such as a `Dense` or an `Embedding`."""
    others = (layer for layer in all_layers(owner) if not isinstance(layer, SublayerOwner))
    return [layer for layer in others if getattr(layer, "lora_enabled", False)]


def _load_keeping_first_factor(layer: keras.Layer, store: Any) -> None:
    """Keras sets both of LoRA's factors to zero, where neither has a gradient."""
    firsts = [x for x in layer.weights if x.name in ("lora_kernel_a", "lora_embeddings_a")]
    values = [keras.ops.copy(first) for first in firsts]
    type(layer).load_own_variables(layer, store)
    for first, value in zip(firsts, values, strict=True):
        first.assign(value)


def _hand_down_policy(parent: keras.Layer, policy: Any) -> None:
    for child in made_order(parent):
        if child.dtype_policy.name == parent.dtype_policy.name:
            if not isinstance(child, SublayerOwner):
                _hand_down_policy(child, policy)
            child.dtype_policy = policy


def _differences(parent: keras.Layer, child: keras.Layer) -> dict[str, Any]:
    found = sublayers_config(child)
    if child.trainable != parent.trainable:
        found["trainable"] = child.trainable
    policy = child.dtype_policy.name
    if policy != parent.dtype_policy.name or policy != _first_policies.get(child, policy):
        found["dtype"] = policy
    if getattr(child, "lora_rank", None):
        found["lora"] = [child.lora_rank, child.lora_alpha]
    if config := getattr(child, "quantization_config", None):
        found["quantization"] = keras.saving.serialize_keras_object(config)
    return found


def _restore(layer: keras.Layer, differences: dict[str, Any]) -> None:
    """Keras's layers make quantized and LoRA weights when they are built, if these are set."""
    if "trainable" in differences:
        layer.trainable = differences["trainable"]
    if "quantization" in differences:
        config = keras.saving.deserialize_keras_object(differences["quantization"])
        layer.quantization_config = config
    if differences.get("dtype", layer.dtype_policy.name) != layer.dtype_policy.name:
        policy = keras.dtype_policies.get(differences["dtype"])
        if not (isinstance(layer, SublayerOwner) or policy.quantization_mode):
            _hand_down_policy(layer, policy)
        layer.dtype_policy = policy
    if "lora" in differences:
        layer.lora_rank, layer.lora_alpha = differences["lora"]
    inner = differences.get("sublayers", {})
    if inner and isinstance(layer, SublayerOwner):  # For sublayers that `build` will make.
        layer._saved_differences = json.dumps(inner)
    for number, child in enumerate(made_order(layer)):
        _restore(child, inner.get(str(number), {}))
