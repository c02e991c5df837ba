"""How a layer is called, batches padded in every way, and the reference laid out in such a batch.

Axes are named by letters: q for queries, k for keys, s for sentences, w for words, "." for any
other. The batch axis is left out.
"""

import contextlib
import dataclasses
from collections.abc import Callable

import keras
import numpy as np
import tensorflow as tf
from reference import Weights

SIZES = {"b": 7, "q": 5, "k": 11, "s": 3, "w": 5}


def normal(*shape, seed=0):
    return np.random.default_rng([seed, *shape]).normal(size=shape).astype("float32")


def floats(values):
    return np.array(values, "float32")


def bits(*rows):
    """A mask from strings such as "0110"."""
    return np.array([[digit == "1" for digit in row] for row in rows])


def arrays(nest):
    return [np.asarray(tf.cast(x, "float64")) for x in keras.tree.flatten(nest)]


def assert_close(actual, expected, tolerance=2e-5):
    """Compare values and shapes. NaN equals nothing."""
    actual, expected = arrays([tf.convert_to_tensor(actual)])[0], np.asarray(expected, "float64")
    assert actual.shape == expected.shape
    np.testing.assert_allclose(actual, expected, tolerance, tolerance, equal_nan=False)


def assert_all_close(actual, expected, tolerance=2e-5):
    for pair in zip(keras.tree.flatten(actual), keras.tree.flatten(expected), strict=True):
        assert_close(*pair, tolerance)


def randomise(layer):
    """Leave no weight at 0 or 1, where its misuse would not show."""
    for i, variable in enumerate(layer.trainable_weights):
        variable.assign(0.3 * normal(*variable.shape, seed=i))
    return layer


def built(layer, *inputs):
    layer.build(*(x.shape for x in inputs))
    return randomise(layer)


def assign(owner, **values):
    for name, value in values.items():
        variable = getattr(owner, name)
        variable.assign(np.broadcast_to(floats(value), variable.shape))


@contextlib.contextmanager
def policy(name):
    before = keras.config.dtype_policy()
    keras.config.set_dtype_policy(name)
    try:
        yield
    finally:
        keras.config.set_dtype_policy(before)


class MaskProbe(keras.Layer):
    """Returns the mask that reached it, or -1 if none did."""

    def call(self, inputs, mask=None):
        return keras.ops.convert_to_tensor(-1) if mask is None else keras.ops.cast(mask, "int32")

    def compute_mask(self, inputs, previous_mask):
        return None


def operations(graph_def):
    """The nodes of a graph and of every function in it."""
    return [*graph_def.node, *(n for f in graph_def.library.function for n in f.node_def)]


def forces_xla(graph_def):
    holders = [*operations(graph_def), *graph_def.library.function]
    return any("_XlaMustCompile" in x.attr and x.attr["_XlaMustCompile"].b for x in holders)


def padding(rows, steps, empty_row):
    """Rows in turn: full, padded on the right, on the left, with holes, one token. One is empty."""
    i = np.arange(steps)
    kinds = [i >= 0, i < max(steps - 2, 1), i >= 2, i % 3 != 1, i == steps // 2]
    mask = np.array(kinds)[np.arange(rows) % 5]
    mask[empty_row : empty_row + 1] = False
    return mask


def _mask(axes, sizes):
    rows, steps = sizes["b"], sizes[axes[-1]]
    if axes == "q":  # Out of step with the keys' rows.
        return padding(rows + 1, steps, 7)[1:]
    if axes == "k":
        return padding(rows, steps, 5)
    words = padding(rows * sizes["s"], steps, 0).reshape(rows, sizes["s"], steps)
    return words & padding(rows, sizes["s"], 5)[..., None]


@dataclasses.dataclass(frozen=True)
class Input:
    name: str
    axes: str
    mask_name: str | None


@dataclasses.dataclass(frozen=True)
class Form:
    """A way to be called: the inputs, and the axes of the output and of each array of weights."""

    inputs: tuple[Input, ...]
    outputs: tuple[str, ...]

    @property
    def keeps_mask(self):
        return self.outputs[0][0] != "."

    def expect_row(self, equations, tensors, masks):
        """Strip one row's padding, apply `equations`, and put zeros where the padding was."""
        real = {slot.axes: masks[slot.mask_name] for slot in self.inputs if slot.axes}
        pairs = zip(self.inputs, tensors, strict=True)
        results = equations(*(x[real[slot.axes]] if slot.axes else x for slot, x in pairs))
        for result, axes in zip(results, self.outputs, strict=True):
            if result.ndim < len(axes):  # No steps, so no width: a bare zero stands for it.
                yield np.zeros(())
                continue
            kept = [real.get(a, np.ones(n, bool)) for a, n in zip(axes, result.shape, strict=True)]
            padded = np.zeros([len(k) for k in kept])
            padded[np.ix_(*kept)] = result
            yield padded


class DocumentForm(Form):
    def expect_row(self, equations, tensors, masks):
        (document,), (mask,) = tensors, masks.values()
        real = np.flatnonzero(mask.any(axis=1))
        output, by_word, by_sentence = equations([document[s][mask[s]] for s in real])
        words, sentences = np.zeros(mask.shape), np.zeros(len(mask))
        words[mask], sentences[real] = np.concatenate([[], *by_word]), by_sentence
        return output, words, sentences


@dataclasses.dataclass(frozen=True)
class Case:
    """One row of the contract's table.

    Attributes:
        make: Makes the layer, and takes `dropout`, `seed` and `jit_compile`.
        equations: From `reference`.
        widths: One for each input.
        options: Further arguments of the call.
        differentiable: False where the gradient is an estimate and not the output's slope.
    """

    make: Callable
    equations: Callable
    form: Form
    widths: tuple[int, ...] = (13, 17)
    options: dict = dataclasses.field(default_factory=dict)
    differentiable: bool = True

    @property
    def slots(self):
        return list(zip(self.form.inputs, self.widths, strict=False))

    @property
    def attends(self):
        return len(self.form.outputs) > 1

    def layer(self, **settings):
        return built(self.make(**settings), *self.batch()[0])

    def batch(self, fill=None, **sizes):
        """The inputs, with `fill` under the masks, and the masks by argument name."""
        sizes, tensors, masks = {**SIZES, **sizes}, [], {}
        for i, (slot, width) in enumerate(self.slots):
            tensors.append(normal(*(sizes[a] for a in "b" + slot.axes), width, seed=i))
            if slot.axes:
                masks[slot.mask_name] = mask = _mask(slot.axes, sizes)
                tensors[i][~mask] = tensors[i][~mask] if fill is None else np.resize(fill, width)
        return tensors, masks

    def run(self, layer, tensors, masks, **options):
        """The output and the weights, as a flat list."""
        weights = {"return_attention_scores": True} if self.attends else {}
        return keras.tree.flatten(layer(*tensors, **masks, **weights, **self.options, **options))

    def expect(self, layer, tensors, masks):
        """What `run` should give."""
        rows = [
            self.form.expect_row(
                lambda *row: self.equations(Weights(layer), *row),
                [np.asarray(x[b], "float64") for x in tensors],
                {name: mask[b] for name, mask in masks.items()},
            )
            for b in range(len(tensors[0]))
        ]
        return [np.stack(np.broadcast_arrays(*parts)) for parts in zip(*rows, strict=True)]

    def symbols(self):
        """Like `batch`, but `keras.Input`s of unknown batch size and length."""
        tensors = [keras.Input((*[None] * len(s.axes), width)) for s, width in self.slots]
        masked = [slot for slot in self.form.inputs if slot.axes]
        return tensors, {s.mask_name: keras.Input([None] * len(s.axes), dtype=bool) for s in masked}

    def with_gradients(self, layer, tensors, masks, **options):
        """`run`, and the gradients of a sum of all it gives, for the inputs and the weights."""
        tensors = [tf.convert_to_tensor(x) for x in tensors]
        with tf.GradientTape() as tape:
            tape.watch(tensors)
            results = self.run(layer, tensors, masks, **options)
            loss = tf.add_n([tf.reduce_sum(tf.sin(tf.cast(x, "float32") + 1)) for x in results])
        sources = [*tensors, *(variable.value for variable in layer.trainable_weights)]
        gradients = tape.gradient(loss, sources, unconnected_gradients="zero")
        return results, [tf.convert_to_tensor(g) for g in gradients]
