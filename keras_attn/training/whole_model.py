import json
from typing import Any

import keras

from keras_attn.layers.core.owner import SublayerOwner, sublayers_config


class WholeModel(SublayerOwner, keras.Model):
    """The base of our models. Whatever Keras lets you do to one is in its config and `.h5` file."""

    def get_config(self) -> dict[str, Any]:
        dtype = keras.dtype_policies.serialize(self.dtype_policy)
        own = {"name": self.name, "trainable": self.trainable, "dtype": dtype}
        return {**own, **sublayers_config(self)}

    @property
    def dtype_policy(self) -> Any:
        return super().dtype_policy

    @dtype_policy.setter
    def dtype_policy(self, value: Any) -> None:
        if mode := keras.dtype_policies.get(value).quantization_mode:
            raise ValueError(f"A model has no quantized policy. Call `model.quantize({mode!r})`.")
        self._set_policy(value)

    def save(self, filepath: Any, *args: Any, **kwargs: Any) -> None:
        super().save(filepath, *args, **kwargs)
        if str(filepath).endswith((".h5", ".hdf5")):
            import h5py

            # Keras writes the class's bare name there, by which it cannot find it again.
            with h5py.File(filepath, "r+") as file:
                config = json.loads(file.attrs["model_config"])
                if config["class_name"] == type(self).__name__:
                    config["class_name"] = keras.saving.get_registered_name(type(self))
                    file.attrs["model_config"] = json.dumps(config)

    def get_compile_config(self) -> dict[str, Any]:
        config = super().get_compile_config()
        if config and "optimizer" not in config:  # Saving as `.h5` takes it out for good.
            config["optimizer"] = keras.saving.serialize_keras_object(self.optimizer)
        return config

    def _set_policy(self, policy: Any) -> None:
        vars(SublayerOwner)["dtype_policy"].fset(self, policy)
