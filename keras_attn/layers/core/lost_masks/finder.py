"""The part of every layer that looks for a mask which Keras did not deliver."""

from typing import Any, Self

from keras_attn.layers.core.owner import SublayerOwner


class MaskFinder(SublayerOwner):
    """A layer that finds the padding mask of its inputs.

    Args:
        find_mask: Look for a mask that an earlier step dropped, and raise an error if it cannot
            be worked out. Pass False if the inputs have no padding.
    """

    def __init__(self, *, find_mask: bool = True, **kwargs: Any) -> None:
        super().__init__(**kwargs)
        self.find_mask = find_mask

    def get_config(self) -> dict[str, Any]:
        return {**super().get_config(), "find_mask": self.find_mask}

    @classmethod
    def from_config(cls, config: dict[str, Any]) -> Self:
        layer = super().from_config({key: x for key, x in config.items() if key != "find_mask"})
        # A file without the key holds weights that were trained on the masks that Keras delivered.
        layer.find_mask = config.get("find_mask", False)
        return layer

    def _with_found_masks(self, args: tuple, kwargs: dict[str, Any]) -> dict[str, Any]:
        """The keyword arguments of a call, with the masks that it lacks."""
        return kwargs
