"""Refusals of wrong arguments. Each names the argument, what came and what would do."""

import functools
import numbers
from collections.abc import Callable, Collection
from typing import Any

import keras
from keras import ops

from keras_attn.ops import backend
from keras_attn.ops.alignment import ALIGNMENTS, HIDDEN
from keras_attn.ops.masks import all_of
from keras_attn.ops.rules import Added, Allowed
from keras_attn.ops.tensors import Shape, Tensor, dtype_of, shape_of, widen
from keras_attn.patterns import Pattern

SEQUENCE = "batch, steps, width"
STEP = "batch, width"
GRID = "batch, height, columns, width"
PLACES = SEQUENCE, GRID, "batch, depth, height, columns, width"
_WORDS_MASK = (
    ". `TimeDistributed` passes on the word mask after pooling the words. For sentences of words "
    "use `HierarchicalAttention`, or pass `mask=keras.ops.any(ids != 0, axis=-1)`."
)


def _require(holds: bool, name: str, value: Any, wanted: str) -> None:
    if not holds:
        raise ValueError(f"`{name}` must be {wanted}. Received: {name}={value!r}")


def _is_number(value: Any, kind: type = numbers.Real) -> bool:
    return isinstance(value, kind) and not isinstance(value, bool)


def size(name: str, value: Any) -> int:
    whole = _is_number(value, numbers.Integral)
    _require(whole and value >= 1, name, value, "an integer of at least 1")
    return int(value)


def optional_size(name: str, value: Any) -> int | None:
    return None if value is None else size(name, value)


def non_negative(name: str, value: Any, below: float = float("inf")) -> float:
    _require(_is_number(value) and 0 <= value < below, name, value, f"a number in [0, {below})")
    return float(value)


def positive(name: str, value: Any) -> float:
    _require(_is_number(value) and value > 0, name, value, "a number above 0")
    return float(value)


def optional_positive(name: str, value: Any) -> float | None:
    return None if value is None else positive(name, value)


def rate(name: str, value: Any) -> float:
    return non_negative(name, value, below=1)


def seed(value: Any) -> int | None:
    _require(isinstance(value, numbers.Integral | None), "seed", value, "an integer or None")
    return None if value is None else int(value)


def option(name: str, value: Any, choices: Collection[Any]) -> Any:
    _require(value in list(choices), name, value, f"one of {', '.join(map(repr, choices))}")
    return value


def flag(name: str, value: Any) -> bool:
    return bool(option(name, value, (True, False)))


def pattern(value: Any) -> Pattern | None:
    wanted = "a `Pattern`, such as `keras_attn.patterns.Window(64)`. Only a stack takes a list"
    _require(isinstance(value, Pattern | None), "pattern", value, wanted)
    try:
        hash(value)
    except TypeError:
        _require(False, "pattern", value, "hashable. For a dataclass, pass `frozen=True`")
    return value


def divides(name: str, value: int, what: str, total: int, otherwise: str = "") -> None:
    if total % value:
        raise ValueError(
            f"`{name}` must divide {what}, {total}{otherwise}. Received: {name}={value}"
        )


def not_ragged(name: str, x: Any) -> None:
    if getattr(x, "ragged", False) or hasattr(x, "row_splits"):
        raise ValueError(
            f"`{name}` is a ragged tensor. Pad it with `{name}.to_tensor()` and pass a mask of "
            "the real steps, or let `Embedding(mask_zero=True)` make the mask."
        )


def no_list(name: str, is_list: bool) -> None:
    """An input, or its shape, is not the list that Keras's `Attention` takes."""
    if is_list:
        raise ValueError(
            f"{name} must be one tensor, not a list. Pass tensors as separate arguments: "
            "`layer(query, value)`, not `layer([query, value])`."
        )


def layout(name: str, shape: Shape, *layouts: str) -> int:
    """The known width of a shape in one of `layouts`, by default that of a sequence or a grid."""
    shape, layouts = tuple(shape), layouts or PLACES
    no_list(f"`{name}`", any(isinstance(n, list | tuple) for n in shape))
    if len(shape) not in [axes.count(",") + 1 for axes in layouts] or shape[-1] is None:
        wanted = " or ".join(f"({axes})" for axes in layouts)
        raise ValueError(
            f"`{name}` must have shape {wanted}, with a known width. Received: shape {shape}"
        )
    return shape[-1]


def tensor(name: str, x: Tensor, width: int, *layouts: str) -> None:
    not_ragged(name, x)
    if layout(name, x.shape, *layouts) != width:
        raise ValueError(
            f"`{name}` must have width {width}, which the layer was built for. "
            f"Received: shape {tuple(x.shape)}"
        )


def fits(shape: Shape, wanted: Shape) -> bool:
    """Whether two shapes agree wherever both are known."""
    return len(shape) == len(wanted) and all(
        not (isinstance(a, int) and isinstance(b, int)) or a == b
        for a, b in zip(shape, wanted, strict=True)
    )


def same_axes(name: str, shape: Shape, other: str, other_shape: Shape, axes: str) -> None:
    if not fits(tuple(shape), tuple(other_shape)):
        raise ValueError(
            f"`{name}` and `{other}` must agree in {axes}. "
            f"Received: {tuple(shape)} for `{name}` and {tuple(other_shape)} for `{other}`"
        )


def same_batch(**pair: Tensor) -> None:
    (name, x), (other, y) = pair.items()
    same_axes(name, x.shape[:1], other, y.shape[:1], "batch size")


def _boolean(name: str, mask: Any) -> Tensor:
    not_ragged(name, mask)
    if not hasattr(mask, "dtype"):
        raise ValueError(f"`{name}` must be a boolean tensor or array, not {_dtype(mask)}.")
    if "float" in dtype_of(mask):
        raise ValueError(
            f"`{name}` must be boolean or integer, True where to attend, but is floating-point "
            f"({dtype_of(mask)}). For ones and zeros pass `{name} > 0`; for an additive "
            f"0 / -1e9 mask pass `{name} == 0`. Numbers to add to the scores are `attention_bias`."
        )
    return ops.cast(ops.convert_to_tensor(mask), "bool")


def padding_mask(name: str, mask: Any, x: Tensor) -> Tensor | None:
    return None if mask is None else _one_for_each_vector(name, _boolean(name, mask), x)


def _one_for_each_vector(name: str, mask: Tensor, x: Tensor) -> Tensor:
    wanted, received = tuple(x.shape)[:-1], tuple(mask.shape)
    if not fits(received, wanted):
        of_words = len(received) == 3 and fits(received[:2], wanted)
        raise ValueError(
            f"`{name}` must have shape {wanted}, one entry for each vector of an input of shape "
            f"{tuple(x.shape)}. Received: shape {received}" + _WORDS_MASK * of_words
        )
    if backend.is_tracing() and None in (*wanted, *received):
        # A size of 1 would broadcast when the graph runs. This fails instead, under this name.
        with keras.name_scope(f"{name}_must_have_one_entry_for_each_step"):
            return ops.reshape(mask, shape_of(x)[:-1])
    return mask


def segment_ids(ids: Any, x: Tensor) -> Tensor | None:
    if ids is None:
        return None
    not_ragged("segment_ids", ids)
    if not _dtype(ids).startswith(("int", "uint")):
        raise ValueError(
            "`segment_ids` must be an integer tensor or NumPy array, with one id for all the steps "
            f"of a text. Received: {_dtype(ids)}"
        )
    return _one_for_each_vector("segment_ids", ops.cast(ops.convert_to_tensor(ids), "int32"), x)


def given_rules(mask: Any, bias: Any, wanted: Shape, one_step: bool = False) -> list[Any]:
    """`attention_mask` and `attention_bias` as rules. If there is any, the first is `Allowed`."""
    if mask is not None:
        mask = _over_pairs("attention_mask", _boolean("attention_mask", mask), wanted, one_step)
    if bias is not None:
        if not _dtype(bias).startswith(("float", "bfloat")):
            raise ValueError(
                "`attention_bias` must be a floating-point tensor or NumPy array, to add to the "
                f"scores. Pass booleans as `attention_mask`. Received: {_dtype(bias)}"
            )
        bias = _over_pairs("attention_bias", widen(ops.convert_to_tensor(bias)), wanted, one_step)
        # The lowest float, which some write for -inf, would leave a key below even the padding.
        mask = all_of(mask, ops.logical_not(bias <= HIDDEN / 2))
    return [kind(x) for kind, x in ((Allowed, mask), (Added, bias)) if x is not None]


def _dtype(x: Any) -> str:
    return dtype_of(x) if hasattr(x, "dtype") else f"a {type(x).__name__}"


def _over_pairs(name: str, x: Tensor, wanted: Shape, one_step: bool) -> Tensor:
    received = tuple(x.shape)
    if one_step and len(received) == 2:
        x = ops.expand_dims(x, 1)
    if len(x.shape) == 3:
        x = ops.expand_dims(x, 1)
    shape = tuple(x.shape)
    if not fits((*(None if n == 1 else n for n in shape[:-1]), *shape[-1:]), wanted):
        batch, _, queries, keys = wanted
        it = name.removeprefix("attention_")
        raise ValueError(
            f"`{name}` must have shape (batch, queries, keys) = {(batch, queries, keys)} "
            f"or (batch, heads, queries, keys) = {wanted}; all axes but the last may be 1. Write "
            f"one (queries, keys) {it} for every row as `{it}[None]`, and a (batch, keys) {it} as "
            f"`{it}[:, None]`. Received: shape {received}"
        )
    return x


def position(name: str, value: Any, x: Tensor | None = None) -> Any:
    """An index of 0 or more: one for the whole batch or, given `x`, one for each of its rows."""
    if isinstance(value, numbers.Integral):
        valid = int(value) >= 0
    elif valid := _dtype(value).startswith(("int", "uint")):
        shape = tuple(value.shape)
        valid = not shape or (x is not None and fits(shape, tuple(x.shape)[:1]))
    shapes = "()" if x is None else "() or (batch,)"
    _require(valid, name, value, f"an integer of at least 0, or integers of shape {shapes}")
    return value


DENSE_DEFAULTS: dict[str, Any] = {
    "use_bias": True,
    "kernel_initializer": "glorot_uniform",
    "bias_initializer": "zeros",
    **dict.fromkeys(("kernel_regularizer", "bias_regularizer", "kernel_constraint")),
    **dict.fromkeys(("bias_constraint", "lora_rank", "lora_alpha")),
}
"""What every layer takes as `keras.layers.Dense` does."""


def _initializer(name: str, value: Any) -> Any:
    """The default stays a name: making it would draw a seed, and change every seeded model."""
    is_default = isinstance(value, str) and value == DENSE_DEFAULTS[name]
    return value if is_default else keras.initializers.get(value)


_NAMES: dict[Callable, str] = {
    size: """num_layers num_heads ff_dim groups hops episodes ratio kernel_size count
        max_distance""",
    optional_size: """units key_dim value_dim output_dim num_key_value_heads window
        rotary_dim max_length buckets axes lora_rank""",
    flag: """use_bias use_gate gate gated qk_norm rotary norm_first causal cross_attention
        return_state learned bidirectional""",
    rate: "dropout attention_dropout drop_path",
    positive: "epsilon rotary_base",
    optional_positive: "scale softcap layer_scale lora_alpha",
    non_negative: "penalty coverage_penalty",
    functools.partial(option, choices=ALIGNMENTS): "alignment",
    functools.partial(option, choices=("auto", True, False)): "jit_compile",
    functools.partial(option, choices=("layer", "rms")): "normalization",
    lambda _, value: seed(value): "seed",
    _initializer: "kernel_initializer bias_initializer",
    lambda _, value: keras.regularizers.get(value): "kernel_regularizer bias_regularizer",
    lambda _, value: keras.constraints.get(value): "kernel_constraint bias_constraint",
}
CHECKS = {name: check for check, names in _NAMES.items() for name in names.split()}
"""An option means the same in every layer. `check(name, value)` gives the value to keep."""
