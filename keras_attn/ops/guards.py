"""Refusing what only the values of a tensor show."""

from keras import ops

from keras_attn.ops import backend, target
from keras_attn.ops.tensors import Tensor, dtype_of


def refuse_where(wrong: Tensor, x: Tensor, message: str) -> Tensor:
    """`x`, unless any of `wrong` is True: then an error, or NaN there if the runtime has none.

    XLA, TFLite and ONNX cannot raise one. `wrong` broadcasts to `x`.
    """
    wrong, where = ops.convert_to_tensor(wrong), target.current()
    if backend.has_values(wrong):
        if ops.any(wrong):
            raise ValueError(message)
        return x
    if where.tracing and not where.compiled and where.export in (None, "server"):
        return backend.asserted(ops.logical_not(ops.any(wrong)), message, x)
    # Not `where`, which tf2onnx turns into products that keep the NaN.
    return x + ops.sqrt(-ops.cast(wrong, dtype_of(x)))
