"""Which way an attention runs: whole, in blocks or in bands, with or without XLA.

Every way gives the same result, but for which weights dropout drops.
"""

import contextlib
import contextvars
import dataclasses
import functools
from collections.abc import Iterator
from typing import NamedTuple

from keras_attn.ops import backend, loops
from keras_attn.ops.attention import Attended, Core, Operands, Recipe, attend
from keras_attn.ops.fast import layout
from keras_attn.ops.fast.bands import attend_in_bands, bands_pay
from keras_attn.ops.fast.blocks import attend_in_blocks
from keras_attn.ops.fast.chunks import IN_CHUNKS
from keras_attn.ops.fast.flash import attend_flash, suits_flash
from keras_attn.ops.fast.fused import attend_fused, can_fuse
from keras_attn.ops.fast.xla import attend_compiled
from keras_attn.ops.scores import dot_scores
from keras_attn.ops.sizes import Size, larger
from keras_attn.ops.tensors import Tensors


class Limits(NamedTuple):
    """When blocks start, and how large they are. Sizes count the numbers held for all pairs.

    Attributes:
        row: Blocks are used for a row of the batch that would hold more.
        block: What a block holds, if it then has at least `fewest_queries`.
    """

    row: int
    block: int
    fewest_queries: int


# Measured on a CPU. Blocks compute their scores twice, which skipping keys soon makes up for.
LIMITS = {
    "scores": Limits(2**23, 2**22, 256),
    "causal scores": Limits(2**22, 2**21, 256),
    "hidden layer": Limits(2**17, 2**21, 16),
}
_GPU_FACTOR = 16  # A GPU needs far more work at a time.


_longest: contextvars.ContextVar[int | None] = contextvars.ContextVar("longest", default=None)


@contextlib.contextmanager
def lengths_up_to(longest: int) -> Iterator[None]:
    """Inside the block, choose as if lengths unknown at trace time were at most `longest`.

    That spares tracing a path that would never run. Longer inputs still give the right result.
    """
    token = _longest.set(longest)
    try:
        yield
    finally:
        _longest.reset(token)


def run_attention(recipe: Recipe, operands: Operands, jit_compile: bool | str) -> Attended:
    """Run the core. `jit_compile` is True, False or "auto"."""
    known = all(isinstance(size, int) for size in layout.sizes_of(operands).values())
    if not known and not backend.is_tracing():  # JAX's symbolic sizes cannot be compared.
        return attend(recipe, operands)
    if can_fuse(recipe, operands):
        return attend_fused(operands)
    core = functools.partial(_whole_or_blocks, jit_compile=jit_compile)
    all_pairs = recipe.return_weights or operands.attention_mask is not None
    if recipe.window is None or all_pairs or operands.query.shape[2] == 1:
        return core(recipe, operands)
    if bands_pay(recipe, *_lengths(operands)) is False:
        return core(recipe, operands)
    return attend_in_bands(core, recipe, operands)


def _lengths(operands: Operands) -> tuple[Size, Size]:
    _, queries, keys = layout.sizes_of(operands).values()
    if (longest := _longest.get()) is None:
        return queries, keys
    return operands.query.shape[2] or longest, operands.key.shape[2] or longest


def _whole_or_blocks(recipe: Recipe, operands: Operands, jit_compile: bool | str) -> Attended:
    chunks_pay = _chunks_pay(recipe, operands)
    compiles = _wants_xla(jit_compile, pays=chunks_pay or backend.gpu_visible())
    core = attend_compiled if compiles and backend.can_compile() else attend
    if chunks_pay and (compiles or backend.has_fixed_shapes()):
        recipe = dataclasses.replace(recipe, score=IN_CHUNKS[recipe.score])

    plan = _plan(core, recipe, operands)
    if plan is None:
        return core(recipe, operands)
    queries, keys = _lengths(operands)
    if isinstance(queries, int) and isinstance(keys, int) and queries * keys <= plan.from_pairs:
        return core(recipe, operands)
    if None in (operands.query.shape[2], operands.key.shape[2]):
        return _at_unknown_lengths(plan, operands)
    if (
        _cpu_graph()
        and backend.can_compile()
        and _wants_xla(jit_compile, pays=True)
        and suits_flash(recipe, operands)
    ):
        return attend_flash(operands)
    return plan.run(operands)


def _cpu_graph() -> bool:
    return backend.is_tracing() and not backend.gpu_visible()


def _wants_xla(jit_compile: bool | str, *, pays: bool) -> bool:
    if (on_server := backend.server_has_xla()) is not None:
        return on_server and bool(jit_compile)
    if jit_compile == "auto":  # A stock TF Serving has XLA turned off.
        return pays and not backend.is_exporting()
    return bool(jit_compile)


def _chunks_pay(recipe: Recipe, operands: Operands) -> bool:
    """Only for lengths that the graph fixes: rounding others up costs more than XLA gains."""
    if recipe.score not in IN_CHUNKS or not _cpu_graph():
        return False
    queries, keys = operands.query.shape[2] or 0, operands.key.shape[2] or 0
    units, heads = operands.parameters[0].shape
    return heads == 1 and queries > 1 and queries * keys * units > LIMITS["hidden layer"].row


class _Plan(NamedTuple):
    """How to run in blocks, and from how many pairs in a row."""

    core: Core
    recipe: Recipe
    from_pairs: int
    block_pairs: int
    fewest_queries: int

    def run(self, operands: Operands) -> Attended:
        sizes = {"pairs": self.block_pairs, "fewest_queries": self.fewest_queries}
        return attend_in_blocks(self.core, self.recipe, operands, **sizes)

    def run_by_name(self, tensors: Tensors) -> Tensors:
        return layout.by_name(self.run(layout.operands_from(tensors)))


def _plan(core: Core, recipe: Recipe, operands: Operands) -> _Plan | None:
    """None where blocks would save no memory, or cannot be used."""
    if backend.is_exporting() and backend.server_has_xla() is None:
        return None  # Keras's export may be for TFLite, whose built-in ops lack these loops.
    _, heads, queries, width = operands.query.shape
    # Any score that is not known to do without is taken to hold a vector for each pair.
    if recipe.score not in (dot_scores, *IN_CHUNKS.values()):
        limits, per_pair = LIMITS["hidden layer"], heads * width
    elif not recipe.return_weights:
        limits = LIMITS["scores" if operands.causal_offset is None else "causal scores"]
        per_pair = heads
    else:
        return None
    scale = _GPU_FACTOR if backend.gpu_visible() else 1
    sizes = (limits.row * scale // per_pair, limits.block * scale // per_pair)
    return None if queries == 1 else _Plan(core, recipe, *sizes, limits.fewest_queries)


def _at_unknown_lengths(plan: _Plan, operands: Operands) -> Attended:
    """Choose when the graph runs."""
    if backend.has_fixed_shapes():  # XLA fails on shapes from a branch, and unrolls a single turn.
        return plan.run(operands)

    def in_blocks() -> Attended:
        # One graph for all layers that are alike, as the loops take long to trace.
        tensors = layout.by_name(operands)
        signature = backend.signature_of(tensors)
        graph = backend.shared_graph(_Plan.run_by_name, plan, signature, xla=False)
        return Attended(**graph(tensors))

    _, queries, keys = layout.sizes_of(operands).values()
    large = queries > plan.from_pairs // larger(keys, 1)
    return loops.branch(large, in_blocks, lambda: plan.core(plan.recipe, operands))
