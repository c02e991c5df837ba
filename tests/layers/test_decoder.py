import keras
import numpy as np
import pytest
import reference as ref
import tensorflow as tf
from harness import arrays, assert_all_close, assert_close, assign, bits, built, floats, normal
from keras.layers import GRUCell, LSTMCell, SimpleRNNCell, StackedRNNCells
from layer_cases import DECODER_CASES, each

from keras_attn import AttentionDecoder, LuongAttention, MultiHeadCrossAttention


class SumCell(keras.Layer):
    """Adds up its inputs. It takes no `training` and has no `output_size`."""

    state_size = 1

    def call(self, inputs, states):
        total = states[0] + keras.ops.sum(inputs, axis=-1, keepdims=True)
        return total, [total]


def test_bahdanau_attends_with_the_previous_state():
    # From s = 0 both keys weigh the same: c = 1/2, and y brings s to ln 3. Then c = 3/4.
    first = np.log(3) - 0.5
    decoder = AttentionDecoder(SumCell(), LuongAttention("dot"))
    output = decoder(floats([[[first], [2]]]), floats([[[1], [0]]]))
    assert_close(output, [[[np.log(3), 1 / 2, first], [np.log(3) + 2 + 3 / 4, 3 / 4, 2]]])


def test_luong_attends_with_the_new_state_and_feeds_its_output_back():
    # h = ln 3 gives c = 3/4 and h̃ = tanh(3/4). The next input and h̃ bring h to 0, so c = 1/2.
    inputs, memory = floats([[[np.log(3)], [-np.log(3) - np.tanh(0.75)]]]), floats([[[1], [0]]])
    decoder = AttentionDecoder(SumCell(), LuongAttention("dot"), style="luong")
    assign(built(decoder, inputs, memory), output_kernel=[[1], [0]])
    assert_close(decoder(inputs, memory), np.tanh([[[3 / 4], [1 / 2]]]))


@each(DECODER_CASES, "bahdanau_stack_heads", "luong_lstm_local")
def test_the_returned_state_continues_the_sequence(case):
    decoder = type(case.make()).from_config({**case.make().get_config(), "return_state": True})
    (inputs, memory), masks = case.batch(np.nan)
    mask, memory_mask = masks.values()
    output, weights = case.expect(built(decoder, inputs, memory), [inputs, memory], masks)

    head, *state = decoder(inputs[:, :2], memory, inputs_mask=mask[:, :2], memory_mask=memory_mask)
    shapes = decoder.compute_output_shape(inputs[:, :2].shape, memory.shape)
    assert shapes == tuple(x.shape for x in (head, *state))
    tail, *_, tail_weights = decoder(
        inputs[:, 2:],
        memory,
        initial_state=state,
        inputs_mask=mask[:, 2:],
        memory_mask=memory_mask,
        position=mask[:, :2].sum(axis=1),
        return_attention_scores=True,
    )
    assert_close(tf.concat([head, tail], axis=1), output)
    assert_close(tail_weights, weights[..., 2:, :])


def test_no_steps_leave_the_state_as_it_was():
    decoder = AttentionDecoder(GRUCell(3), LuongAttention(), return_state=True)
    assert_close(decoder(normal(2, 0, 5), normal(2, 7, 5), normal(2, 3))[1], normal(2, 3))


def test_an_encoders_state_starts_the_cell_in_a_functional_model():
    case = DECODER_CASES["luong_lstm_local"]
    decoder, (data, _) = case.layer(), case.batch(b=1)
    inputs, state = case.symbols()[0], [normal(1, 23, seed=seed) for seed in (0, 1)]
    given = [keras.Input((23,)), keras.Input((23,))]
    model = keras.Model([*inputs, *given], decoder(*inputs, initial_state=given))
    states = [[x[0] for x in state]]
    expected, _ = case.equations(ref.Weights(decoder), *(x[0] for x in data), states=states)
    assert_close(model([*data, *state])[0], expected)


@pytest.mark.parametrize("shapes", [[(2, 3)], [(2, 3), (2, 4)], [(1, 3), (1, 3)], [(2, 3)] * 3])
def test_a_wrong_initial_state_is_refused(shapes):
    decoder = AttentionDecoder(LSTMCell(3), LuongAttention())
    with pytest.raises(ValueError, match=r"`initial_state`.*\[3, 3\]"):
        decoder(normal(2, 5, 7), normal(2, 5, 7), [normal(*shape) for shape in shapes])


def test_an_attention_built_for_other_queries_is_refused():
    attention = built(LuongAttention(), normal(2, 5, 4), normal(2, 5, 7))
    with pytest.raises(ValueError, match=r"`attention`.*width 4.*3 wide"):
        AttentionDecoder(GRUCell(3), attention)(normal(2, 5, 7), normal(2, 5, 7))


def test_a_step_refuses_a_memory_or_a_state_of_another_batch_size():
    x, memory = normal(2, 5, 7), normal(2, 3, 7)
    decoder = built(AttentionDecoder(GRUCell(3), LuongAttention()), x, memory)
    with pytest.raises(ValueError, match="`x` and `prepared` must agree in batch size"):
        decoder.step(x[:, 0], decoder.initial_state(2), decoder.prepare(memory[:1]))
    with pytest.raises(ValueError, match="`x` and `state` must agree in batch size"):
        decoder.step(x[:, 0], decoder.initial_state(1), decoder.prepare(memory))


def test_the_cell_the_attention_and_the_decoder_may_differ_in_precision():
    x, memory = normal(2, 5, 7), normal(2, 3, 7)
    outputs = []
    for dtype in ("float32", "mixed_float16"):
        decoder = AttentionDecoder(GRUCell(3), LuongAttention(), style="luong", dtype=dtype)
        outputs.append(built(decoder, x, memory)(x, memory))
    assert outputs[1].dtype.name == "float16"
    assert_close(outputs[1], outputs[0], 0.01)


def test_a_memory_may_be_a_grid():
    case = DECODER_CASES["bahdanau_gru"]
    decoder, ((inputs, memory), masks) = case.layer(), case.batch(np.nan, k=2 * 3)
    grid = {**masks, "memory_mask": masks["memory_mask"].reshape(-1, 2, 3)}
    results = case.run(decoder, [inputs, memory.reshape(len(memory), 2, 3, -1)], grid)
    assert_all_close(results, case.expect(decoder, [inputs, memory], masks))


@pytest.mark.parametrize("attention", [LuongAttention, lambda: MultiHeadCrossAttention(2)])
def test_the_coverage_penalty_joins_the_models_loss(attention):
    # Equal keys share each step's weight. Three steps over two keys: 2 (1 - 3/2)² = 1/2.
    # One step over three keys: 3 (1 - 1/3)² = 4/3. The other two rows are empty on one side.
    masks = [bits("111", "010", "000", "111"), bits("1001", "0111", "1111", "0000")]
    data = [normal(4, 3, 1), np.zeros((4, 4, 1), "float32")]
    for penalty, losses in [(0, []), (0.5, [0.5 * (1 / 2 + 4 / 3) / 2])]:
        decoder = AttentionDecoder(SimpleRNNCell(2), attention(), coverage_penalty=penalty)
        decoder(*data, inputs_mask=masks[0], memory_mask=masks[1])
        assert_close(decoder.losses, losses)


@pytest.mark.parametrize("run", [lambda f: f, tf.function], ids=["eager", "graph"])
def test_a_cells_dropout_mask_lasts_for_one_sequence(run):
    cell = SimpleRNNCell(5, activation=None, dropout=0.5, seed=0)
    inputs, memory = np.ones((7, 3, 5), "float32"), np.zeros((7, 1, 2), "float32")
    decoder = built(AttentionDecoder(cell, LuongAttention()), inputs, memory)
    assign(cell, kernel=np.eye(7, 5), recurrent_kernel=0, bias=0)  # The state is the input.
    train = run(lambda: decoder(inputs, memory, training=True)[..., :5])

    first, second = arrays([train(), train()])
    assert set(np.unique(first)) == {0, 2}
    assert (first == first[:, :1]).all()
    assert (first != second).any()
    assert_close(decoder(inputs[:2], memory[:2])[..., :5], inputs[:2])


def test_dropout_in_stacked_cells_is_fresh_for_each_batch_of_any_size():
    cell = StackedRNNCells([GRUCell(3, recurrent_dropout=0.5), LSTMCell(5, dropout=0.5)])
    inputs, memory = normal(7, 3, 2), normal(7, 2, 11)
    decoder = built(AttentionDecoder(cell, LuongAttention(), style="luong"), inputs, memory)
    assert not np.allclose(*(decoder(inputs, memory, training=True) for _ in range(2)))
    assert decoder(inputs[:2], memory[:2], training=True).shape == (2, 3, 5)


@pytest.mark.parametrize("style", ["bahdanau", "luong"])
def test_keys_are_projected_once_for_a_sequence(style, monkeypatch):
    decoder, calls = AttentionDecoder(GRUCell(3), LuongAttention("concat"), style=style), []
    scorer = decoder.attention.scorer
    project = scorer.project_key
    monkeypatch.setattr(scorer, "project_key", lambda *args: calls.append(1) or project(*args))
    decoder(normal(2, 5, 7), normal(2, 3, 7))
    assert len(calls) == 1


@each(DECODER_CASES, "luong_lstm_local")
def test_a_whole_model_runs_under_xla_and_its_loss_is_a_mean_over_real_steps(case):
    decoder, (tensors, masks), symbols = case.layer(), case.batch(np.nan), case.symbols()
    expected = case.expect(decoder, tensors, masks)[0]
    model = keras.Model([*symbols[0], *symbols[1].values()], case.run(decoder, *symbols)[0])
    model.compile("sgd", "mse", jit_compile=True)
    loss = model.test_on_batch([*tensors, *masks.values()], 0 * expected)
    assert model.jit_compile
    assert loss == pytest.approx((expected[masks["inputs_mask"]] ** 2).mean(), 1e-4)
