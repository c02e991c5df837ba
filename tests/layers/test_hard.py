import keras
import numpy as np
import pytest
import tensorflow as tf
from harness import assert_close, bits, floats, normal

from keras_attn import AttentionDecoder, HardAttention
from keras_attn.layers.hard import collect_samples

ESTIMATORS = ["straight_through", "reinforce"]
CHANCES = floats([0.5, 0.3, 0.2])
# With the identity for keys, a dot score is the query itself. The last key is padding.
SCORES, MASK = floats([*np.log(CHANCES), 9]), bits("1110")


def sample(layer, rows, queries=1, training=True, **options):
    """The scores, the one-hot choices, and what the layer reported."""
    scores = tf.Variable(np.tile(SCORES, (rows, queries, 1)))
    keys, mask = np.tile(np.eye(4, dtype="float32"), (rows, 1, 1)), np.repeat(MASK, rows, axis=0)
    with collect_samples() as samples:
        choice = layer(scores + 0, keys, value_mask=mask, training=training, **options)
    return scores, choice, samples


@pytest.mark.parametrize("estimator", ESTIMATORS)
def test_inference_takes_the_best_real_key_and_reports_nothing(estimator):
    _, choice, samples = sample(HardAttention("dot", estimator=estimator), 50, training=False)
    assert_close(choice, [[[1, 0, 0, 0]]] * 50, 0)
    assert samples == []


@pytest.mark.parametrize(
    ("estimator", "jit_compile"), [(ESTIMATORS[0], True), (ESTIMATORS[1], False)]
)
def test_training_samples_as_often_as_the_softmax_says(estimator, jit_compile):
    layer = HardAttention("dot", estimator=estimator, seed=0, jit_compile=jit_compile)
    choice = np.asarray(sample(layer, 100, 100)[1])
    assert set(np.unique(choice)) == {0, 1}
    assert (choice.sum(axis=-1) == 1).all()
    assert not choice[..., 3].any()
    assert_close(choice.mean(axis=(0, 1))[:3], CHANCES, 0.015)


def test_dropout_is_independent_of_the_sample():
    choice = np.asarray(sample(HardAttention("dot", dropout=0.5, seed=0), 100, 100)[1])
    assert_close(choice.mean(axis=(0, 1))[:3], CHANCES, 0.02)


def test_straight_through_has_the_gradient_of_the_softmax():
    with tf.GradientTape() as tape:
        scores, choice, _ = sample(HardAttention("dot"), 1)
        first = choice[0, 0, 0]
    # d p_0 / d e_j = p_0 (δ_0j - p_j), whichever key was drawn.
    assert_close(tape.gradient(first, scores), [[[0.25, -0.15, -0.1, 0]]])


def test_reinforce_reports_the_log_probability_and_entropy_of_real_queries():
    layer, real = HardAttention("dot", estimator="reinforce", seed=0), bits(*["101"] * 7)
    with tf.GradientTape(persistent=True) as tape:
        scores, choice, (report,) = sample(layer, 7, 3, query_mask=real)
        log_probability, first = report[:, 0], choice[..., 0]
    chosen = np.asarray(choice)[..., :3]
    assert_close(log_probability, (chosen @ np.log(CHANCES)).sum(axis=1))
    assert_close(report[:, 1], [-2 * CHANCES @ np.log(CHANCES)] * 7)
    # d log p_c / d e_j = δ_cj - p_j, and nothing flows through the choice itself.
    expected = (np.asarray(choice) - [*CHANCES, 0]) * real[..., None]
    assert_close(tape.gradient(log_probability, scores), expected)
    assert not np.any(tape.gradient(first, scores, unconnected_gradients="zero"))


@pytest.mark.parametrize("keys", [0, 1, 3])
def test_reinforce_reports_zero_where_there_is_no_choice(keys):
    query, mask = tf.Variable(normal(2, 3, 5)), np.tile(np.arange(keys) == 0, (2, 1))
    mask[0] = False
    layer = HardAttention("dot", estimator="reinforce")
    with tf.GradientTape() as tape, collect_samples() as samples:
        layer(query + 0, normal(2, keys, 5), value_mask=mask, training=True)
    assert_close(samples[0], np.zeros((2, 2)))
    assert_close(tape.gradient(samples[0], query), np.zeros((2, 3, 5)))


@pytest.mark.parametrize("run", [lambda f: f, tf.function], ids=["eager", "graph"])
def test_a_decoder_samples_anew_at_each_step_and_reports_once_for_all_real_steps(run):
    attention = HardAttention(estimator="reinforce", seed=0)
    decoder = AttentionDecoder(keras.layers.GRUCell(2), attention)
    mask, memory = np.arange(20) < [[20], [7]], np.zeros((2, 4, 3), "float32")

    def train():
        with collect_samples() as samples:
            options = {"inputs_mask": mask, "return_attention_scores": True, "training": True}
            return decoder(normal(2, 20, 5), memory, **options)[1], samples

    weights, (report,) = run(train)()
    assert np.asarray(weights[0]).any(axis=0).all()
    assert_close(report, np.outer([20, 7], [-np.log(4), np.log(4)]))  # Four equal keys.


def test_training_a_reinforce_layer_unjoined_is_an_error():
    model = keras.Sequential([keras.Input((3, 5)), HardAttention(estimator="reinforce")])
    model.compile("sgd", "mse", run_eagerly=True)
    with collect_samples():
        pass
    with pytest.raises(ValueError, match=r"keras_attn\.Reinforce"):
        model.train_on_batch(normal(2, 3, 5), normal(2, 3, 5))
