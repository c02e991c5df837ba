"""Rules of who sees whom, for the `pattern` of self-attention, a block or a stack.

Patterns combine with `&` and `|`. On long inputs, a layer skips the blocks that its pattern hides.
"""

import dataclasses
import functools
import inspect
import io
import math
import numbers
import operator
from collections.abc import Iterable, Sequence
from typing import Any, ClassVar, Self

import keras
import numpy as np
from keras import ops

from keras_attn.ops.tensors import Tensor

__all__ = ["Causal", "Global", "Pattern", "Prefix", "Tiles", "Window"]

Places = Sequence[Tensor]
"""The position in reading order and then, on a grid, that along each axis."""

_register = keras.saving.register_keras_serializable(package="keras_attn")
_MOST_DRAWN = 4096


class Pattern:
    """Subclass this, and define `visible`.

    To save a model that has your pattern, decorate the class with
    `@keras.saving.register_keras_serializable()`. Its constructor's arguments are saved.

    Attributes:
        along_each_axis: On a grid, `visible` is asked about each axis, and all must agree.
            Otherwise it gets the positions in reading order.

    Example:
        >>> class SameParity(keras_attn.patterns.Pattern):
        ...     def visible(self, query, key):
        ...         return query % 2 == key % 2
        >>> (SameParity() & keras_attn.patterns.Causal()).mask(3).astype(int).tolist()
        [[1, 0, 0], [0, 1, 0], [1, 0, 1]]
    """

    along_each_axis: ClassVar[bool] = False
    _arguments: dict[str, Any]

    def __new__(cls, *args: Any, **kwargs: Any) -> Self:
        pattern = super().__new__(cls)
        given = inspect.signature(cls.__init__).bind_partial(pattern, *args, **kwargs)
        object.__setattr__(pattern, "_arguments", dict(list(given.arguments.items())[1:]))
        return pattern

    def visible(self, query: Tensor, key: Tensor) -> Tensor:
        """True where a query sees a key, from integer positions that broadcast together.

        Positions count real tokens, and restart in each segment. Use operators and `keras.ops`.
        """
        raise NotImplementedError(f"`{type(self).__name__}` must define `visible(query, key)`.")

    def __and__(self, other: "Pattern") -> "Pattern":
        return Both(self, other) if isinstance(other, Pattern) else NotImplemented

    def __or__(self, other: "Pattern") -> "Pattern":
        return Either(self, other) if isinstance(other, Pattern) else NotImplemented

    def __bool__(self) -> bool:
        raise TypeError("Combine patterns with `&` and `|`, not with `and` and `or`.")

    def __repr__(self) -> str:
        shown = [f"{name}={x!r}" for name, x in self._arguments.items()]
        return f"{type(self).__name__}({', '.join(shown)})"

    def mask(self, length: int | Sequence[int]) -> np.ndarray:
        """`(steps, steps)` booleans, with a row for each query. `length` may be a grid's shape."""
        shape = [_whole("length", n) for n in np.atleast_1d(length).tolist()]
        axes = np.indices(shape, "int32").reshape(len(shape), -1)
        steps = axes.shape[1]
        places = [np.arange(steps, dtype="int32"), *(axes if len(shape) > 1 else [])]
        queries, keys = (
            [ops.convert_to_tensor(x.reshape(1, 1, *form)) for x in places]
            for form in ((-1, 1), (1, -1))
        )
        seen = ops.convert_to_numpy(self._sees(queries, keys))
        return np.broadcast_to(seen, (1, 1, steps, steps))[0, 0].copy()

    def plot(self, length: int | Sequence[int] = 64) -> Any:
        """A matplotlib figure of `mask(length)`, for up to 4,096 steps."""
        if math.prod(np.atleast_1d(length).tolist()) > _MOST_DRAWN:
            raise ValueError(f"A plot shows at most {_MOST_DRAWN} steps. Received: {length=}")
        try:
            from matplotlib.figure import Figure
        except ImportError as error:
            raise ImportError('`plot` needs matplotlib, of the "examples" extra.') from error
        figure = Figure(figsize=(4, 4), layout="constrained")
        axes, seen = figure.subplots(), self.mask(length)
        axes.imshow(seen, cmap="Blues", vmin=0, vmax=1.2)
        axes.set(xlabel="key", ylabel="query", title=f"{self!r}\nsees {seen.mean():.0%} of pairs")
        return figure

    def _repr_png_(self) -> bytes | None:
        """A notebook shows the plot, or without matplotlib the `repr`."""
        try:
            self.plot(min(max(64, 4 * (self._span or 0)), 1024)).savefig(png := io.BytesIO())
        except ImportError:
            return None
        return png.getvalue()

    def get_config(self) -> dict[str, Any]:
        """The constructor's arguments. A pattern that they would not bring back is refused."""
        kind, refusal = type(self), f"The pattern {self!r} cannot be saved"
        if keras.saving.get_registered_object(keras.saving.get_registered_name(kind)) is not kind:
            raise ValueError(
                f"{refusal}, since loading would not find its class. Decorate "
                f"`{kind.__name__}` with `@keras.saving.register_keras_serializable()`."
            )
        try:
            if any(map(inspect.isroutine, self._arguments.values())):
                raise TypeError("One of them is a function.")
            config = keras.saving.serialize_keras_object(self._arguments)
            if not np.array_equal(kind.from_config(config).mask(256), self.mask(256)):
                raise ValueError("They give another mask.")
        except (TypeError, ValueError) as error:
            raise ValueError(
                f"{refusal}, since its constructor's arguments do not bring it back. {error} "
                "Let it take all that it needs, such as a seed, as numbers, strings or arrays."
            ) from error
        return config

    @classmethod
    def from_config(cls, config: dict[str, Any]) -> Self:
        return cls(**{name: keras.saving.deserialize_keras_object(x) for name, x in config.items()})

    # What the layers ask. The built-in patterns answer more cheaply than by trying every pair.

    def _sees(self, queries: Places, keys: Places) -> Tensor:
        seen = _all(self.visible(*pair) for pair in self._pairs(queries, keys))
        if getattr(seen, "dtype", None) is None or "bool" not in str(seen.dtype):
            raise ValueError(
                f"`{type(self).__name__}.visible` must give a boolean tensor, as `key <= query` "
                f"does. Received: {getattr(seen, 'dtype', type(seen).__name__)}"
            )
        return ops.logical_and(seen, keys[0] >= 0) if seen.shape[-1] == 1 else seen

    def _reaches(self, queries: Places, keys: Places) -> Tensor:
        """True at least for the keys that any of these queries sees."""
        return ops.any(self._sees(queries, keys), axis=2, keepdims=True)

    def _pairs(self, queries: Places, keys: Places) -> list[tuple[Tensor, Tensor]]:
        pairs = list(zip(queries, keys, strict=True))
        return (pairs[1:] or pairs) if self.along_each_axis else pairs[:1]

    def _parts(self) -> list["Pattern"]:
        """Patterns that must all hold for this one to."""
        return [self]

    _radius: Any = None  # If known, no key that a query sees is further away.
    _looks_ahead: Any = None  # If known, a query sees no later key but among so many first.
    _strips: Any = (8, 0)  # The height and shift of a grid's strips, in which neighbours see alike.

    @property
    def _span(self) -> int | None:
        """The length of its largest feature, for a picture."""
        return self._radius or self._looks_ahead


class _Ranged(Pattern):
    """A built-in pattern, which knows what a range of queries may see."""

    def _within(self, lowest: Tensor, highest: Tensor, key: Tensor) -> Tensor:
        return self.visible(highest, key)

    def _reaches(self, queries: Places, keys: Places) -> Tensor:
        return _all(
            self._within(ops.min(query, 2, keepdims=True), ops.max(query, 2, keepdims=True), key)
            for query, key in self._pairs(queries, keys)
        )

    def __post_init__(self) -> None:
        for name, x in self._arguments.items():
            object.__setattr__(self, name, _whole(name, x, 0 if name == "shift" else 1))

    def __repr__(self) -> str:
        return super().__repr__().replace(f"({next(iter(self._arguments), '')}=", "(")

    def get_config(self) -> dict[str, Any]:
        return {name: getattr(self, name) for name in self._arguments}


_built_in = dataclasses.dataclass(frozen=True, repr=False)


@_register
@_built_in
class Causal(_Ranged):
    """A query sees itself and earlier keys: `k ≤ q`."""

    def visible(self, query: Tensor, key: Tensor) -> Tensor:
        return key <= query

    _looks_ahead = 0


@_register
@_built_in
class Prefix(_Ranged):
    """Causal, but all queries see the first `length` keys: `k ≤ q` or `k < length`."""

    length: int

    def visible(self, query: Tensor, key: Tensor) -> Tensor:
        return key <= ops.maximum(query, self.length - 1)

    _looks_ahead = property(lambda self: self.length)


@_register
@_built_in
class Global(_Ranged):
    """The first `count` steps see, and are seen by, every step: `q < count` or `k < count`."""

    count: int

    def visible(self, query: Tensor, key: Tensor) -> Tensor:
        return ops.logical_or(query < self.count, key < self.count)

    def _within(self, lowest: Tensor, highest: Tensor, key: Tensor) -> Tensor:
        return self.visible(lowest, key)


@_register
@_built_in
class Window(_Ranged):
    """A query sees `size` keys on each side, `dilation` apart. On a grid, a neighbourhood."""

    size: int
    dilation: int = 1
    along_each_axis = True

    def visible(self, query: Tensor, key: Tensor) -> Tensor:
        near = self._within(query, query, key)
        if self.dilation == 1:
            return near
        return ops.logical_and(near, ops.equal(query % self.dilation, key % self.dilation))

    def _within(self, lowest: Tensor, highest: Tensor, key: Tensor) -> Tensor:
        return ops.logical_and(key >= lowest - self._radius, key <= highest + self._radius)

    _radius = property(lambda self: self.size * self.dilation)


@_register
@_built_in
class Tiles(_Ranged):
    """Chunks of `size` steps, one of which begins at `shift`. On a grid, Swin's windows."""

    size: int
    shift: int = 0
    along_each_axis = True

    def visible(self, query: Tensor, key: Tensor) -> Tensor:
        return ops.equal(self._tile(query), self._tile(key))

    def _within(self, lowest: Tensor, highest: Tensor, key: Tensor) -> Tensor:
        tile = self._tile(key)
        return ops.logical_and(tile >= self._tile(lowest), tile <= self._tile(highest))

    def _tile(self, position: Tensor) -> Tensor:
        return (position + -self.shift % self.size) // self.size  # ONNX rounds towards zero.

    _radius = property(lambda self: self.size)
    _strips = property(lambda self: (self.size, self.shift))


@_built_in
class _Joined(Pattern):
    first: Pattern
    second: Pattern
    _join: ClassVar[Any]

    def visible(self, query: Tensor, key: Tensor) -> Tensor:
        return self._join(self.first.visible(query, key), self.second.visible(query, key))

    def _sees(self, queries: Places, keys: Places) -> Tensor:
        return self._join(self.first._sees(queries, keys), self.second._sees(queries, keys))

    def _reaches(self, queries: Places, keys: Places) -> Tensor:
        return self._join(self.first._reaches(queries, keys), self.second._reaches(queries, keys))

    def _bound(self, name: str) -> int | None:
        known = [x for part in (self.first, self.second) if (x := getattr(part, name)) is not None]
        if isinstance(self, Both):
            return min(known, default=None)
        return max(known) if len(known) == 2 else None

    _radius = property(lambda self: self._bound("_radius"))
    _looks_ahead = property(lambda self: self._bound("_looks_ahead"))
    _span = property(lambda self: max(self.first._span or 0, self.second._span or 0))
    _strips = property(lambda self: self.first._strips)

    def get_config(self) -> dict[str, Any]:
        return keras.saving.serialize_keras_object({"first": self.first, "second": self.second})


@_register
class Both(_Joined):
    """`first & second`."""

    _join = staticmethod(ops.logical_and)

    def _parts(self) -> list[Pattern]:
        return self.first._parts() + self.second._parts()

    def __repr__(self) -> str:
        return " & ".join(f"({x})" if isinstance(x, Either) else repr(x) for x in self._parts())


@_register
class Either(_Joined):
    """`first | second`."""

    _join = staticmethod(ops.logical_or)

    def __repr__(self) -> str:
        return f"{self.first!r} | {self.second!r}"


def _all(masks: Iterable[Tensor]) -> Tensor:
    return functools.reduce(operator.and_, masks)


def _whole(name: str, value: Any, least: int = 1) -> int:
    if isinstance(value, bool) or not isinstance(value, numbers.Integral) or value < least:
        raise ValueError(
            f"`{name}` must be an integer of at least {least}. Received: {name}={value!r}"
        )
    return int(value)
