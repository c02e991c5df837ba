"""What every layer shares: its config, symbolic calls, and checked inputs."""

import inspect
import warnings
from typing import Any, ClassVar, Self

import keras
from keras import ops

from keras_attn.layers.core import checks
from keras_attn.layers.core.lost_masks import finder, graph
from keras_attn.layers.core.masking import first_given, mask_of
from keras_attn.layers.core.owner import SublayerOwner, serialize, sublayers_config
from keras_attn.layers.core.recording import gives_weights, recordable
from keras_attn.layers.core.steps import Steps
from keras_attn.layers.core.sublayers import set_symbolic_mask
from keras_attn.ops import backend, target
from keras_attn.ops.tensors import Tensor

register = keras.saving.register_keras_serializable(package="keras_attn")


def is_ours(layer: Any) -> bool:
    """Whether a layer is of this library, and not of a user's subclass."""
    return type(layer).__module__.startswith("keras_attn.")


class MaskedLayer(SublayerOwner):
    """A layer that takes padding masks: implicit, given by hand, or lost on the way.

    Each subclass in this library is registered with Keras, so that saved files find it.
    """

    # The arguments of this constructor and those above it, each kept in an attribute of its name.
    config_keys: ClassVar[tuple[str, ...]] = ("find_mask",)
    keeps_mask: ClassVar[bool] = True  # The first input's mask goes on with the first output.
    lists_sublayers: ClassVar[bool] = False  # Its attention weights only list its sublayers'.
    _places_a_grid = False  # Whether it was built for a grid, and `grid_positions` matters.

    def __init_subclass__(cls, **kwargs: Any) -> None:
        super().__init_subclass__(**kwargs)
        if not cls.__module__.startswith("keras_attn."):
            return  # A user's subclass has its own config, and is recorded through `super()`.
        register(cls)
        _, *arguments = inspect.signature(cls.__init__).parameters.values()
        inherited = (key for base in cls.__mro__ for key in vars(base).get("config_keys", ()))
        own = (x.name for x in arguments if x.kind is not x.VAR_KEYWORD)
        cls.config_keys = tuple(dict.fromkeys([*inherited, *own]))
        # Let `attention_weights` record every method that can return weights. Wrapping `__call__`
        # would miss `TimeDistributed` and users' decoding loops, which bypass it.
        for name in ("call", "attend"):
            if name in vars(cls) and not cls.lists_sublayers and gives_weights(vars(cls)[name]):
                setattr(cls, name, recordable(vars(cls)[name]))
        for name in vars(cls).keys() & {"prepare", "attend", "init_cache", "step", "branch"}:
            setattr(cls, name, backend.without_autograph(vars(cls)[name]))

    def __init__(self, *, find_mask: bool = True, **kwargs: Any) -> None:
        for name in kwargs.keys() & graph.parameters(type(self).call):
            raise ValueError(
                f"`{name}` is a keyword argument of the call, not of the constructor: write "
                f"`{type(self).__name__}(...)(x, {name}={kwargs[name]!r})`."
            )
        super().__init__(**kwargs)
        self.find_mask = checks.flag("find_mask", find_mask)
        self._trusts_its_caller = False  # Whether a user's `call` may give it no mask.
        # When a user's constructor makes the layer, only the saved weights can tell an old file.
        self._awaits_its_file = finder.is_loading()

    def compute_mask(self, inputs: Tensor, previous_mask: Tensor | None = None) -> Tensor | None:
        return previous_mask if self.keeps_mask else None

    def compute_output_spec(self, *args: Any, **kwargs: Any) -> Any:
        """Trace `call`, so that a functional model is refused what a real call would be."""
        for name, x in [*(("input", x) for x in args), *kwargs.items()]:
            checks.not_ragged(name, x)
        mask = first_given(*map(kwargs.get, ("mask", "query_mask", "inputs_mask", "skip_mask")))
        args, kwargs = keras.tree.map_structure(_as_dense, (args, kwargs))
        try:
            with target.resolved(longest=0):  # Every path gives the same shapes.
                outputs = keras.Operation.compute_output_spec(self, *args, **kwargs)
        except ValueError as error:  # Keras buries the cause under advice on shape inference.
            raise (error.__context__ or error) from None
        if self.keeps_mask and mask is not None:
            set_symbolic_mask(keras.tree.flatten(outputs)[0], mask)
        return outputs

    def get_config(self) -> dict[str, Any]:
        own = {key: serialize(getattr(self, key)) for key in self.config_keys}
        return {**super().get_config(), **own, **sublayers_config(self)}

    @classmethod
    def from_config(cls, config: dict[str, Any]) -> Self:
        objects = {
            key: keras.saving.deserialize_keras_object(_for_older_keras(config[key]))
            for key in cls.config_keys
            if isinstance(x := config.get(key), list) or (isinstance(x, dict) and "class_name" in x)
        }
        if "grid_positions" in cls.config_keys:  # A file without the key counted along the rows.
            config = {"grid_positions": "flat", **config}
        others = {key: x for key, x in config.items() if key != "find_mask"}
        layer = super().from_config(others | objects)
        # A file without the key holds weights that were trained on the masks that Keras delivered.
        layer.find_mask, layer._awaits_its_file = config.get("find_mask", False), False
        return layer

    def _marks(self) -> dict[str, bool]:
        """The ways of computing that older weights were trained without, and which are in use.

        A byte beside the weights marks each one in use, since weights may come with no config.
        """
        return {
            "find_mask": self.find_mask and bool(graph.calls_of(self)),
            "positions_along_axes": self._places_a_grid and self.grid_positions == "axes",
        }

    def save_own_variables(self, store: Any) -> None:
        super().save_own_variables(store)
        for mark, in_use in self._marks().items():
            if in_use:
                store[mark] = ops.ones((), "int8")

    def load_own_variables(self, store: Any) -> None:
        marks, names = self._marks(), list(store.keys())
        super().load_own_variables({name: store[name] for name in names if name not in marks})
        missing = [mark for mark, in_use in marks.items() if in_use and mark not in names]
        if "positions_along_axes" in missing:
            self.grid_positions = "flat"
        if "find_mask" in missing:
            self.find_mask = False
            if finder.forget_found_masks(self) and not self._awaits_its_file:
                warnings.warn(
                    f"These weights were saved while layer '{self.name}' did not find the mask "
                    "that an earlier step drops. So that they compute what they did, it no longer "
                    "looks; compile again if the model has run. To use them with the mask, copy "
                    "them into a new model with `set_weights`.",
                    stacklevel=2,
                )
        self._trusts_its_caller = True  # The weights may have been trained without the mask.
        self._awaits_its_file = False

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        # Keras would refuse these first, without saying how to fix the call.
        if self.call.__module__.startswith("keras_attn."):
            self._check_arguments(args, kwargs)
        with target.resolved():
            return super().__call__(*args, **finder.with_found_masks(self, args, kwargs))

    def _check_arguments(self, args: tuple, kwargs: dict[str, Any]) -> None:
        checks.no_list("The input", bool(args) and isinstance(args[0], list | tuple))

    def _inputs_mask(self, inputs: Tensor, mask: Any, inputs_mask: Any) -> Tensor | None:
        """The one mask behind two names. Beside a hand-given `mask`, the other is implicit."""
        name = "inputs_mask" if mask is None else "mask"
        return checks.padding_mask(name, first_given(mask, inputs_mask), inputs)

    def _as_input(self, name: str, x: Tensor, width: int, *layouts: str) -> Tensor:
        """Check and cast a tensor, also where `__call__` has not."""
        checks.not_ragged(name, x)
        x = ops.convert_to_tensor(x, sparse=False)
        checks.tensor(name, x, width, *layouts)
        return ops.cast(x, self.compute_dtype)

    def _as_steps(
        self, inputs: Tensor, width: int, mask: Any, inputs_mask: Any, segment_ids: Any = None
    ) -> Steps:
        """The lone input of a layer that takes a sequence or a grid."""
        inputs = self._as_input("inputs", inputs, width)
        return Steps.of(inputs, self._inputs_mask(inputs, mask, inputs_mask), segment_ids)

    def _as_memory(self, name: str, x: Tensor, mask: Any, width: int, batch: Any = None) -> Steps:
        """A sequence or a grid that is attended to, with its mask, also outside `call`."""
        checks.not_ragged(name, x)
        mask = mask_of(x, mask)
        x = self._as_input(name, x, width)
        checks.same_axes("inputs", (batch,), name, x.shape[:1], "batch size")
        return Steps.of(x, checks.padding_mask(f"{name}_mask", mask, x))

    def _require_built(self, method: str) -> None:
        if not self.built:
            raise ValueError(
                f"`{method}` needs the weights of layer '{self.name}', which is not built. "
                "Call the layer once, or call its `build` with the shapes of the inputs."
            )


def _as_dense(x: Any) -> Any:
    """Keras marks a symbolic `x * number` as sparse, though its values will be dense."""
    return keras.KerasTensor(x.shape, x.dtype) if getattr(x, "sparse", False) else x


def _for_older_keras(config: Any) -> Any:
    """A config less the unused options of initializers that Keras 3.15 saves and 3.13 refuses."""
    if isinstance(config, list):
        return [_for_older_keras(part) for part in config]
    if not isinstance(config, dict):
        return config
    if config.get("module") != "keras.initializers" or not isinstance(config["config"], dict):
        return {key: _for_older_keras(part) for key, part in config.items()}
    unused = [key for key in ("input_axes", "output_axes") if config["config"].get(key) is None]
    return {**config, "config": {k: x for k, x in config["config"].items() if k not in unused}}
