"""Which way an attention runs. `PATHS` is the whole choice.

Every way gives the same result, but for which weights dropout drops.
"""

import dataclasses
from collections.abc import Callable
from typing import NamedTuple

from keras_attn.ops import backend, graphs, loops, target
from keras_attn.ops.attention import Attended, Operands, Recipe, attend
from keras_attn.ops.fast import layout
from keras_attn.ops.fast.bands import attend_in_bands, band_of, bands_pay
from keras_attn.ops.fast.blocks import Limits, attend_in_blocks
from keras_attn.ops.fast.chunks import IN_CHUNKS
from keras_attn.ops.fast.flash import attend_flash, suits_flash
from keras_attn.ops.fast.fused import attend_fused, suits_fused
from keras_attn.ops.fast.late import attend_dividing_late
from keras_attn.ops.fast.xla import attend_compiled
from keras_attn.ops.kept import is_keeping
from keras_attn.ops.scores import dot_scores
from keras_attn.ops.sizes import Size, larger
from keras_attn.ops.target import Target
from keras_attn.ops.tensors import Tensor, Tensors, dtype_of

# Measured on a CPU. Blocks compute their scores twice, which skipping keys soon makes up for.
LIMITS = {
    "scores": Limits(2**23, 2**22, 256),
    "causal scores": Limits(2**22, 2**21, 256),
    "sparse scores": Limits(2**21, 2**23, 128, most_queries=128),
    "hidden layer": Limits(2**17, 2**21, 16),
}
_GPU_FACTOR = 16  # A GPU needs far more work at a time.


class Path(NamedTuple):
    """A way to the result of `attend`. Both functions take a `Route`, a recipe and operands.

    Attributes:
        pays: Whether it gets these right, can run here, and is worth it at these sizes.
        run: Gives the result. It may hand pieces of the work to the route, which holds the
            paths after this one.
    """

    name: str
    pays: Callable[..., bool]
    run: Callable[..., Attended]


@dataclasses.dataclass(frozen=True)
class Route:
    """Runs an attention by the first of `paths` that fits it, or else plainly.

    Attributes:
        compiles: Whether XLA compiles the core.
        may_compile: Whether the kernels written for XLA on a CPU may be used.
    """

    paths: tuple[Path, ...]
    target: Target
    compiles: bool = False
    may_compile: bool = False

    def __call__(self, recipe: Recipe, operands: Operands) -> Attended:
        for after, path in enumerate(self.paths, 1):
            if path.pays(self, recipe, operands):
                rest = dataclasses.replace(self, paths=self.paths[after:])
                return path.run(rest, recipe, operands)
        return attend(recipe, operands)

    def up_to(self, longest: int) -> "Route":
        """The route for lengths that are known to be at most this."""
        return dataclasses.replace(self, target=self.target._replace(longest=longest))


def route_for(operands: Operands, jit_compile: bool | str) -> Route:
    """The route of a layer whose `jit_compile` is True, False or "auto"."""
    where = target.current()
    known = all(isinstance(size, int) for size in layout.sizes_of(operands).values())
    if not (known or where.tracing):  # JAX's symbolic sizes cannot be compared.
        return Route((), where)
    if backend.is_shape_only(operands.query):  # PyTorch would run every turn of a loop.
        return Route((), where)
    if where.export in ("server", "xla server"):  # A stock TF Serving has XLA turned off.
        jit_compile = where.export == "xla server" and bool(jit_compile)
    if jit_compile != "auto":
        return Route(PATHS, where, bool(jit_compile) and where.can_compile, bool(jit_compile))
    compiles = where.gpu and where.can_compile and not backend.keras_avoids_xla()
    return Route(PATHS, where, compiles, not where.export)


def is_long_and_causal(length: int | None, heads: int) -> bool:
    """Whether causal self-attention of this known length would run as flash attention."""
    has_flash = backend.is_tracing() or backend.on("torch")
    return has_flash and (length or 0) ** 2 * heads > LIMITS["causal scores"].row


def _lengths(route: Route, operands: Operands) -> tuple[Size, Size]:
    _, queries, keys = layout.sizes_of(operands).values()
    if (longest := route.target.longest) is None:
        return queries, keys
    return operands.query.shape[2] or longest, operands.key.shape[2] or longest


def _has_cpu_kernels(route: Route) -> bool:
    return route.target.tracing and not route.target.gpu


def _fused_pays(route: Route, recipe: Recipe, operands: Operands) -> bool:
    if backend.on("tensorflow") or recipe != Recipe():
        return False
    return suits_fused(operands, long=_blocks_pay(route, recipe, operands))


def _bands_pay(route: Route, recipe: Recipe, operands: Operands) -> bool:
    if recipe.return_weights or operands.query.shape[2] == 1 or not (band := band_of(operands)):
        return False
    return bands_pay(band, *_lengths(route, operands)) is not False  # A tensor decides as it runs.


def _chunks_pay(route: Route, recipe: Recipe, operands: Operands) -> bool:
    has_xla = route.may_compile or route.target.compiled
    if recipe.score not in IN_CHUNKS or not (has_xla and _has_cpu_kernels(route)):
        return False
    if operands.query.shape[2] == 1 or operands.parameters[0].shape[1] != 1:
        return False
    return _long_for_chunks(operands, *_lengths(route, operands)) is not False


def _long_for_chunks(operands: Operands, queries: Size, keys: Size) -> bool | Tensor:
    return queries > LIMITS["hidden layer"].row // operands.query.shape[3] // larger(keys, 1)


def _run_chunks(route: Route, recipe: Recipe, operands: Operands) -> Attended:
    in_chunks = dataclasses.replace(recipe, score=IN_CHUNKS[recipe.score], skips_hidden=True)
    _, queries, keys = layout.sizes_of(operands).values()
    long = _long_for_chunks(operands, queries, keys)
    if isinstance(long, bool) or route.target.compiled:
        return route(in_chunks, operands)
    short = route.up_to(1)  # It has no need of the paths for long inputs.
    return loops.branch(long, lambda: route(in_chunks, operands), lambda: short(recipe, operands))


def _flash_pays(route: Route, recipe: Recipe, operands: Operands) -> bool:
    has_xla = route.may_compile and _has_cpu_kernels(route) and route.target.can_compile
    return has_xla and suits_flash(recipe, operands) and _blocks_pay(route, recipe, operands)


def _limits_in_pairs(route: Route, recipe: Recipe, operands: Operands) -> Limits | None:
    """None where blocks would save no memory."""
    _, per_pair, _, width = operands.query.shape
    hiding = [rule.is_causal for rule in operands.rules if rule.hides_blocks]
    # Any score that is not known to do without is taken to hold a vector for each pair.
    if recipe.score not in (dot_scores, *IN_CHUNKS.values()):
        limits, per_pair = LIMITS["hidden layer"], per_pair * width
    elif recipe.return_weights:
        return None
    else:
        limits = LIMITS[
            "sparse scores" if not all(hiding) else "causal scores" if hiding else "scores"
        ]
    scale = _GPU_FACTOR if route.target.gpu else 1
    # What a pattern hides is worth skipping as soon on a GPU, with more rows at a time.
    row = limits.row * (scale if all(hiding) else 1)
    return limits._replace(row=row // per_pair, block=limits.block * scale // per_pair)


def _blocks_pay(route: Route, recipe: Recipe, operands: Operands) -> bool:
    if route.target.portable or operands.query.shape[2] == 1:  # TFLite lacks these loops.
        return False
    if (limits := _limits_in_pairs(route, recipe, operands)) is None:
        return False
    queries, keys = _lengths(route, operands)
    return not (isinstance(queries, int) and isinstance(keys, int)) or queries * keys > limits.row


def _run_blocks(route: Route, recipe: Recipe, operands: Operands) -> Attended:
    limits = _limits_in_pairs(route, recipe, operands)
    assert limits
    # XLA fails on shapes from a branch, and unrolls a single turn.
    if None not in (operands.query.shape[2], operands.key.shape[2]) or route.target.compiled:
        return attend_in_blocks(route, recipe, operands, limits, _by_hand(route))

    def in_blocks() -> Attended:
        # One graph for all layers that are alike, as the loops take long to trace.
        form, tensors = layout.take_apart(operands)
        return Attended(**graphs.shared(_in_blocks, (route, recipe, form, limits), tensors))

    _, queries, keys = layout.sizes_of(operands).values()
    large = queries > limits.row // larger(keys, 1)
    return loops.branch(large, in_blocks, lambda: route(recipe, operands))


def _in_blocks(plan: tuple[Route, Recipe, Operands, Limits], tensors: Tensors) -> Tensors:
    route, recipe, form, limits = plan
    operands = layout.put_together(form, tensors)
    return layout.by_name(attend_in_blocks(route, recipe, operands, limits, _by_hand(route)))


def _late_pays(route: Route, recipe: Recipe, operands: Operands) -> bool:
    return is_keeping() and recipe.is_plain and dtype_of(operands.value) == "float32"


def _by_hand(route: Route) -> bool:
    """That gradient is in float32 and not compiled, which suits only a CPU."""
    return not (route.compiles or route.target.gpu)


PATHS = (
    Path("fused", _fused_pays, attend_fused),
    Path("bands", _bands_pay, attend_in_bands),
    Path("chunks", _chunks_pay, _run_chunks),
    Path("flash", _flash_pays, attend_flash),
    Path("blocks", _blocks_pay, _run_blocks),
    Path("late", _late_pays, attend_dividing_late),
    Path("compiled", lambda route, *_: route.compiles, attend_compiled),
)
