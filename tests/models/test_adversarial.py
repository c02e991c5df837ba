import keras
import numpy as np
import pytest
from light_models import TwoHops

from keras_attn import TextClassifier, Tokenizer
from keras_attn.text.models.adversarial import push
from keras_attn.text.models.classifier import Classifier

TOKENIZER = Tokenizer.train(["a b"])


class FirstHop(TwoHops):
    def features(self, model, ids, embedded, training):
        return model.pooling(embedded)[:, 0]


class Linear(Classifier):
    """Softmax regression on the first token, plus a penalty of 0.5 × 2 for two equal hops."""

    def __init__(self, **kwargs):
        sizes = {"width": 2, "units": 1, "dropout": 0, "token_dropout": 0, "max_length": 1}
        super().__init__(TOKENIZER, ["no", "yes"], FirstHop(), **sizes, **kwargs)
        self.build()


def test_each_text_is_pushed_by_a_share_of_its_own_length():
    embedded = np.array([[[3, 0], [0, 4], [99, 99]], [[1, 0], [9, 9], [9, 9]]], "float32")
    mask = np.array([[1, 1, 0], [1, 0, 0]], bool)
    slope = np.array([[[0, 6e-3], [-8e-3, 0], [0, 0]], np.zeros((3, 2))], "float32")
    expected = [[[0, 0.3], [-0.4, 0], [0, 0]], np.zeros((3, 2))]
    np.testing.assert_allclose(push(embedded, slope, mask, 0.1), expected, atol=1e-6)


@pytest.mark.parametrize("scaled", [False, True])
def test_a_step_follows_the_mean_of_the_plain_and_the_pushed_gradient(scaled):
    model, optimizer = Linear(adversarial=0.2), keras.optimizers.SGD(1.0)
    vector, kernel = np.array([3.0, 4.0]), np.array([[0.1, -0.2], [0.3, 0.5]])
    model.embedding.embeddings.assign(np.tile(vector, (TOKENIZER.vocab_size, 1)))
    model.head.kernel.assign(kernel)
    if scaled:
        optimizer = keras.optimizers.LossScaleOptimizer(optimizer)
    model.compile(optimizer, "sparse_categorical_crossentropy", run_eagerly=True)
    logs = model.train_on_batch(np.array([[7]]), np.array([1]), np.array([3.0]), return_dict=True)

    def error(x):  # The weighted loss's gradient at the logits.
        return 3 * (np.exp(x @ kernel) / np.exp(x @ kernel).sum() - [0, 1])

    slope = kernel @ error(vector)
    both = [vector, vector + 0.2 * 5 * slope / np.linalg.norm(slope)]
    np.testing.assert_allclose(
        model.head.kernel.numpy(), kernel - sum(np.outer(x, error(x)) for x in both) / 2, rtol=1e-4
    )
    np.testing.assert_allclose(
        model.embedding.embeddings.numpy()[7],
        vector - sum(kernel @ error(x) for x in both) / 2,
        rtol=1e-4,
    )
    assert logs["loss"] == pytest.approx(-3 * np.log(error(vector)[1] / 3 + 1) + 1, rel=1e-5)


def test_a_step_goes_through_the_call_of_a_subclass():
    class Reversed(Linear):
        def call(self, ids, training=None):
            return super().call(ids, training)[:, ::-1]

    class Bypassing(Linear):
        def call(self, ids, training=None):
            return self.head(self.embedding(ids)[:, 0])

    def bias_after_a_step(model):
        model.compile(keras.optimizers.SGD(1.0), run_eagerly=True)
        model.train_on_batch(np.array([[7]]), np.array([1]))
        return model.head.bias.numpy()

    assert bias_after_a_step(Reversed(adversarial=0.2)).argmax() == 0
    with pytest.raises(ValueError, match="`adversarial=0`"):
        bias_after_a_step(Bypassing(adversarial=0.2))


def test_for_corpus_trains_a_bilstm_adversarially_and_the_constructor_does_not():
    assert TextClassifier.for_corpus(["a", "b"], [0, 1]).adversarial
    assert not TextClassifier(TOKENIZER, [0, 1], width=4, units=2).adversarial
    with pytest.raises(ValueError, match="`adversarial` must be"):
        TextClassifier(TOKENIZER, [0, 1], adversarial=-1)


def test_a_frozen_model_warns_as_any_in_keras_does():
    model = Linear(adversarial=0.2)
    model.trainable = False
    model.compile(run_eagerly=True)
    with pytest.warns(UserWarning, match="any trainable weights"):
        model.train_on_batch(np.array([[7]]), np.array([1]))
