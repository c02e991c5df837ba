import keras
import numpy as np
import pytest

from keras_attn import TransformerBlock, assign_weights, named_weights


@pytest.fixture
def block():
    layer = TransformerBlock(2, 5, attention_dropout=0.1)
    layer.build((None, None, 4))
    return layer


def sevens(layer):
    return {name: np.full(x.shape, 7) for name, x in named_weights(layer).items()}


def test_names_lead_from_the_layer_and_survive_saving(block, tmp_path):
    model = keras.Sequential([keras.Input((3, 4), 1), keras.Sequential([block], name="inner")])
    model.save(tmp_path / "model.keras")
    expected = [f"inner/{block.name}/{name}" for name in named_weights(block)]
    assert expected[0] == f"inner/{block.name}/self_attention/qkv_kernel"
    assert list(named_weights(keras.saving.load_model(tmp_path / "model.keras"))) == expected


def test_a_shared_variable_is_listed_once_and_namesakes_are_told_apart():
    class Twins(keras.Layer):
        def build(self, shape):
            self.pair = [keras.layers.Dense(n, use_bias=False, name="twin") for n in (2, 3)]
            self.again = self.pair[0]
            for layer in self.pair:
                layer.build(shape)

    twins = Twins()
    twins.build((None, 4))
    shapes = {name: tuple(x.shape) for name, x in named_weights(twins).items()}
    assert shapes == {"twin/kernel": (4, 2), "twin/kernel:1": (4, 3)}


def test_lists_tensors_and_variables_are_assigned(block):
    weights = sevens(block)
    weights["self_norm/beta"] = [7, 7, 7, 7]
    weights["self_norm/gamma"] = keras.ops.full((4,), 7, "float16")
    weights["feed_forward_norm/beta"] = keras.Variable(np.full(4, 7.0))
    assign_weights(block, weights)
    assert all(np.all(x == 7) for x in block.get_weights())


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"feed_forward/hidden_kernel": np.ones((5, 4))}, r"hidden_kernel' .* \(4, 5\).*transpose"),
        ({"feed_forward_norm/beta": 1.0}, r"'feed_forward_norm/beta' must have shape \(4,\)"),
        ({"feed_forward_norm/beta": list("abcd")}, "beta' must hold numbers"),
        (
            {"self_norm.beta": np.ones(4)},
            "no weight named 'self_norm.beta'. Is it 'self_norm/beta'",
        ),
        ({"self_norm/beta": None}, r"lacks 1 .*'self_norm/beta' \(4,\)"),
    ],
)
def test_a_mistake_is_named_and_changes_nothing(block, change, message):
    weights = {name: x for name, x in (sevens(block) | change).items() if x is not None}
    with pytest.raises(ValueError, match=message):
        assign_weights(block, weights)
    assert not any(np.any(x == 7) for x in block.get_weights())


def test_an_unbuilt_layer_and_a_list_are_refused(block):
    with pytest.raises(ValueError, match="not built"):
        assign_weights(TransformerBlock(2, 5), {})
    with pytest.raises(ValueError, match="set_weights"):
        assign_weights(block, block.get_weights())
