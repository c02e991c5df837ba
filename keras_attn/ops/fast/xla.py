"""The core under XLA, and the padding that keeps its compilations few."""

import functools
import warnings

from keras import ops

from keras_attn.ops import backend, graphs, target
from keras_attn.ops.attention import Attended, Core, Operands, Recipe, attend
from keras_attn.ops.fast import layout
from keras_attn.ops.masks import mask_or_ones
from keras_attn.ops.sizes import Size
from keras_attn.ops.tensors import Tensors, dtype_of

# Sizes double, and past 128 grow by half steps, where wasted work outweighs a compilation.
_LARGE_SIZES = tuple(size * 2**power for power in range(23) for size in (128, 192))
_LENGTHS = (1, 16, 32, 64, *_LARGE_SIZES)
ROUNDED_SIZES = {"b": (1, 2, 4, 8, *_LENGTHS[1:]), "q": _LENGTHS, "k": _LENGTHS}


class CompilesForEachLength(UserWarning):
    """XLA compiles the code around a layer, so the layer cannot round its lengths."""


def attend_compiled(_: Core, recipe: Recipe, operands: Operands) -> Attended:
    """`attend` under XLA."""
    sizes = layout.sizes_of(operands)
    if backend.is_tracing():  # A size that the graph fixes compiles once as it is.
        sizes = {axis: size for axis, size in sizes.items() if not isinstance(size, int)}
    if "k" in sizes:
        operands = operands._replace(key_mask=mask_or_ones(operands.key_mask, operands.key, 2))
    missing = {axis: round_up(axis, size) - size for axis, size in sizes.items()}

    tensors, signature = {}, []
    for name, tensor in layout.by_name(operands).items():
        tensor, axes = layout.spread(name, tensor, sizes)
        shape = tuple(None if axis else n for axis, n in zip(axes, tensor.shape, strict=True))
        signature.append((name, shape, dtype_of(tensor)))
        padding = [(0, missing.get(axis, 0)) for axis in axes]
        tensors[name] = ops.pad(tensor, padding) if any(axes) else tensor

    padded = graphs.shared_graph(_attend_by_name, recipe, tuple(signature), xla=True)(tensors)
    return Attended(**{name: layout.trim(name, x, sizes) for name, x in padded.items()})


def round_up(axis: str, size: Size) -> Size:
    """The first of `ROUNDED_SIZES[axis]` that holds `size`."""
    rounded = ROUNDED_SIZES[axis]
    if isinstance(size, int):
        return next(n for n in rounded if n >= size)
    table = ops.convert_to_tensor(rounded, "int32")
    return ops.min(ops.where(table >= size, table, rounded[-1]))


def warn_of_many_compilations(operands: Operands) -> None:
    """Warn if lengths may vary inside compiled code on a GPU, where Keras compiles by default."""
    varied = None in (operands.query.shape[2], operands.key.shape[2])
    if varied and target.current().compiled and target.current().gpu:
        _warn_once()


@functools.cache
def _warn_once() -> None:
    warnings.warn(
        "XLA compiles this whole model, as Keras has it do on a GPU by default, and will compile "
        "again for each new length, which takes seconds. If your batches differ in length, pass "
        "`jit_compile=False` to `model.compile`: the attention layers then compile themselves, "
        "for a few rounded lengths. Or pad every batch to one length.",
        CompilesForEachLength,
        stacklevel=1,
    )


def _attend_by_name(recipe: Recipe, tensors: Tensors) -> Tensors:
    return layout.by_name(attend(recipe, layout.operands_from(tensors)))
