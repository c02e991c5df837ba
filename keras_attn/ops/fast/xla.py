"""The core under XLA, and the padding that keeps its compilations few."""

import functools
import warnings
from collections.abc import Mapping, Sequence

from keras import ops

from keras_attn.ops import backend, graphs, target
from keras_attn.ops.attention import Attended, Core, Operands, Recipe, attend
from keras_attn.ops.fast import layout
from keras_attn.ops.masks import all_of, mask_or_ones
from keras_attn.ops.rules import Allowed, of_keys, of_queries
from keras_attn.ops.sizes import Size
from keras_attn.ops.tensors import Tensors, dtype_of, shape_of

# Sizes double, and past 128 grow by half steps, where wasted work outweighs a compilation.
_LARGE = tuple(size * 2**power for power in range(23) for size in (128, 192))
COARSE_SIZES = {"b": (1, 2, 4, 8, 16, 32, 64, *_LARGE), "k": (1, 16, 32, 64, *_LARGE)}
"""For a whole search, which takes long to compile."""

# Sentences are often 10 to 30 tokens long. Batches vary only if they follow the length.
_ROWS = sorted({*COARSE_SIZES["b"], *range(48, 128, 16), 160, 224})
_LENGTHS = sorted({*COARSE_SIZES["k"], 12, 20, 24, 48})
CORE_SIZES = {"b": _ROWS, "q": _LENGTHS, "k": _LENGTHS}


class CompilesForEachLength(UserWarning):
    """XLA compiles the code around a layer, so the layer cannot round its lengths."""


def attend_compiled(_: Core, recipe: Recipe, operands: Operands) -> Attended:
    sizes = layout.sizes_of(operands)
    if backend.is_tracing():  # A size that the graph fixes compiles once as it is.
        sizes = {axis: size for axis, size in sizes.items() if not isinstance(size, int)}
    if sizes:
        operands = _with_one_mask(operands)
    rounded = {axis: round_up(axis, size, CORE_SIZES) for axis, size in sizes.items()}
    (form, tensors), signature = layout.take_apart(operands), []
    for name, axes in layout.slots_of(form).items():
        x = layout.spread(tensors[name], axes, sizes)
        shape, padding = list(x.shape), [(0, 0)] * len(x.shape)
        for number, (axis, size) in enumerate(
            zip(layout.own_axes(x, axes), shape_of(x), strict=False)
        ):
            if axis in rounded or (axis == "d" and (shape[number] is None or "k" in rounded)):
                end = 2 * round_up("k", size // 2, CORE_SIZES) + 1 if axis == "d" else rounded[axis]
                shape[number], padding[number] = None, (0, end - size)
        signature.append((name, tuple(shape), dtype_of(x)))
        tensors[name] = ops.pad(x, padding) if None in shape else x

    graph = graphs.shared_graph(_attend_by_name, (recipe, form), tuple(signature), xla=True)
    results = graph(tensors).items()
    return Attended(**{name: layout.trim(x, layout.RESULTS[name], sizes) for name, x in results})


def _with_one_mask(operands: Operands) -> Operands:
    """All that only hides keys as one mask, so that an encoder and a decoder compile alike."""
    kept = [rule for rule in operands.rules if rule.has("bias") or rule.has("factor")]
    masks = [rule.visible() for rule in operands.rules if not any(rule is x for x in kept)]
    real = of_queries(mask_or_ones(operands.padding.queries, operands.query, 2))
    every_key = of_keys(mask_or_ones(None, operands.key, 2))
    return operands._replace(rules=(Allowed(all_of(real, every_key, *masks)), *kept))


def round_up(axis: str, size: Size, sizes: Mapping[str, Sequence[int]] = COARSE_SIZES) -> Size:
    """The first of `sizes[axis]` that holds `size`."""
    rounded = sizes[axis]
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


def _attend_by_name(plan: tuple[Recipe, Operands], tensors: Tensors) -> Tensors:
    return layout.by_name(attend(plan[0], layout.put_together(plan[1], tensors)))
