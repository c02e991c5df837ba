"""The backends' own kernels against the whole matrix. JAX is told that it has a GPU."""

import functools
from unittest import mock

import keras
import numpy as np
import pytest
from harness import arrays, assert_all_close, bits, built, normal

import keras_attn as ka
from keras_attn.ops.fast import kernels, paths
from keras_attn.testing.backends import differentiate

BACKEND = keras.backend.backend()
pytestmark = pytest.mark.skipif(BACKEND == "tensorflow", reason="TensorFlow has no such kernel")
on_jax = pytest.mark.skipif(BACKEND != "jax", reason="about cuDNN")
on_torch = pytest.mark.skipif(BACKEND != "torch", reason="about PyTorch")
DTYPE, TOLERANCE = ("mixed_float16", 0.02) if BACKEND == "jax" else ("float32", 1e-4)
MASK = bits("111111", "010110", "000000", "001111")
PAIRS = np.random.default_rng(0).random((4, 6, 6)) < 0.6
CAUSAL = {"use_causal_mask": True}


@pytest.fixture
def calls(monkeypatch):
    """What the kernel is given. cuDNN's own checks run, and XLA then stands in for it."""
    found = []
    if BACKEND == "torch":
        from torch.nn import attention, functional

        real = functional.scaled_dot_product_attention

        def kernel(query, key, value, mask, **options):
            found.append({"mask": mask})
            with attention.sdpa_kernel(attention.SDPBackend.FLASH_ATTENTION):
                return real(query, key, value, mask, **options)

        monkeypatch.setattr(functional, "scaled_dot_product_attention", kernel)
        return found
    import jax
    from jax._src.cudnn import fused_attention_stablehlo as cudnn

    real = jax.nn.dot_product_attention

    def kernel(*tensors, **options):
        found.append(options)
        jax.eval_shape(jax.grad(lambda x: real(*x, **options).astype("float32").sum()), tensors)
        wide = (x.astype("float32") for x in tensors)
        return real(*wide, **options | {"implementation": "xla"}).astype(tensors[0].dtype)

    monkeypatch.setattr(cudnn, "check_cudnn_version", lambda: 91000)
    monkeypatch.setattr(kernels, "cuda_generation", lambda _: 8)
    monkeypatch.setattr(jax.nn, "dot_product_attention", kernel)
    return found


@pytest.fixture
def long(monkeypatch):
    monkeypatch.setattr(paths, "LIMITS", dict.fromkeys(paths.LIMITS, paths.Limits(8, 48, 2)))


def attention(width=8, dtype=DTYPE, **options):
    layer = ka.MultiHeadSelfAttention(4, width, num_key_value_heads=2, dtype=dtype, **options)
    return built(layer, normal(1, 1, 3))


def assert_as_plain(layer, **arguments):
    x = normal(4, 6, 3)
    if "mask" in arguments:
        x[~MASK] = np.nan
    run = functools.partial(differentiate, lambda x: [layer(*x, **arguments)], [x], [])
    with mock.patch.object(paths, "PATHS", ()):
        expected = run()
    assert_all_close(run(), expected, TOLERANCE)


def trace(layer, steps=6, **arguments):
    import jax

    jax.eval_shape(lambda x: layer(x, **arguments), normal(4, steps, 3))


@pytest.mark.usefixtures("long")
@pytest.mark.parametrize("arguments", [{}, CAUSAL, {"mask": MASK}, {"mask": MASK, **CAUSAL}])
def test_padding_anywhere_and_a_causal_mask_need_no_mask_of_pairs(arguments, calls):
    assert_as_plain(attention(), **arguments)
    ((mask,),) = [[call["mask"]] for call in calls]
    assert mask is None or (BACKEND == "torch" and mask.shape == (4, 1, 1, 6))


def test_a_mask_of_pairs_goes_to_the_kernel_only_at_short_lengths(calls, request, paths_taken):
    assert_as_plain(attention(), mask=MASK, attention_mask=PAIRS, **CAUSAL)
    request.getfixturevalue("long")
    assert_as_plain(attention(), attention_mask=PAIRS)
    assert (len(calls), paths_taken) == (1, ["fused", "blocks"])


@on_jax
def test_a_causal_window_counts_real_steps(calls):
    assert_as_plain(attention(window=2), mask=MASK, **CAUSAL)
    assert [call["local_window_size"] for call in calls] == [(2, 0)]


@on_jax
@pytest.mark.usefixtures("long")
@pytest.mark.parametrize(
    ("generation", "options", "path"),
    [
        (7, {}, "blocks"),  # A T4.
        (None, {}, "blocks"),
        (8, {"width": 12}, "blocks"),
        (8, {"width": 136}, "blocks"),
        (9, {"dtype": "float32"}, "blocks"),
        (8, {"value_dim": 16}, "blocks"),
        (8, {"width": 128, "dtype": "mixed_bfloat16"}, "fused"),
    ],
)
def test_where_cudnn_cannot_run_long_inputs_go_in_blocks(
    generation, options, path, calls, paths_taken, monkeypatch
):
    monkeypatch.setattr(kernels, "cuda_generation", lambda _: generation)
    trace(attention(**options), **CAUSAL)
    assert paths_taken == [path]


@on_jax
def test_what_cudnn_would_get_wrong_is_kept_from_it(calls):
    trace(attention(window=2))
    trace(attention(), steps=5, attention_mask=PAIRS[:, :5, :5])
    trace(ka.LocalAttention(2, "dot", dtype=DTYPE), **CAUSAL)
    assert calls == []


@on_jax
@pytest.mark.usefixtures("long")
def test_without_cudnn_the_other_paths_take_over(paths_taken, monkeypatch):
    monkeypatch.setattr(kernels, "cuda_generation", lambda _: 8)
    assert_as_plain(attention(), **CAUSAL)
    assert paths_taken == ["fused", "blocks"]


def test_keras_s_switch_turns_the_kernel_off(calls):
    keras.config.disable_flash_attention()
    try:
        attention()(normal(1, 2, 3))
    finally:
        keras.config.enable_flash_attention()
    assert calls == []


@on_torch
def test_the_gradient_can_be_differentiated_again(calls):
    import torch

    def second():
        x = torch.tensor(normal(4, 6, 3), requires_grad=True)
        y = ka.LuongAttention("dot")(x, x, value_mask=MASK)  # One tensor in all three parts.
        (slope,) = torch.autograd.grad(y.sin().sum(), x, create_graph=True)
        return arrays([slope, *torch.autograd.grad(slope.square().sum(), x)])

    with mock.patch.object(paths, "PATHS", ()):
        expected = second()
    assert_all_close(second(), expected, 1e-4)
    assert len(calls) == 1
