"""Padding, cutting and naming all of the core's tensors alike, by the letters of their axes."""

import dataclasses
from collections.abc import Callable
from typing import Any

from keras import ops

from keras_attn.ops.attention import Attended, Operands
from keras_attn.ops.masks import mask_or_ones
from keras_attn.ops.rules import KEY_RUN, Rule
from keras_attn.ops.sizes import Size, pad_axis
from keras_attn.ops.tensors import Tensor, Tensors, shape_of

Sizes = dict[str, Size]

# As in `rules.tensor`, with g for the groups of heads.
OPERANDS = {"query": "bhq.", "key": "bgk.", "value": "bgk."}
RESULTS = {"context": "bhq.", "weights": "bhqk", "active": "bhq", "statistics": "bhq."}


@dataclasses.dataclass(frozen=True)
class Slot:
    """Stands for a tensor in a form: operands that hold no tensor, and so can key a cache."""

    name: str
    axes: str


def sizes_of(operands: Operands) -> Sizes:
    """The batch size and both lengths, under their letters."""
    batch, _, queries, _ = shape_of(operands.query)
    return {"b": batch, "q": queries, "k": shape_of(operands.key)[2]}


def axes_of(rule: Rule) -> dict[str, str]:
    """The letters of each field that holds tensors."""
    return {x.name: x.metadata["axes"] for x in dataclasses.fields(rule) if "axes" in x.metadata}


def each(operands: Operands, change: Callable[[Any, str], Any]) -> Operands:
    """The operands with `change(tensor, axes)` in place of each tensor."""

    def changed(x: Any, axes: str) -> Any:
        if isinstance(x, tuple):
            return tuple(change(part, axes) for part in x)
        return None if x is None else change(x, axes)

    def changed_rule(rule: Rule) -> Rule:
        fields = {name: changed(getattr(rule, name), axes) for name, axes in axes_of(rule).items()}
        return dataclasses.replace(rule, **fields)

    query, key, value = map(change, operands[:3], OPERANDS.values())
    rules = tuple(map(changed_rule, operands.rules))
    return Operands(
        query, key, value, changed(operands.parameters, ""), rules, changed(operands.seed, "")
    )


def take_apart(operands: Operands) -> tuple[Operands, Tensors]:
    """The form and its tensors by name, which is what loops and traced functions take."""
    tensors: Tensors = {}

    def keep(x: Tensor, axes: str) -> Slot:
        number = len(tensors)
        name = [*OPERANDS][number] if number < 3 else f"tensor_{number}"
        tensors[name] = ops.convert_to_tensor(x)
        return Slot(name, axes)

    return each(operands, keep), tensors


def put_together(form: Operands, tensors: Tensors) -> Operands:
    return each(form, lambda slot, _: tensors[slot.name])


def slots_of(form: Operands) -> dict[str, str]:
    """The axes of each tensor of a form."""
    found: dict[str, str] = {}
    each(form, lambda slot, axes: found.setdefault(slot.name, axes))
    return found


def by_name(attended: Attended) -> Tensors:
    """The results that are present."""
    return {name: x for name, x in attended._asdict().items() if x is not None}


def own_axes(x: Tensor, axes: str) -> str:
    """`axes`, with "." for those along which `x` is broadcast."""
    return "".join("." if n == 1 and a != "k" else a for a, n in zip(axes, x.shape, strict=False))


def spread(x: Tensor, axes: str, sizes: Sizes) -> Tensor:
    """A tensor of pairs at its full sizes, as one unknown when tracing may turn out to be 1."""
    if not {"q", "k"} <= set(axes):
        return x
    shape = zip(own_axes(x, axes), shape_of(x), strict=True)
    return ops.broadcast_to(x, [sizes.get(axis, size) for axis, size in shape])


def padded(operands: Operands, wanted: Sizes) -> Operands:
    """The operands with zeros appended up to these sizes. The keys that are added are hidden."""
    sizes = sizes_of(operands)
    wanted = {a: n for a, n in wanted.items() if not (isinstance(n, int) and n == sizes[a])}
    if "k" in wanted:
        operands = operands.with_key_mask(mask_or_ones(operands.padding.keys, operands.key, 2))

    def pad(x: Tensor, axes: str) -> Tensor:
        x = spread(x, axes, sizes)
        for number, axis in enumerate(own_axes(x, axes)):
            x = pad_axis(x, number, wanted[axis]) if axis in wanted else x
        return x

    return each(operands, pad)


def trim(x: Tensor, axes: str, sizes: Sizes) -> Tensor:
    ends = [sizes.get(axis) for axis in axes]
    return x if all(end is None for end in ends) else x[tuple(map(slice, ends))]


class Lines:
    """Tensors as tables of lines, so that any block of one is a single gather, and its gradient a
    single scatter. A line along the keys holds `KEY_RUN` of them.

    Args:
        letters: The axes along which blocks are cut.
    """

    def __init__(self, form: Operands, tensors: Tensors, letters: str) -> None:
        self.tables = dict(tensors)
        self._leading: dict[str, list[tuple[str, Size]]] = {}
        for name, axes in slots_of(form).items():
            axes, shape = own_axes(tensors[name], axes), shape_of(tensors[name])
            if count := max((i + 1 for i, axis in enumerate(axes) if axis in letters), default=0):
                *leading, (last, size) = zip(axes, shape[:count], strict=False)
                run = [KEY_RUN] if last == "k" else []
                self._leading[name] = [*leading, (last, size // KEY_RUN if run else size)]
                self.tables[name] = ops.reshape(tensors[name], (-1, *run, *shape[count:]))

    def places(self, chosen: Tensors) -> Tensors:
        """The lines of each table, from the indices that are chosen along each axis."""
        found: Tensors = {}
        for name, leading in self._leading.items():
            for axis, size in leading:
                own = chosen[axis] if axis in chosen else ops.arange(size, dtype="int32")
                found[name] = (
                    ops.expand_dims(found[name] * size, -1) + own if name in found else own
                )
        return found

    def block(self, parts: Tensors) -> Tensors:
        """The tensors of a block, from the lines that were gathered."""
        block = dict(parts)
        for name, leading in self._leading.items():
            if leading[-1][0] == "k" and name in parts:
                shape, at = shape_of(parts[name]), len(leading) - 1
                merged = (*shape[:at], shape[at] * shape[at + 1], *shape[at + 2 :])
                block[name] = ops.reshape(parts[name], merged)
        return block
