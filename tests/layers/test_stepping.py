"""Decoding step by step equals the full causal pass, as the NumPy equations give it."""

import dataclasses
from functools import partial

import numpy as np
import pytest
import tensorflow as tf
from harness import MaskProbe, arrays, assert_close, bits, built, normal, policy
from layer_cases import CASES, DECODER_CASES, each

from keras_attn import (
    MultiHeadSelfAttention,
    PositionalEncoding,
    TransformerBlock,
    TransformerStack,
)


def made_causal(case):
    equations = partial(case.equations, causal=True)
    return dataclasses.replace(case, equations=equations, options={"use_causal_mask": True})


CACHED = {
    **{name: made_causal(CASES[name]) for name in ("self", "self_window_grouped_rotary")},
    **{name: CASES[name] for name in CASES if name.startswith("block_decoder")},
}


def decode(layer, tensors, masks, pieces):
    """Feed `pieces` of the steps, each an index or a slice, through a cache with room to spare."""
    (x, *memory), (mask, *memory_mask) = tensors, masks.values()
    cache, outputs = layer.init_cache(len(x), x.shape[1] + 2, *memory, *memory_mask), []
    for piece in pieces:
        y, cache = layer.step(x[:, piece], cache, mask=mask[:, piece])
        assert y.shape == x[:, piece].shape
        outputs.append(tf.reshape(y, (len(x), -1, x.shape[-1])))
    return tf.concat(outputs, axis=1)


@each(CACHED)
def test_steps_equal_the_full_pass(case):
    layer, batch = case.layer(dropout=0.5), case.batch(np.nan, q=7, k=7)
    pieces = [0, slice(1, 3), 3, slice(4, 5), slice(5, 7)]
    assert_close(decode(layer, *batch, pieces), case.expect(layer, *batch)[0])


@each(CACHED, "block_decoder")
@pytest.mark.parametrize(("dtype", "tolerance"), [("float16", 4e-3), ("bfloat16", 3e-2)])
def test_steps_equal_the_full_pass_under_mixed_precision(case, dtype, tolerance):
    with policy(f"mixed_{dtype}"):
        layer = case.layer()
    batch = case.batch(np.nan, q=5, k=5)
    output = decode(layer, *batch, [slice(0, 3), 3, 4])
    assert output.dtype.name == dtype
    assert_close(output, arrays(case.run(layer, *batch))[0], tolerance)


@each(CACHED, "block_decoder")
@pytest.mark.parametrize("jit_compile", [False, True], ids=["graph", "xla"])
@pytest.mark.slow
def test_steps_run_in_a_loop_with_tensors_for_the_sizes(case, jit_compile, monkeypatch):
    monkeypatch.setenv("AUTOGRAPH_STRICT_CONVERSION", "1")  # What AutoGraph warns of now raises.
    layer, (tensors, masks) = case.layer(), case.batch(np.nan)
    arguments = [*tensors, *masks.values()]
    specs = [tf.TensorSpec((None, None, *x.shape[2:]), x.dtype) for x in arguments]

    @tf.function(input_signature=specs, jit_compile=jit_compile)
    def loop(x, memory, mask, memory_mask):
        batch, steps = tf.shape(x)[0], tf.shape(x)[1]

        def body(t, cache, outputs):
            y, cache = layer.step(x[:, t], cache, mask=mask[:, t])
            return t + 1, cache, outputs.write(t, y)

        cache = layer.init_cache(batch, steps, memory, memory_mask)
        start = (0, cache, tf.TensorArray("float32", steps))
        outputs = tf.while_loop(lambda t, *_: t < steps, body, start)[2]
        return tf.transpose(outputs.stack(), (1, 0, 2))

    assert_close(loop(*arguments), case.expect(layer, tensors, masks)[0])


@each(CACHED, "self_window_grouped_rotary")
def test_a_cache_can_be_rewound_and_a_step_passes_its_mask_on(case):
    layer, ((x,), masks) = case.layer(), case.batch(k=5)
    mask = masks["mask"]
    _, full = layer.step(x, layer.init_cache(len(x), 5), 0, mask=mask)
    y, _ = layer.step(x[:, 2:4], full, 2, mask=mask[:, 2:4])
    assert_close(y, case.expect(layer, [x], masks)[0][:, 2:4])
    assert_close(MaskProbe()(y), mask[:, 2:4])


@pytest.mark.parametrize(
    ("x", "index", "message"),
    [
        (normal(3, 6), 3, "room for 3"),
        (normal(3, 2, 6), 2, "room for 3"),
        (normal(3, 6), tf.constant(3), "room for 3"),
        (normal(3, 4, 6), None, "room for 3"),
        (normal(3, 6), -1, "`index`"),
        (normal(3, 6), 0.5, "`index`"),
        (normal(3, 6), tf.constant([0, 1, 2]), "`index`"),
        (normal(1, 6), 0, "batch size"),
        (normal(3, 5), 0, "`x` must have width 6"),
    ],
)
def test_a_step_that_does_not_fit_is_refused(x, index, message):
    layer = built(MultiHeadSelfAttention(2), normal(3, 3, 6))
    with pytest.raises(ValueError, match=message):
        layer.step(x, layer.init_cache(3, 3), index)


def test_in_a_graph_a_step_past_the_end_fails_and_under_xla_is_nan():
    layer, x = built(MultiHeadSelfAttention(2), normal(3, 3, 6)), normal(3, 6)

    def step(index):
        return layer.step(x, layer.init_cache(3, 3), index)[0]

    graph, compiled = (tf.function(step, jit_compile=xla) for xla in (False, True))
    assert_close(compiled(tf.constant(2)), graph(tf.constant(2)))
    assert np.isnan(compiled(tf.constant(3))).all()
    with pytest.raises(tf.errors.InvalidArgumentError, match="room for 3"):
        graph(tf.constant(3))


def test_positions_go_on_from_a_cache_of_padded_prompts():
    x, mask = normal(2, 5, 6), bits("11111", "01011")
    stack, positions = built(TransformerStack(2, 2, 3, causal=True), x), PositionalEncoding()
    expected, cache = stack(positions(x, mask=mask)), stack.init_cache(2, 5)
    for piece in (slice(3), slice(3, 4), slice(4, 5)):
        y, cache = stack.step(positions(x[:, piece], mask=mask[:, piece], start=cache), cache)
        assert_close(y, expected[:, piece])


def test_only_a_built_causal_block_has_a_cache():
    with pytest.raises(ValueError, match="not built"):
        TransformerBlock(2, 3, causal=True).init_cache(1, 5)
    with pytest.raises(ValueError, match="causal=True"):
        built(TransformerBlock(2, 3), normal(1, 5, 6)).init_cache(1, 5)


@each(DECODER_CASES, "bahdanau_stack_heads", "luong_lstm_local")
def test_a_recurrent_decoders_steps_equal_its_call_even_under_mixed_precision(case):
    with policy("mixed_bfloat16"):
        layer = case.layer()
    (inputs, memory), masks = case.batch()
    expected = arrays(layer(inputs, memory, memory_mask=masks["memory_mask"]))[0]
    prepared, state = layer.prepare(memory, masks["memory_mask"]), layer.initial_state(len(inputs))
    for t in range(inputs.shape[1]):
        y, state = layer.step(inputs[:, t], state, prepared, t)
        assert_close(y, expected[:, t])
