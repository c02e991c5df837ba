"""What `keras.ops` cannot say. Only this, `loops`, `recurrence` and `kernels` name a backend."""

import contextlib
import contextvars
import functools
import itertools
import threading
from collections.abc import Callable, Iterator, Sequence
from typing import Any, TypeVar

import keras
from keras import ops

from keras_attn.ops.onnx import is_exporting_to_onnx
from keras_attn.ops.tensors import Shape, Tensor, Tensors, dtype_of

Signature = tuple[tuple[str, Shape, str], ...]
"""The name, shape and dtype of each argument of a compiled function."""
Function = TypeVar("Function", bound=Callable)

_eager_switch = threading.RLock()
_server_xla: contextvars.ContextVar[bool | None] = contextvars.ContextVar("xla", default=None)


def on(name: str) -> bool:
    """Whether Keras runs on the backend of this name."""
    return keras.backend.backend() == name


def gpu_visible() -> bool:
    """Whether the backend can place work on a GPU."""
    if on("tensorflow"):
        import tensorflow as tf

        return bool(tf.config.get_visible_devices("GPU"))
    if on("jax"):
        import jax

        return jax.default_backend() == "gpu"
    import torch

    return torch.cuda.is_available()


def runs_on_gpu() -> bool:
    """Whether to choose for a GPU. An export is for a CPU, whatever machine makes it."""
    return gpu_visible() and not (is_exporting() or server_has_xla())


def is_tracing() -> bool:
    """Whether TensorFlow is building a graph."""
    if not on("tensorflow"):
        return False
    import tensorflow as tf

    return not tf.executing_eagerly()


@contextlib.contextmanager
def functions_run_eagerly() -> Iterator[None]:
    """Run each `tf.function` as plain Python. The switch is process-wide, so threads take turns."""
    if not on("tensorflow"):
        yield
        return
    import tensorflow as tf

    with _eager_switch:
        before = tf.config.functions_run_eagerly()
        tf.config.run_functions_eagerly(True)
        try:
            yield
        finally:
            tf.config.run_functions_eagerly(before)


def without_autograph(function: Function) -> Function:
    """Keep AutoGraph out of a method that users call in a `tf.function`. It would only warn."""
    if not on("tensorflow"):
        return function
    import tensorflow as tf

    return tf.autograph.experimental.do_not_convert(function)


def current_graph() -> Any:
    """The graph that TensorFlow is building, or None."""
    if not is_tracing():
        return None
    import tensorflow as tf

    return tf.compat.v1.get_default_graph()


@contextlib.contextmanager
def for_server(*, xla: bool) -> Iterator[None]:
    """Inside the block, graphs are traced for a server that has XLA, or for one that lacks it."""
    token = _server_xla.set(xla)
    try:
        yield
    finally:
        _server_xla.reset(token)


def server_has_xla() -> bool | None:
    """What the enclosing `for_server` was told. None outside one."""
    return _server_xla.get()


def is_exporting() -> bool:
    """Whether the graph being traced goes into a file whose runtime may lack XLA."""
    if not on("tensorflow") or server_has_xla():
        return False
    # TensorFlow has no public way to ask. A test pins this private one.
    from tensorflow.python.saved_model import save_context

    return save_context.in_save_context() or is_exporting_to_onnx()


def is_exporting_for_any_runtime() -> bool:
    """Whether this is Keras's own export, which may be for TFLite or ONNX and their few ops."""
    return is_exporting() and server_has_xla() is None


def can_compile() -> bool:
    """Whether compiling with XLA adds anything: not off TensorFlow, nor inside compiled code."""
    if not on("tensorflow"):
        return False
    import tensorflow as tf

    return tf.__internal__.get_enclosing_xla_context() is None


def is_shape_only(x: Tensor) -> bool:
    """Whether PyTorch is inferring shapes, for which it would run every turn of a loop."""
    return on("torch") and x.is_meta


def has_values(x: Tensor) -> bool:
    """Whether Python can read the numbers in `x`, which while tracing it cannot."""
    if on("jax"):
        import jax

        return not isinstance(x, jax.core.Tracer)
    return not (is_tracing() or is_shape_only(x))


def has_fixed_shapes() -> bool:
    """Whether this is inside code that XLA compiles, where a loop's tensors cannot grow."""
    return is_tracing() and not can_compile()


def allows_data_dependent_shapes(x: Tensor) -> bool:
    """Whether a shape may depend on the values of `x`. Under XLA it may not."""
    if is_exporting() and None not in tuple(x.shape):  # TFLite's loops need sizes to stay fixed.
        return False
    return not x.is_meta if on("torch") else can_compile()


def suits_ragged_work(x: Tensor) -> bool:
    """Whether shapes that follow from the values of `x` are both allowed here and cheap."""
    if runs_on_gpu() or server_has_xla() or not allows_data_dependent_shapes(x):
        return False
    if on("torch"):
        import torch

        return not (torch.jit.is_tracing() or torch.compiler.is_compiling())
    return not is_exporting_for_any_runtime()


def traced_once(function: Callable, settings: Any, tensors: Tensors) -> Tensors:
    """`function(settings, tensors)`. In a graph, all calls that are alike share one trace."""
    if not is_tracing():
        return function(settings, tensors)
    return run_shared(function, settings, tensors, xla=False)


def run_shared(function: Callable, settings: Any, tensors: Tensors, *, xla: bool) -> Tensors:
    """Call the `shared_graph` that takes just what is known of these tensors."""
    signature = tuple((name, tuple(x.shape), dtype_of(x)) for name, x in tensors.items())
    return shared_graph(function, settings, signature, xla=xla)(tensors)


@functools.cache
def shared_graph(function: Callable, settings: Any, signature: Signature, *, xla: bool) -> Callable:
    """Trace `function(settings, tensors)`, to be called with the dict of tensors alone.

    Cached, so that layers with equal settings share their graphs and compilations.
    """
    import tensorflow as tf

    # Closures would share one code object, which TensorFlow takes for needless retracing.
    bound: Any = functools.partial(function, settings)
    bound.__name__ = "attention_core"
    specs = {name: tf.TensorSpec(shape, dtype) for name, shape, dtype in signature}
    options = {"jit_compile": True} if xla else {"experimental_attributes": {"_noinline": True}}
    return tf.function(bound, input_signature=[specs], autograph=False, **options)


def split(x: Tensor, sizes: Sequence[Any], axis: int = 0) -> list[Tensor]:
    """Parts of these sizes, which may be tensors. `ops.split` takes ten times as long to call."""
    if on("torch"):
        return list(ops.convert_to_tensor(x).split(list(sizes), axis))
    if on("jax"):
        return ops.split(x, [*itertools.accumulate(sizes[:-1])], axis)
    import tensorflow as tf

    return tf.split(x, list(sizes), axis, num=len(sizes))


def uniform(shape: Shape, seed: Tensor) -> Tensor:
    """Float32 noise in [0, 1) from a `SeedGenerator.next()`, which `keras.random` refuses."""
    if on("tensorflow"):
        import tensorflow as tf

        return tf.random.stateless_uniform(shape, tf.cast(seed, "int32"))
    if on("jax"):
        import jax

        return jax.random.uniform(seed, shape)
    import torch

    if seed.is_meta:  # Keras is only inferring shapes.
        return ops.zeros(shape, "float32")
    first, second = (int(part) for part in seed)
    generator = torch.Generator(seed.device).manual_seed(hash((first, second)))
    return torch.rand(shape, generator=generator, device=seed.device)


def bernoulli(shape: Shape, probability: float, seed: Tensor) -> Tensor:
    """True with this probability, to within 2⁻¹⁶."""
    if not on("tensorflow"):
        return uniform(shape, seed) < probability
    import tensorflow as tf

    # Random bits are most of the cost of dropout, so each word serves twice.
    size = tf.reduce_prod(shape)
    words = tf.random.stateless_uniform(
        [(size + 1) // 2], tf.cast(seed, "int32"), minval=None, dtype="int32"
    )
    halves = tf.reshape(tf.bitcast(words, "int16"), [-1])[:size]
    return tf.reshape(halves <= max(round(probability * 2**16), 1) - 2**15 - 1, shape)
