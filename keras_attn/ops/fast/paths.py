"""Which way an attention runs. `PATHS` is the whole choice.

Every way gives the same result, but for which weights dropout drops.
"""

import dataclasses
from collections.abc import Callable
from typing import NamedTuple

from keras_attn.ops import backend, graphs, loops, target
from keras_attn.ops.attention import Attended, Operands, Recipe, attend, fields_in_use
from keras_attn.ops.fast import layout
from keras_attn.ops.fast.bands import attend_in_bands, bands_pay
from keras_attn.ops.fast.blocks import attend_in_blocks
from keras_attn.ops.fast.chunks import IN_CHUNKS
from keras_attn.ops.fast.flash import attend_flash, suits_flash
from keras_attn.ops.fast.fused import attend_fused, suits_fused
from keras_attn.ops.fast.groups import attend_in_groups
from keras_attn.ops.fast.xla import attend_compiled
from keras_attn.ops.scores import dot_scores
from keras_attn.ops.sizes import Size, larger
from keras_attn.ops.tensors import Tensor, Tensors


class Limits(NamedTuple):
    """When blocks start, and how large they are. Sizes count the numbers held for all pairs.

    Attributes:
        row: Blocks are used for a row of the batch that would hold more.
        block: What a block holds, unless it then has under `fewest_queries`.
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


class Path(NamedTuple):
    """A way to the result of `attend`. Both functions take a `Route`, a recipe and operands.

    Attributes:
        supports: The optional fields of `Recipe` and `Operands` that it gets right. Any other
            that is in use turns it off.
        pays: Whether it can run here, and is worth it at these sizes.
        run: Gives the result. It may hand pieces of the work to the route, which holds the
            paths after this one.
    """

    name: str
    supports: frozenset[str]
    pays: Callable[..., bool]
    run: Callable[..., Attended]


@dataclasses.dataclass(frozen=True)
class Route:
    """Runs an attention by the first of `paths` that fits it, or else plainly.

    Attributes:
        compiles: Whether XLA compiles the core.
        may_compile: Whether the kernels written for XLA on a CPU may be used.
        longest: What lengths unknown when tracing are taken to be at most, from `lengths_up_to`.
    """

    paths: tuple[Path, ...]
    compiles: bool
    may_compile: bool
    longest: int | None = None

    def __call__(self, recipe: Recipe, operands: Operands) -> Attended:
        used = fields_in_use(recipe, operands)
        for after, path in enumerate(self.paths, 1):
            if used <= path.supports and path.pays(self, recipe, operands):
                rest = dataclasses.replace(self, paths=self.paths[after:])
                return path.run(rest, recipe, operands)
        return attend(recipe, operands)


def route_for(operands: Operands, jit_compile: bool | str) -> Route:
    """The route of a layer whose `jit_compile` is True, False or "auto"."""
    known = all(isinstance(size, int) for size in layout.sizes_of(operands).values())
    if not known and not backend.is_tracing():  # JAX's symbolic sizes cannot be compared.
        return Route((), False, False)
    where = target.current()
    if where.export in ("server", "xla server"):
        jit_compile = where.export == "xla server" and bool(jit_compile)
    allowed = not where.export if jit_compile == "auto" else bool(jit_compile)
    wanted = allowed and (jit_compile != "auto" or where.gpu)
    return Route(PATHS, wanted and where.can_compile, allowed, where.longest)


def is_long_and_causal(length: int | None, heads: int) -> bool:
    """Whether causal self-attention of this known length would run as flash attention."""
    has_flash = backend.is_tracing() or backend.on("torch")
    return has_flash and (length or 0) ** 2 * heads > LIMITS["causal scores"].row


def _lengths(route: Route, operands: Operands) -> tuple[Size, Size]:
    _, queries, keys = layout.sizes_of(operands).values()
    if route.longest is None:
        return queries, keys
    return operands.query.shape[2] or route.longest, operands.key.shape[2] or route.longest


def _cpu_graph() -> bool:
    return backend.is_tracing() and not target.current().gpu


def _run_groups(route: Route, recipe: Recipe, operands: Operands) -> Attended:
    sides = (x for x in (operands.queries_from, operands.keys_from) if x is not None)
    if None not in (lengths := [mask.shape[1] for mask in sides]):
        route = dataclasses.replace(route, longest=max(lengths))
    return attend_in_groups(route, recipe, operands)


def _fused_pays(route: Route, recipe: Recipe, operands: Operands) -> bool:
    if backend.on("tensorflow"):
        return False
    return suits_fused(recipe, operands, long=_blocks_pay(route, recipe, operands))


def _bands_pay(route: Route, recipe: Recipe, operands: Operands) -> bool:
    if recipe.window is None or operands.query.shape[2] == 1:
        return False
    # A tensor decides when it runs.
    return bands_pay(recipe, *_lengths(route, operands)) is not False


def _chunks_pay(route: Route, recipe: Recipe, operands: Operands) -> bool:
    has_xla = route.may_compile or target.current().compiled
    if recipe.score not in IN_CHUNKS or not (has_xla and _cpu_graph()):
        return False
    one_query, heads = operands.query.shape[2] == 1, operands.parameters[0].shape[1]
    return (
        heads == 1
        and not one_query
        and _long_for_chunks(operands, *_lengths(route, operands)) is not False
    )


def _long_for_chunks(operands: Operands, queries: Size, keys: Size) -> bool | Tensor:
    return queries > LIMITS["hidden layer"].row // operands.query.shape[3] // larger(keys, 1)


def _run_chunks(route: Route, recipe: Recipe, operands: Operands) -> Attended:
    in_chunks = dataclasses.replace(recipe, score=IN_CHUNKS[recipe.score], skips_hidden=True)
    _, queries, keys = layout.sizes_of(operands).values()
    long = _long_for_chunks(operands, queries, keys)
    if isinstance(long, bool) or target.current().compiled:
        return route(in_chunks, operands)
    # A short input has no need of the paths for long ones.
    short = dataclasses.replace(route, longest=1)
    return loops.branch(long, lambda: route(in_chunks, operands), lambda: short(recipe, operands))


def _flash_pays(route: Route, recipe: Recipe, operands: Operands) -> bool:
    has_xla = route.may_compile and _cpu_graph() and target.current().can_compile
    return has_xla and suits_flash(operands) and _blocks_pay(route, recipe, operands)


def _limits_in_pairs(recipe: Recipe, operands: Operands) -> Limits | None:
    """None where blocks would save no memory."""
    _, heads, _, width = operands.query.shape
    # Any score that is not known to do without is taken to hold a vector for each pair.
    if recipe.score not in (dot_scores, *IN_CHUNKS.values()):
        limits, per_pair = LIMITS["hidden layer"], heads * width
    elif not recipe.return_weights:
        limits = LIMITS["scores" if operands.causal_offset is None else "causal scores"]
        per_pair = heads
    else:
        return None
    scale = _GPU_FACTOR if target.current().gpu else 1
    return Limits(limits.row * scale // per_pair, limits.block * scale // per_pair, limits[2])


def _blocks_pay(route: Route, recipe: Recipe, operands: Operands) -> bool:
    if target.current().portable:  # TFLite's built-in ops lack these loops.
        return False
    limits, (queries, keys) = _limits_in_pairs(recipe, operands), _lengths(route, operands)
    if limits is None or operands.query.shape[2] == 1:
        return False
    return not (isinstance(queries, int) and isinstance(keys, int)) or queries * keys > limits.row


def _run_blocks(route: Route, recipe: Recipe, operands: Operands) -> Attended:
    limits = _limits_in_pairs(recipe, operands)
    assert limits
    known = None not in (operands.query.shape[2], operands.key.shape[2])
    # XLA fails on shapes from a branch, and unrolls a single turn.
    if known or target.current().compiled:
        return Attended(**_in_blocks((route, recipe, limits), layout.by_name(operands)))

    def in_blocks() -> Attended:
        # One graph for all layers that are alike, as the loops take long to trace.
        plan, tensors = (route, recipe, limits), layout.by_name(operands)
        return Attended(**graphs.shared(_in_blocks, plan, tensors, xla=False))

    _, queries, keys = layout.sizes_of(operands).values()
    large = queries > limits.row // larger(keys, 1)
    return loops.branch(large, in_blocks, lambda: route(recipe, operands))


def _in_blocks(plan: tuple[Route, Recipe, Limits], tensors: Tensors) -> Tensors:
    route, recipe, (_, pairs, fewest_queries) = plan
    operands = layout.operands_from(tensors)
    by_hand = not route.compiles and fields_in_use(recipe, operands) <= _DOT_GRADIENT
    return layout.by_name(attend_in_blocks(route, recipe, operands, pairs, fewest_queries, by_hand))


_MASKS = frozenset({"query_mask", "key_mask", "causal_offset"})
_WINDOW = {"window", "ordered", "centred_on_self", "centres"}
_WINDOW_AND_DROPOUT = _WINDOW | {"dropout", "seed"}
_SEGMENTS = {"query_segments", "key_segments", "key_positions"}
# What the gradient that blocks write out by hand gets right.
_DOT_GRADIENT = _MASKS | _WINDOW_AND_DROPOUT | _SEGMENTS | {"attention_mask"}
_SCORING = {"score", "parameters", "softcap", "distance_bias", "align", "gaussian"}
_BANDED = _MASKS | _WINDOW_AND_DROPOUT | _SCORING
# For the paths that cut or pad each tensor as `layout.AXES` says, and leave the rest to the core.
_BY_LAYOUT = (
    _BANDED | _SEGMENTS | {"attention_mask", "attention_bias", "return_weights", "skips_hidden"}
)
_PACKED = _BANDED - {"query_mask", "key_mask"} | _SEGMENTS | {"queries_from", "keys_from"}

PATHS = (
    Path("groups", _PACKED, lambda *x: x[2].queries_from is not None, _run_groups),
    Path("fused", _MASKS | _WINDOW | {"attention_mask"}, _fused_pays, attend_fused),
    Path("bands", _BANDED, _bands_pay, attend_in_bands),
    Path("chunks", _BY_LAYOUT, _chunks_pay, _run_chunks),
    Path("flash", _MASKS, _flash_pays, attend_flash),
    Path("blocks", _BY_LAYOUT, _blocks_pay, _run_blocks),
    Path("compiled", _BY_LAYOUT, lambda route, *_: route.compiles, attend_compiled),
)
