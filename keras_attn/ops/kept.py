"""Tensors that a loop of TensorFlow's holds for its gradient, which computes all else again."""

import contextlib
import contextvars
from collections.abc import Callable, Iterator

from keras_attn.ops.backend import Tensor, current_graph

_keeper: contextvars.ContextVar[Callable | None] = contextvars.ContextVar("keeper", default=None)


def keep(x: Tensor) -> Tensor:
    """Mark a tensor that costs more to compute again than to hold."""
    keeper = _keeper.get()
    return x if keeper is None else keeper(x)


def is_keeping() -> bool:
    return _keeper.get() is not None


@contextlib.contextmanager
def kept_by(keeper: Callable) -> Iterator[None]:
    graph = current_graph()  # What an inner loop computes cannot leave it.
    token = _keeper.set(lambda x: keeper(x) if current_graph() is graph else x)
    try:
        yield
    finally:
        _keeper.reset(token)
