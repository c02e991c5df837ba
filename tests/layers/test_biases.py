"""`attention_bias`, `PositionBias` and `segment_ids`, as they stand in a user's model."""

import keras
import numpy as np
import pytest
from harness import arrays, assert_close, bits, built, floats, normal, randomise
from keras import ops
from layer_cases import QUERY_CASES, each

import keras_attn as ka
from keras_attn.testing.backends import differentiate
from keras_attn.testing.keras_rules import reloaded

X = normal(2, 5, 6)


@keras.saving.register_keras_serializable("tests")
class Decay(ka.PositionBias):
    def build(self, num_heads):
        self.rates = self.add_weight((num_heads,), "ones")

    def call(self, distances):
        return -self.rates * ops.log1p(ops.cast(ops.abs(distances), "float32"))[:, None]


def test_a_bias_of_ln_3_weighs_three_to_one_and_has_a_gradient():
    zeros, value = np.zeros((1, 1, 1), "float32"), floats([[[1], [0], [9]]])
    layer, bias = ka.LuongAttention("dot"), floats([[[np.log(3), 0, -np.inf]]])
    (read,), (slope,) = differentiate(
        lambda x: [layer(zeros, value, attention_bias=x[0])], [bias], []
    )
    assert_close(read, [[[3 / 4]]])
    assert_close(slope, np.cos(7 / 4) * floats([[[3 / 16, -3 / 16, 0]]]))


@each(QUERY_CASES, "bahdanau", "mlp", "predictive", "straight_through", "multi_bilinear", "cross")
@pytest.mark.parametrize("lowest", [-np.inf, np.finfo("float32").min])
def test_the_lowest_bias_hides_as_a_mask_does(case, lowest):
    layer, (tensors, masks) = case.layer(), case.batch(np.nan)
    seen = normal(*tensors[0].shape[:2], tensors[1].shape[1]) > 0
    seen[:, 0] = False
    bias = np.where(seen, 0, lowest).astype("float32")
    found = case.run(layer, tensors, masks, attention_bias=bias)
    for pair in zip(found, case.run(layer, tensors, masks, attention_mask=seen), strict=True):
        assert_close(*pair)


def test_a_users_own_bias_gives_the_weights_on_paper():
    layer = ka.MultiHeadSelfAttention(1, position_bias=Decay())
    _, weights = layer(np.zeros((1, 4, 2), "f"), mask=bits("1011"), return_attention_scores=True)
    assert_close(weights[0, 0, 0], floats([1, 0, 1 / 2, 1 / 3]) * 6 / 11)


@pytest.mark.parametrize("kind", [Decay, ka.RelativePositionBias])
def test_layers_that_share_a_bias_still_do_after_loading(kind):
    shared, inputs = kind(), keras.Input((None, 6))
    x = ka.MultiHeadSelfAttention(2, position_bias=shared)(inputs)
    model = randomise(keras.Model(inputs, ka.TransformerStack(2, 2, 3, position_bias=shared)(x)))
    loaded = reloaded(model)
    _, attention, stack = loaded.layers
    assert len({id(layer.position_bias) for layer in (attention, *stack.blocks)}) == 1
    assert loaded.count_params() == model.count_params()
    assert_close(loaded(X), model(X))


def test_a_copy_of_a_stack_has_one_table_of_its_own():
    stack = built(ka.TransformerStack(2, 2, 3, position_bias=ka.RelativePositionBias(2)), X)
    copy = built(ka.TransformerStack.from_config(stack.get_config()), X)
    assert copy.count_params() == stack.count_params()
    assert copy.blocks[1].position_bias is not stack.blocks[1].position_bias


def test_a_functional_model_of_packed_rows_equals_each_text_alone():
    ids, segments = (keras.Input((None,), dtype="int32") for _ in range(2))
    x = keras.layers.Embedding(9, 6, mask_zero=True)(ids)
    x = ka.PositionalEncoding(learned=True, max_length=3)(x, segment_ids=segments)
    x = ka.TransformerStack(1, 3, 3, causal=True, rotary=True)(x, segment_ids=segments)
    model = reloaded(randomise(keras.Model([ids, segments], x)))
    (packed,) = arrays(model([np.array([[4, 5, 0, 6, 7, 8]]), np.array([[7, 7, 7, 2, 2, 2]])]))
    (apart,) = arrays(model([np.array([[4, 5, 0], [6, 7, 8]]), np.zeros((2, 3), "int32")]))
    assert_close(packed, apart.reshape(1, 6, 6))


def test_a_functional_model_learns_a_bias_that_it_computes():
    inputs = keras.Input((5, 6))
    x = keras.layers.Masking()(inputs)
    scorer = keras.layers.Dense(5)
    model = keras.Model(inputs, ka.TransformerBlock(2, 3)(x, attention_bias=scorer(x)))
    padded = X * bits("11100", "11111")[..., None]
    _, (_, slope) = differentiate(lambda x: [model(x[0])[:1]], [padded], [scorer.bias])
    assert (arrays(slope)[0] != 0).tolist() == [True, True, True, False, False]


class TooFew(ka.PositionBias):
    def call(self, distances):
        return ops.cast(distances, "float32")


def share_among(*heads):
    shared = ka.RelativePositionBias()
    return [ka.MultiHeadSelfAttention(n, position_bias=shared)(X) for n in heads]


@pytest.mark.parametrize(
    ("use", "message"),
    [
        (lambda: ka.MultiHeadSelfAttention(2, position_bias="t5"), "`position_bias` must be"),
        (lambda: ka.TransformerBlock(2, 3, position_bias=Decay), "an instance of"),
        (lambda: ka.MultiHeadSelfAttention(2, position_bias=TooFew())(X), "for each head"),
        (lambda: share_among(2, 3), "with 2 heads"),
        (lambda: ka.RelativePositionBias(4, buckets=32), "`buckets`"),
        (
            lambda: ka.MultiHeadSelfAttention(2)(X, attention_bias=X[..., :5] > 0),
            "`attention_mask`",
        ),
        (lambda: ka.MultiHeadSelfAttention(2)(X, attention_bias=normal(5, 5)), r"`bias\[None\]`"),
        (lambda: ka.MultiHeadSelfAttention(2)(X, segment_ids=X[..., 0]), "`segment_ids`.*integer"),
        (lambda: ka.TransformerBlock(2, 3)(X, segment_ids=np.ones((2, 4), int)), "`segment_ids`"),
    ],
)
def test_what_makes_no_sense_is_refused_by_name(use, message):
    with pytest.raises(ValueError, match=message):
        use()
