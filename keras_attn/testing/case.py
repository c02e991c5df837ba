"""A layer under test: how it is made and called, and what it should give for a padded batch.

Padded axes go by letters: q for queries, k for keys, s for sentences, w for words, and "." is
any other axis. The batch axis is left out.
"""

import dataclasses
import functools
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple, TypeAlias

import keras
import numpy as np
from keras import ops

from keras_attn.ops.tensors import Tensor, at_least_one
from keras_attn.testing.backends import arrays, differentiate

SIZES = {"b": 7, "q": 5, "k": 11, "s": 3, "w": 5}
"""Of the batch, queries, keys, sentences and words: primes, so that swapped axes fail."""

POISON = [np.nan, np.inf, -np.inf]
"""What the padding holds, so that any leak shows."""


def normal(*shape: int, seed: int = 0) -> np.ndarray:
    return np.random.default_rng([seed, *shape]).normal(size=shape).astype("float32")


def padding(rows: int, steps: int, empty_row: int) -> np.ndarray:
    """Rows in turn: full, padded on the right, on the left, with holes, one token. One is empty."""
    i = np.arange(steps)
    kinds = [i >= 0, i < max(steps - 2, 1), i >= 2, i % 3 != 1, i == steps // 2]
    mask = np.array(kinds)[np.arange(rows) % 5]
    mask[empty_row : empty_row + 1] = False
    return mask


def padding_mask(axes: str, sizes: dict[str, int]) -> np.ndarray:
    """The mask of an input whose padded axes are "q", "k" or "sw"."""
    rows, steps = sizes["b"], sizes[axes[-1]]
    if axes == "q":  # Out of step with the keys' rows.
        return padding(rows + 1, steps, 7)[1:]
    if axes == "k":
        return padding(rows, steps, 5)
    words = padding(rows * sizes["s"], steps, 0).reshape(rows, sizes["s"], steps)
    return words & padding(rows, sizes["s"], 5)[..., None]


Layout: TypeAlias = Sequence[str | int | None]
"""A shape without the batch axis: a name for each axis that can be padded, else its size."""

Masks: TypeAlias = dict[str, Any]
"""Padding masks, by the name of their argument."""

_LETTERS: dict = {"queries": "q", "keys": "k", "steps": "k", "sentences": "s", "words": "w"}


class Input(NamedTuple):
    name: str
    axes: str  # Those that are padded. Without any, it has no mask.
    width: int
    mask_name: str


class Weights:
    """A layer's variables as float64 arrays, by attribute. `moves` adds to some, by `id`."""

    def __init__(self, layer: Any, moves: Mapping[int, np.ndarray] | None = None) -> None:
        self._layer, self._moves = layer, moves or {}

    def __getattr__(self, name: str) -> Any:
        found = self._convert(getattr(self._layer, name))
        setattr(self, name, found)
        return found

    def _convert(self, found: Any) -> Any:
        if isinstance(found, keras.Variable):
            return arrays(found)[0] + self._moves.get(id(found), 0)
        if isinstance(found, list):
            return [self._convert(item) for item in found]
        return Weights(found, self._moves) if isinstance(found, keras.Layer) else found


def randomise(layer: Any) -> Any:
    """Leave no weight at 0 or 1, where its misuse would not show."""
    for i, variable in enumerate(layer.trainable_weights):
        variable.assign(0.3 * normal(*variable.shape, seed=i))
    return layer


@dataclasses.dataclass(frozen=True)
class Case:
    """The arguments of `check_layer` that describe the layer, and the work that rules share."""

    make: Callable
    inputs: Mapping[str, Layout]
    outputs: Sequence[Layout]
    equations: Callable | None = None
    options: Mapping[str, Any] = dataclasses.field(default_factory=dict)

    def __post_init__(self) -> None:
        if isinstance(self.make, keras.Layer) or not callable(self.make):
            raise ValueError(
                "`make` must return a new layer at each call, as `lambda: MyLayer(4)` does. "
                f"Received: make={self.make!r}"
            )
        allowed = ("", "q", "k", "sw") if self.equations else ("", "q", "k")
        for name, shape in self.inputs.items():
            if not (shape and isinstance(shape[-1], int) and _letters(shape[:-1]) in allowed):
                raise ValueError(
                    'A shape in `inputs` must be (width,), ("queries", width), ("keys", width), '
                    '("steps", width) or, given `equations`, ("sentences", "words", width). '
                    f"Received: {shape!r} for {name!r}"
                )
        known = {None, *(axis for shape in self.inputs.values() for axis in shape)}
        if not self.outputs or not all(
            isinstance(shape, (tuple, list))
            and all(isinstance(axis, int) or axis in known for axis in shape)
            for shape in self.outputs
        ):
            raise ValueError(
                "`outputs` must be a list of shapes, each of sizes, None and the names in "
                f'`inputs`, such as [(6,), ("steps",)]. Received: outputs={self.outputs!r}'
            )

    @functools.cached_property
    def slots(self) -> list[Input]:
        lone = len(self.inputs) == 1
        shapes: Mapping[str, Any] = self.inputs
        return [
            Input(name, _letters(shape[:-1]), shape[-1], "mask" if lone else f"{name}_mask")
            for name, shape in shapes.items()
        ]

    @property
    def padded_axes(self) -> list[str]:
        return sorted({axis for slot in self.slots for axis in slot.axes})

    @property
    def output_axes(self) -> list[str]:
        return [_letters(shape) for shape in self.outputs]

    @property
    def attends(self) -> bool:
        return len(self.outputs) > 1

    @property
    def keeps_mask(self) -> bool:
        return self.output_axes[0][:1] not in ("", ".")

    @functools.cached_property
    def built(self) -> keras.Layer:
        """One layer for all the rules that only call it."""
        return self.layer()

    @functools.cached_property
    def expected(self) -> list[np.ndarray]:
        return self.expect(self.built, *self.batch())

    @functools.cached_property
    def differentiated(self) -> tuple[list[Tensor], list[Tensor]]:
        """What it gives for that batch with NaN in the padding, and the gradients."""
        return self.with_gradients(self.built, *self.batch(POISON))

    @functools.cached_property
    def wired(self) -> tuple[keras.Layer, keras.Model]:
        """One layer in a functional model, for all the rules that change neither."""
        return in_a_model(self)

    @functools.cached_property
    def gradient_names(self) -> list[str]:
        names = [*self.inputs, *(variable.path for variable in self.built.trainable_weights)]
        return [f"the gradient of `{name}`" for name in names]

    def takes(self, **settings: Any) -> bool:
        try:
            self.make(**settings)
        except (TypeError, ValueError) as error:
            if "keyword argument" not in str(error):  # Both Python and Keras say this.
                raise
            return False
        return True

    def layer(self, **settings: Any) -> keras.Layer:
        """A new layer, built, with the same random weights each time."""
        return randomise(self.build(self.make(**settings)))

    def build(self, layer: keras.Layer) -> keras.Layer:
        """Make the weights as a user would, by a call, unless `build` is known to make them all."""
        tensors, _ = self.batch()
        if type(layer).__module__.startswith("keras_attn."):
            layer.build(*(x.shape for x in tensors))
        else:
            layer(*tensors, **self.options)
        return layer

    def batch(self, fill: Any = None, **sizes: int) -> tuple[list[np.ndarray], Masks]:
        """The inputs, with `fill` under the masks, and the masks."""
        sizes, tensors, masks = {**SIZES, **sizes}, [], {}
        for i, slot in enumerate(self.slots):
            tensors.append(normal(*(sizes[a] for a in "b" + slot.axes), slot.width, seed=i))
            if slot.axes:
                masks[slot.mask_name] = mask = padding_mask(slot.axes, sizes)
                if fill is not None:
                    tensors[i][~mask] = np.resize(fill, slot.width)
        return tensors, masks

    def symbols(self) -> tuple[list[Any], Masks]:
        """Like `batch`, but `keras.Input`s of unknown batch size and length."""
        tensors = [keras.Input((*[None] * len(s.axes), s.width)) for s in self.slots]
        masked = [slot for slot in self.slots if slot.axes]
        return tensors, {s.mask_name: keras.Input([None] * len(s.axes), dtype=bool) for s in masked}

    def run(self, layer: keras.Layer, tensors: list[Any], masks: Masks, **options: Any) -> list:
        """The output and the weights, as a flat list."""
        weights = {"return_attention_scores": True} if self.attends else {}
        return keras.tree.flatten(layer(*tensors, **masks, **weights, **self.options, **options))

    def with_gradients(self, layer: keras.Layer, tensors: list[Any], masks: Masks) -> Any:
        """`run`, and the gradients of a sum of all it gives, for the inputs and the weights."""
        return differentiate(lambda x: self.run(layer, x, masks), tensors, layer.trainable_weights)

    def expect(
        self, layer: keras.Layer, tensors: list[Any], masks: Masks, moves: Any = None
    ) -> list[np.ndarray]:
        """What `run` should give: each row without its padding, and zeros where that was."""
        if self.equations:
            equations = functools.partial(self.equations, Weights(layer, moves))
        else:
            equations = functools.partial(self._alone, layer)
        expect_row = _expect_document if self.slots[0].axes == "sw" else self._expect_row
        rows = []
        for b in range(len(tensors[0])):
            row = [np.asarray(x[b], "float64") for x in tensors]
            rows.append(expect_row(equations, row, {name: x[b] for name, x in masks.items()}))
        return [np.stack(np.broadcast_arrays(*parts)) for parts in zip(*rows, strict=True)]

    def _expect_row(self, equations: Callable, row: list[Any], masks: Masks) -> Iterator[Any]:
        real = {slot.axes: masks[slot.mask_name] for slot in self.slots if slot.axes}
        pairs = zip(self.slots, row, strict=True)
        results = equations(*(x[real[slot.axes]] if slot.axes else x for slot, x in pairs))
        results = [results] if isinstance(results, np.ndarray) else results
        for result, axes in zip(results, self.output_axes, strict=True):
            if result.ndim < len(axes):  # No steps, so no width: a bare zero stands for it.
                yield np.zeros(())
                continue
            kept = [real.get(a, np.ones(n, bool)) for a, n in zip(axes, result.shape, strict=True)]
            padded = np.zeros([len(k) for k in kept])
            padded[np.ix_(*kept)] = result
            yield padded

    def _alone(self, layer: keras.Layer, *row: np.ndarray) -> list[np.ndarray]:
        """The layer in the place of its equations. An empty input gets one masked step."""
        pairs = list(zip(self.slots, row, strict=True))
        lengths = {slot.axes: len(x) for slot, x in pairs if slot.axes}
        empty = [slot.mask_name for slot, x in pairs if not len(x)]
        tensors = [at_least_one(ops.convert_to_tensor(x[None], layer.dtype)) for x in row]
        results = arrays(self.run(layer, tensors, dict.fromkeys(empty, np.zeros((1, 1), bool))))
        if not any(lengths.values()):  # Nothing to attend to.
            results = [np.zeros_like(x) for x in results]
        return [
            x[0][tuple(slice(lengths.get(axis)) for axis in axes)]
            for x, axes in zip(results, self.output_axes, strict=True)
        ]


def in_a_model(case: Case, outputs: int | None = None) -> tuple[keras.Layer, keras.Model]:
    """A new layer, and a functional model that takes `keras.tree.flatten` of a batch."""
    layer, (tensors, masks) = case.make(), case.symbols()
    results = case.run(layer, tensors, masks)[:outputs]
    inputs = keras.tree.flatten([tensors, masks])
    return layer, randomise(keras.Model(inputs, results if len(results) > 1 else results[0]))


def _letters(shape: Layout) -> str:
    return "".join(_LETTERS.get(axis, ".") for axis in shape)


def _expect_document(equations: Callable, row: list[Any], masks: Masks) -> tuple[Any, ...]:
    """The equations take a list of sentences, and give the words' weights as a list too."""
    (document,), (mask,) = row, masks.values()
    real = np.flatnonzero(mask.any(axis=1))
    output, by_word, by_sentence = equations([document[s][mask[s]] for s in real])
    words, sentences = np.zeros(mask.shape), np.zeros(len(mask))
    words[mask], sentences[real] = np.concatenate([[], *by_word]), by_sentence
    return output, words, sentences
