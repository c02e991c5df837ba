"""What `keras.ops` cannot say. Few other modules name a backend."""

import contextlib
import itertools
import platform
import threading
from collections.abc import Callable, Iterator, Sequence
from typing import Any, TypeAlias, TypeVar

import keras
from keras import ops

Tensor: TypeAlias = Any
"""A tensor of the active Keras backend."""

Function = TypeVar("Function", bound=Callable)

_eager_switch = threading.RLock()


def on(name: str) -> bool:
    return keras.backend.backend() == name


def gpu_visible() -> bool:
    if on("tensorflow"):
        import tensorflow as tf

        return bool(tf.config.get_visible_devices("GPU"))
    if on("jax"):
        import jax

        return jax.default_backend() == "gpu"
    import torch

    return torch.cuda.is_available()


def has_only_cpus() -> bool:
    """Whether TensorFlow or JAX has neither a GPU nor a TPU to run on."""
    if on("jax"):
        import jax

        return jax.default_backend() == "cpu"
    import tensorflow as tf

    return not (gpu_visible() or tf.config.list_logical_devices("TPU"))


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


def is_saving() -> bool:
    """Whether the graph being traced goes into a SavedModel."""
    # TensorFlow has no public way to ask. A test pins this private one.
    from tensorflow.python.saved_model import save_context

    return save_context.in_save_context()


def is_inside_xla() -> bool:
    import tensorflow as tf

    return tf.__internal__.get_enclosing_xla_context() is not None


def keras_avoids_xla() -> bool:
    """Whether `compile(jit_compile="auto")` would leave XLA off, though there is a GPU."""
    from tensorflow.python.framework import config  # Private too, and pinned.

    return platform.system() == "Darwin" or config.is_op_determinism_enabled()


def torch_is_tracing() -> bool:
    """Whether PyTorch is recording this call, to compile or export it."""
    if not on("torch"):
        return False
    import torch

    return torch.jit.is_tracing() or torch.compiler.is_compiling()


def is_shape_only(x: Tensor) -> bool:
    """Whether PyTorch is inferring shapes, for which it would run every turn of a loop."""
    return on("torch") and x.is_meta


def has_values(x: Tensor) -> bool:
    """Whether Python can read the numbers in `x`, which while tracing it cannot."""
    if on("jax"):
        import jax

        return not isinstance(x, jax.core.Tracer)
    return not (is_tracing() or is_shape_only(x))


def asserted(condition: Tensor, message: str, x: Tensor) -> Tensor:
    """`x` in a TensorFlow graph, which fails with `message` unless `condition` holds."""
    import tensorflow as tf

    with tf.control_dependencies([tf.raw_ops.Assert(condition=condition, data=[message])]):
        return tf.identity(x)


def shape_of(x: Tensor) -> tuple[Any, ...]:
    """`ops.shape`, which in a graph takes five ops for each unknown size. This takes two in all."""
    known = tuple(x.shape)
    if None not in known or not on("tensorflow") or isinstance(x, keras.KerasTensor):
        return known
    import tensorflow as tf

    sizes = tf.raw_ops.Unpack(value=tf.raw_ops.Shape(input=x), num=len(known))
    return tuple(size if fixed is None else fixed for fixed, size in zip(known, sizes, strict=True))


def apart(x: Tensor) -> Tensor:
    """TensorFlow's `x` as a constant, which XLA must not compute inside each step that reads it.

    On a CPU, such a joined step may take one number at a time, and eight times as long.
    """
    from tensorflow.compiler.tf2xla.python import xla  # Private too, and pinned.

    return ops.stop_gradient(xla.optimization_barrier(x)[0])


def split(x: Tensor, sizes: Sequence[Any], axis: int = 0) -> list[Tensor]:
    """Parts of these sizes, which may be tensors. `ops.split` takes ten times as long to call."""
    if on("torch"):
        return list(ops.convert_to_tensor(x).split(list(sizes), axis))
    if on("jax"):
        return ops.split(x, [*itertools.accumulate(sizes[:-1])], axis)
    import tensorflow as tf

    return tf.split(x, list(sizes), axis, num=len(sizes))


def uniform(shape: Sequence[Any], seed: Tensor) -> Tensor:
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


def bernoulli(shape: Sequence[Any], probability: float, seed: Tensor) -> Tensor:
    """True with this probability, to within 2⁻¹⁶."""
    if not on("tensorflow"):
        return uniform(shape, seed) < probability
    import tensorflow as tf

    # Random bits are most of the cost of dropout, so each word serves twice.
    size = tf.reduce_prod(tf.cast(shape, "int64"))  # There may be 2³¹ scores or more.
    words = tf.random.stateless_uniform(
        [(size + 1) // 2], tf.cast(seed, "int32"), minval=None, dtype="int32"
    )
    halves = tf.reshape(tf.bitcast(words, "int16"), [-1])[:size]
    return tf.reshape(halves <= max(round(probability * 2**16), 1) - 2**15 - 1, shape)
