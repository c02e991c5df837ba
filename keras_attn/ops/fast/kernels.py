"""The backends' own flash attention: cuDNN's on JAX, and PyTorch's on a GPU or a CPU.

Both are called directly, since `keras.ops` falls back to the whole matrix without a word.
"""

import functools
from collections.abc import Callable
from typing import Any

import keras
from keras import ops

from keras_attn.ops import backend
from keras_attn.ops.tensors import Tensor, dtype_of

_AMPERE, _HOPPER = 8, 9


def has_kernel(query: Tensor) -> bool:
    """Whether there is one for this `(batch, heads, queries, width)`, on the device in use."""
    if backend.on("tensorflow") or keras.config.is_flash_attention_enabled() is False:
        return False
    dtype, width = dtype_of(query), query.shape[3]
    if backend.on("torch") and not query.is_cuda:
        return query.is_cpu
    if width % 8 or (generation := cuda_generation(query)) is None:
        return False
    if backend.on("torch"):
        return dtype in ("float32", "float16") or (dtype == "bfloat16" and generation >= _AMPERE)
    widest = 256 if generation == _HOPPER else 128
    return dtype in ("float16", "bfloat16") and generation >= _AMPERE and width <= widest


def cuda_generation(x: Tensor) -> int | None:
    """The major compute capability of the NVIDIA card that will hold `x`. None without one."""
    if backend.on("torch"):
        import torch

        return torch.cuda.get_device_capability(x.device)[0] if torch.version.cuda else None
    import jax

    # A traced tensor may end up on any of them.
    cards = [str(getattr(card, "compute_capability", "")) for card in jax.local_devices()]
    majors = [card.partition(".")[0] for card in cards]
    return min(map(int, majors)) if all(map(str.isdigit, majors)) else None


def run_kernel(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    *,
    mask: Tensor | None = None,
    key_lengths: Tensor | None = None,
    causal: bool = False,
    window: int | None = None,
) -> Tensor:
    """The context. Every query must see a key. Only JAX takes `key_lengths` and `window`."""
    if backend.on("torch"):
        return _on_torch(query, key, value, mask, causal)
    import jax

    if mask is not None:
        mask = ops.broadcast_to(
            mask, (query.shape[0], *mask.shape[1:2], query.shape[2], key.shape[2])
        )
    query, key, value = (ops.swapaxes(x, 1, 2) for x in (query, key, value))
    context = jax.nn.dot_product_attention(
        query,
        key,
        value,
        mask=mask,
        scale=1.0,
        is_causal=causal,
        key_value_seq_lengths=key_lengths,
        local_window_size=None if window is None else (window, 0),
        implementation="cudnn",
    )
    return ops.swapaxes(context, 1, 2)


def _on_torch(query: Tensor, key: Tensor, value: Tensor, mask: Any, causal: bool) -> Tensor:
    from torch.nn.functional import scaled_dot_product_attention

    # The kernel for float32 and masks on a GPU takes no grouped heads.
    if (share := query.shape[1] // key.shape[1]) > 1:
        key, value = (x.repeat_interleave(share, dim=1) for x in (key, value))
    return scaled_dot_product_attention(query, key, value, mask, is_causal=causal, scale=1.0)


def with_second_derivatives(context: Tensor, plain: Callable, *inputs: Tensor) -> Tensor:
    """The kernel's `context`. On PyTorch, a gradient that is itself recorded comes from `plain`."""
    if not (backend.on("torch") and context.requires_grad) or backend.torch_is_tracing():
        return context
    return _differentiable_twice().apply(plain, context, *inputs)


@functools.cache
def _differentiable_twice() -> Any:
    import torch

    class DifferentiableTwice(torch.autograd.Function):
        generate_vmap_rule = True

        @staticmethod
        def forward(plain: Callable, context: Tensor, *inputs: Tensor) -> Tensor:
            return context.view_as(context)

        @staticmethod
        def setup_context(ctx: Any, inputs: tuple, output: Tensor) -> None:
            ctx.plain = inputs[0]
            ctx.save_for_backward(*inputs[2:])

        @staticmethod
        def backward(ctx: Any, above: Tensor) -> tuple:
            if not torch.is_grad_enabled():
                return None, above, None, None, None
            return None, None, *torch.func.vjp(ctx.plain, *ctx.saved_tensors)[1](above)

    return DifferentiableTwice
