"""Where the code that is running, or being traced, will run. Every choice of a way reads this."""

import contextlib
import contextvars
import inspect
from collections.abc import Iterator
from typing import Any, Literal, NamedTuple

from keras_attn.ops import backend

# Nothing but the callers shows an export to ONNX. The tests of such exports pin both names.
_ONNX_CONVERTERS = ("keras.src.export.onnx", "tf2onnx")


class Target(NamedTuple):
    """Where a call runs.

    Attributes:
        gpu: Choose for a GPU. An export is for a CPU, whatever machine makes it.
        tracing: TensorFlow is building a graph.
        compiled: XLA compiles that graph, so no shape may depend on a value.
        export: What the graph is for: a stock "server", an "xla server", "onnx", or "any"
            runtime, as in Keras's own export.
        longest: What lengths unknown when tracing are taken to be at most. That spares tracing
            a path that would never run. Longer inputs still give the right result.
        by_length: The rows are of like length, so there is too little padding to skip.
    """

    gpu: bool = False
    tracing: bool = False
    compiled: bool = False
    export: Literal["server", "xla server", "onnx", "any"] | None = None
    longest: int | None = None
    by_length: bool = False

    @property
    def portable(self) -> bool:
        """Whether the graph may go to TFLite or ONNX, which have few ops."""
        return self.export in ("onnx", "any")

    @property
    def can_compile(self) -> bool:
        """Whether compiling with XLA adds anything: not off TensorFlow, nor in compiled code."""
        return backend.on("tensorflow") and not self.compiled

    @property
    def is_xla_on_gpu(self) -> bool:
        """Whether XLA joins the steps of a softmax, so that only what lies between takes memory."""
        return self.gpu and (self.compiled or backend.on("jax"))

    def frees_shapes(self, x: Any) -> bool:
        """Whether a shape may depend on the values of `x`."""
        if self.export not in (None, "xla server") and None not in tuple(x.shape):
            return False  # TFLite's loops need sizes to stay fixed.
        return not x.is_meta if backend.on("torch") else self.can_compile

    def suits_ragged_work(self, x: Any) -> bool:
        """Whether such shapes are also cheap here."""
        elsewhere = self.gpu or self.portable or self.export == "xla server"
        return not elsewhere and self.frees_shapes(x) and not backend.torch_is_tracing()


# The target of the enclosing call, and the graph in which that began.
_enclosing: contextvars.ContextVar[tuple[Target, Any] | None] = contextvars.ContextVar(
    "target", default=None
)


def current() -> Target:
    """The enclosing call's target, or outside any call one that is worked out now."""
    graph, (known, began_in) = backend.current_graph(), _enclosing.get() or (None, None)
    if known and graph is began_in:
        return known
    known = known or Target(gpu=backend.gpu_visible())
    if graph is None:
        return known._replace(tracing=False, compiled=False)
    if not (known.export or known.tracing):
        export = "onnx" if _is_for_onnx() else "any" if backend.is_saving() else None
        known = known._replace(export=export, gpu=known.gpu and not export)  # type: ignore[arg-type]
    return known._replace(tracing=True, compiled=backend.is_inside_xla())


@contextlib.contextmanager
def resolved(**facts: Any) -> Iterator[None]:
    """Work the target out once for the whole block. `facts` are fields that the caller knows."""
    target = current()._replace(**facts)
    target = target._replace(gpu=False) if target.export else target
    token = _enclosing.set((target, backend.current_graph()))
    try:
        yield
    finally:
        _enclosing.reset(token)


def _is_for_onnx() -> bool:
    frame = inspect.currentframe()
    while frame and not frame.f_globals.get("__name__", "").startswith(_ONNX_CONVERTERS):
        frame = frame.f_back
    return frame is not None
