"""A layer finds the mask that a step of the model dropped, or refuses. On any backend."""

from pathlib import Path

import keras
import numpy as np
import pytest
from harness import assert_all_close, assert_close, bits, normal, randomise
from hypothesis import assume, given, settings
from hypothesis import strategies as st
from keras import layers, ops
from layer_cases import CASES
from light_layers import Found, Mix, Pool
from numpy.lib.stride_tricks import sliding_window_view

import keras_attn as ka
from keras_attn.testing.keras_rules import reloaded

pytestmark = pytest.mark.filterwarnings("ignore:Layer .* does not support masking")

BACKEND = keras.backend.backend()
EXAMPLES = 10 if BACKEND == "jax" else 40  # JAX compiles each operation for each shape.
REAL = bits("111111111111", "111111111000", "000011111111", "111011111100")
IDS = np.random.default_rng(0).integers(1, 9, REAL.shape) * REAL
PADDED, ALONE = np.array([[3, 1, 2, 4, 5, 0, 0]]), np.array([[3, 1, 2, 4, 5]])


def embed(ids):
    return layers.Embedding(9, 4, mask_zero=True)(ids)


def on_ids(body, length=None):
    ids = keras.Input((length,), dtype="int32")
    return keras.Model(ids, body(embed(ids)))


def pool(x, **masks):
    return Pool(name="pool")(x, **masks)


def found(x):
    return Found()(x)


def nested(body):
    def step(x):
        entry = keras.Input(x.shape[1:])
        return keras.Model(entry, body(entry))(x)

    return step


def ignores_padding(model):
    model(PADDED)
    randomise(model)
    padded, alone = (ops.convert_to_numpy(model(ids))[0] for ids in (PADDED, ALONE))
    return np.allclose(padded[: len(alone)], alone, atol=1e-5)


class Residual(keras.Layer):
    """Says nothing of masks."""

    def build(self, shape):
        self.dense = layers.Dense(shape[-1])
        self.dense.build(shape)

    def call(self, x):
        return x + self.dense(x)


class Opaque(keras.Layer):
    """Works only on real tensors."""

    def call(self, x):
        return x + 0.0 * ops.sum(ops.arange(ops.shape(x)[0], dtype="float32"))

    def compute_output_shape(self, shape):
        return shape


def unmasked(x):
    """As many steps as `x`, with no mask."""
    return ops.cumsum(ops.ones_like(x), axis=1)


def first_token(x):
    return layers.RepeatVector(1)(ops.mean(x, axis=1))


IN_PLACE = {
    "scale": lambda x: x * 0.5,
    "positions": lambda x: x + unmasked(x),
    "residual": lambda x: x + Mix()(x),
    "tanh": ops.tanh,
    "Dense": lambda x: layers.Dense(4)(x),
    "norm": lambda x: layers.LayerNormalization()(x),
    "Add": lambda x: layers.Add()([unmasked(x), x]),
    "Concatenate": lambda x: layers.Concatenate()([x, unmasked(x)])[..., 2:6],
    "Lambda": lambda x: layers.Lambda(ops.sin)(x),
    "own layer": lambda x: Residual()(x),
    "nested": nested(lambda x: layers.Dense(4)(x) * 0.5),
    "heads": lambda x: layers.Reshape((-1, 4))(layers.Reshape((-1, 2, 2))(x)),
    "causal": lambda x: layers.Conv1D(4, 2, padding="causal")(x),
    "Keras's attention": lambda x: layers.Add()([x, layers.MultiHeadAttention(1, 2)(x, x)]),
    "centred": lambda x: x - ops.mean(x, axis=1, keepdims=True),
    "around the unknown": lambda x: x + ops.sort(x, axis=1),
}
# Each with what it does to a NumPy mask.
MOVING = {
    "slice": (lambda x: x[:, 1:], lambda m: m[:, 1:]),
    "crop": (lambda x: layers.Cropping1D((1, 0))(x), lambda m: m[:, 1:]),
    "difference": (lambda x: x[:, 1:] - x[:, :-1], lambda m: m[:, 1:] & m[:, :-1]),
    "flip": (lambda x: ops.flip(x, 1), lambda m: m[:, ::-1]),
    "roll": (lambda x: ops.roll(x, 2, 1), lambda m: np.roll(m, 2, 1)),
    "nested flip": (nested(lambda x: ops.flip(x, -2)), lambda m: m[:, ::-1]),
    "Lambda slice": (lambda x: layers.Lambda(lambda x: x[:, 1:])(x), lambda m: m[:, 1:]),
    "valid": (
        lambda x: layers.Conv1D(4, 2, dilation_rate=2)(x),
        lambda m: sliding_window_view(m, 3, 1).all(-1),
    ),
    "strided": (lambda x: layers.Conv1D(4, 3, 2, "same")(x), lambda m: m[:, ::2]),
    "pooling": (
        lambda x: layers.MaxPooling1D(2)(x),
        lambda m: sliding_window_view(m, 2, 1).all(-1)[:, ::2],
    ),
    "upsampling": (lambda x: layers.UpSampling1D(2)(x), lambda m: m.repeat(2, 1)),
    "zeros": (
        lambda x: layers.ZeroPadding1D((1, 0))(x),
        lambda m: np.pad(m, ((0, 0), (1, 0)), constant_values=True),
    ),
    "first token": (
        lambda x: ops.concatenate([first_token(x), x], axis=1),
        lambda m: np.pad(m, ((0, 0), (1, 0)), constant_values=True),
    ),
    "backwards": (
        lambda x: layers.SimpleRNN(4, return_sequences=True, go_backwards=True)(x),
        lambda m: m[:, ::-1],
    ),
}
UNKNOWN = {
    "sort": lambda x: ops.sort(x, axis=1),
    "split steps": lambda x: layers.Dense(4)(layers.Reshape((-1, 2))(x)),
    "opaque": lambda x: Opaque()(x),
}
STEPS = {name: (step, lambda m: m) for name, step in IN_PLACE.items()} | MOVING


def check_chain(names, length, copy=lambda model: model):
    expected = REAL
    for name in names:
        expected = STEPS[name][1](expected)

    def body(x):
        for name in names:
            x = STEPS[name][0](x)
        return found(x)

    assert_close(copy(on_ids(body, length))(IDS), expected)


@pytest.mark.parametrize("name", STEPS)
def test_the_mask_is_worked_out_after_each_known_step(name):
    check_chain([name], None)


def test_the_operations_on_masks_can_be_saved():
    names = ["upsampling", "zeros", "roll", "first token", "valid", "pooling", "flip", "crop"]
    check_chain(names, None, copy=reloaded)


@settings(max_examples=EXAMPLES, derandomize=True, deadline=None, database=None)
@given(
    st.lists(st.sampled_from([*STEPS, *UNKNOWN]), min_size=2, max_size=3),
    st.sampled_from([None, REAL.shape[1]]),
)
def test_any_chain_of_steps_hides_the_padding_or_is_refused(names, length):
    assume(sum(name in ("valid", "pooling", "strided") for name in names) < 3)  # Too short.
    if UNKNOWN.keys().isdisjoint(names):
        return check_chain(names, length)
    x = embed(keras.Input((None,), dtype="int32"))
    with pytest.raises(ValueError, match="cannot be worked out"):  # noqa: PT012
        for name in names:
            x = UNKNOWN[name](x) if name in UNKNOWN else STEPS[name][0](x)
        pool(x)


ONE_OF_EACH = {(type(case.make()).__name__, len(case.inputs)): case for case in CASES.values()}
if BACKEND != "torch":  # No backend has a part in this, so one tries all the layers.
    kinds = [("LuongAttention", 2), ("MultiHeadSelfAttention", 1), ("AttentionPooling", 1)]
    ONE_OF_EACH = {kind: ONE_OF_EACH[kind] for kind in kinds[: 1 if BACKEND == "jax" else None]}


@pytest.mark.parametrize("kind", ONE_OF_EACH, ids=str)
def test_every_layer_finds_the_mask_of_every_argument(kind):
    case = ONE_OF_EACH[kind]
    (tensors, masks), (symbols, _) = case.batch(0.0, b=3, q=2, k=3), case.symbols()
    layer = case.make()
    dropped = [layers.Masking()(x) + 1 if x.ndim > 2 else x + 1 for x in symbols]
    model = randomise(keras.Model(symbols, case.run(layer, dropped, {})))
    assert_all_close(model(tensors), case.run(layer, [x + 1 for x in tensors], masks))


MODELS = {
    "query": lambda x: layers.GlobalAveragePooling1D()(ka.LuongAttention()(x * 2, x)),
    "key": lambda x: ka.LuongAttention()(pool(x), Opaque()(x), x * 2),
    "shared": lambda x: pool((shared := Mix())(x + shared(x))),
    "conv and pooling": lambda x: pool(layers.AveragePooling1D(2)(layers.Conv1D(3, 2)(x))),
    "lost inside a nested model": nested(lambda x: pool(layers.Conv1D(3, 2)(x * 2))),
    "lost before a nested model": lambda x: nested(nested(lambda x: pool(x + 1)))(x * 2),
    "all true in a nested model": nested(lambda x: pool(layers.Concatenate()([x, unmasked(x)]))),
    "late Sequential": lambda x: keras.Sequential([layers.Conv1D(3, 2), Pool()])(x),
}


@pytest.mark.parametrize("name", MODELS)
def test_a_padded_row_gives_what_it_gives_alone(name):
    assert ignores_padding(on_ids(MODELS[name]))


@pytest.mark.parametrize("join", [layers.Add, layers.Concatenate])
def test_a_join_with_an_unmasked_tensor_keeps_the_padding(join):
    ids = keras.Input((None,), dtype="int32")
    x = join()([layers.Embedding(9, 4)(ids), embed(ids)])
    mean = layers.GlobalAveragePooling1D()(Mix()(x))
    assert ignores_padding(keras.Model(ids, mean))


def test_a_grid_is_followed_through_pooling_into_a_sequence():
    image = keras.Input((4, 4, 1))
    x = layers.Reshape((4, 1))(layers.MaxPooling2D()(layers.Masking()(image)))
    pixels = bits("1111", "1110", "1100", "1100")[None, ..., None] * 1.0
    assert_close(reloaded(keras.Model(image, found(x)))(pixels), bits("1010"))


def test_words_and_sentences():
    ids = keras.Input((None, None), dtype="int32")
    x = embed(ids) * 2
    sentences = layers.TimeDistributed(layers.GlobalMaxPooling1D())(x)
    document = np.array([[[1, 2], [3, 0], [0, 0]]])
    of_words, of_sentences = keras.Model(ids, [found(x), found(sentences)])(document)
    assert_close(of_words > 0, document > 0)
    assert_close(of_sentences > 0, bits("110"))
    with pytest.raises(ValueError, match="`TimeDistributed` needs a mask of words"):
        pool(layers.TimeDistributed(ka.AttentionPooling())(x))


class Tokens(keras.Layer):
    """Makes a mask and drops it."""

    def __init__(self, **kwargs):
        super().__init__(**kwargs)
        self.embedding = layers.Embedding(9, 4, mask_zero=True)

    def call(self, ids):
        return self.embedding(ids) * 2


@pytest.mark.parametrize(
    "first",
    [
        lambda: [Tokens()],
        lambda: [keras.Sequential([layers.Embedding(9, 4, mask_zero=True)]), layers.Conv1D(2, 2)],
        lambda: [layers.Reshape((-1, 1)), layers.Masking(), layers.Conv1D(2, 2)],
    ],
    ids=["own layer", "nested", "Masking"],
)
def test_a_sequential_model_finds_a_mask_wherever_it_is_made(first):
    start = keras.Input((None,))
    assert ignores_padding(keras.Sequential([start, *first(), Pool()]))


def test_a_mask_given_to_one_layer_reaches_the_next():
    x, real = keras.Input((None, 4)), keras.Input((None,), dtype="int32")
    model = keras.Model([x, real], found(x + Mix()(x, mask=real)))
    assert_close(model([normal(*REAL.shape, 4), REAL * 1]) > 0, REAL)


def sequential(**options):
    steps = [layers.Embedding(9, 4, mask_zero=True), layers.Conv1D(3, 2)]
    return keras.Sequential([keras.Input((None,)), *steps, ka.AttentionPooling(**options)])


def functional():
    inner = nested(lambda x: Mix()(x * 2))
    return on_ids(lambda x: pool(layers.Conv1D(3, 2)(inner(x[:, 1:]))))


@pytest.mark.parametrize("make", [sequential, functional])
def test_a_found_mask_survives_training_saving_and_cloning(make, tmp_path):
    model = make()
    if make is functional:
        model.compile("sgd", "mse")
        model.train_on_batch(PADDED, np.ones((1, 3)))
        assert_close(model.predict_on_batch(PADDED), model(ALONE))
    model.save(tmp_path / "model.keras")
    assert ignores_padding(keras.saving.load_model(tmp_path / "model.keras", compile=False))
    assert ignores_padding(keras.models.clone_model(model))


@pytest.mark.parametrize("name", ["lost_mask_functional", "lost_mask_sequential"])
def test_a_file_from_before_masks_were_found_stays_as_it_was(name, tmp_path):
    old = keras.saving.load_model(Path(__file__).parents[1] / f"saved/v6/{name}.keras")
    clone = keras.models.clone_model(old)
    clone.set_weights(old.get_weights())
    clone.save(tmp_path / "again.keras")
    assert_close(keras.saving.load_model(tmp_path / "again.keras")(PADDED), old(PADDED))
    assert not ignores_padding(old)


def test_weights_from_a_model_that_found_no_mask_compute_what_they_did(tmp_path):
    path, old = tmp_path / "old.weights.h5", randomise(sequential(find_mask=False))
    old.save_weights(path)
    new, mended, later = sequential(), sequential(), sequential()
    with pytest.warns(UserWarning, match="no longer looks"):
        new.load_weights(path)
    assert_close(new(PADDED), old(PADDED))
    mended.set_weights(new.get_weights())
    mended.save_weights(path)
    later.load_weights(path)
    assert_close(later(PADDED), old(ALONE))


@pytest.mark.parametrize(
    ("step", "message"),
    [
        (UNKNOWN["sort"], r"the operation 'sort.*`mask=`.*`find_mask=False`"),
        (lambda x: Opaque(name="mine")(x), r"the layer 'mine' \(Opaque\).*supports_masking"),
        (lambda x: layers.Permute((2, 1), name="p")(x)[..., :3], r"the layer 'p' \(Permute\)"),
    ],
)
def test_wiring_stops_at_a_step_that_is_not_known(step, message):
    ids = keras.Input((7,), dtype="int32")
    x = layers.Dense(4)(step(embed(ids))) * 2
    with pytest.raises(ValueError, match=f"'pool' cannot tell.*lost at {message}"):
        pool(x)
    pool(x + Mix(find_mask=False)(x), mask=ops.any(x > 0, -1))


def test_a_nested_model_refuses_once_a_mask_reaches_it():
    inner = nested(lambda x: pool(ops.sort(x, axis=1)))
    x = keras.Input((None, 4))
    keras.Model(x, inner(x))(normal(1, 2, 4))
    with pytest.raises(ValueError, match="lost at the operation 'sort"):
        on_ids(inner)(PADDED)


def test_a_model_with_no_mask_is_wired_as_before():
    def operations(**options):
        image = keras.Input((4, 4, 3))
        x = Opaque()(ops.transpose(layers.Conv2D(2, 2)(image), (0, 2, 1, 3)))
        model = keras.Model(image, Pool(**options)(x))
        model(normal(1, 4, 4, 3))
        return [type(operation) for operation in model.operations]

    assert operations() == operations(find_mask=False)


def test_a_mask_of_pairs_is_not_taken_for_padding():
    class Own(keras.Layer):
        def call(self, x, mask):
            return ops.matmul(ops.cast(mask, "float32"), x)

    x, pairs = keras.Input((3, 3)), keras.Input((3, 3), dtype="bool")
    model = keras.Model([x, pairs], found(Own()(x, mask=pairs)))
    assert_close(model([normal(1, 3, 3), np.tri(3)[None] > 0]) > 0, bits("111"))


def test_a_summary_has_no_padding():
    def body(x):
        summary = layers.Dense(4)(layers.Flatten()(x))
        return found(layers.RepeatVector(2)(summary))

    assert_close(on_ids(body, 7)(PADDED), [[1, 1]])


def test_a_graph_deeper_than_pythons_stack_is_followed():
    x = embed(keras.Input((None,), dtype="int32"))
    for _ in range(1500):
        x = ops.maximum(x, x)
    with pytest.raises(ValueError, match="lost at the operation 'sort"):
        pool(ops.sort(x, axis=1))


class Block(keras.Layer):
    """A hand-written Transformer block, which may or may not take care of the mask."""

    def __init__(self, passes_on=False, **kwargs):
        super().__init__(**kwargs)
        self.supports_masking = passes_on
        self.norm, self.attention = layers.LayerNormalization(), Mix()

    def call(self, x):
        return x + self.attention(self.norm(x))


class Classifier(keras.Model):
    def __init__(self, careful, **options):
        super().__init__(name="classifier")
        self.embedding = layers.Embedding(9, 4, mask_zero=True)
        self.careful, self.pool = careful, Pool(**options)

    def call(self, ids):
        return self.pool(self.embedding(ids) * 2, mask=ids != 0 if self.careful else None)


def test_a_subclassed_model_that_drops_the_mask_is_refused():
    assert ignores_padding(Classifier(careful=True))
    assert not ignores_padding(Classifier(careful=False, find_mask=False))
    for run in (lambda model: model(PADDED), lambda model: model.predict_on_batch(PADDED)):
        with pytest.raises(ValueError, match=r"no mask in the `call` of 'classifier'.*`mask=`"):
            run(Classifier(careful=False))


@pytest.mark.filterwarnings("ignore:`build..` was called on layer")
@pytest.mark.parametrize("old", [True, False])
def test_layers_that_a_users_constructor_makes_load_as_they_were_saved(old, tmp_path):
    class Mine(keras.Model):
        def __init__(self, find_mask=True):
            super().__init__()

            def then_pool(*steps):
                return keras.Sequential([*steps, Pool(find_mask=find_mask)])

            self.embedding = layers.Embedding(9, 4, mask_zero=True)
            self.wired = then_pool(layers.Embedding(9, 4, mask_zero=True), layers.Conv1D(4, 2))
            self.nested = then_pool(layers.Conv1D(4, 2))
            if old:
                self.unknown = then_pool(layers.Embedding(9, 4, mask_zero=True), Opaque())
                self.pool = Pool(find_mask=find_mask)

        def call(self, ids):
            x = self.embedding(ids)
            refused_today = self.unknown(ids) + self.pool(x * 2) if old else 0
            return self.wired(ids) + self.nested(x) + refused_today

        def get_config(self):
            return {}

    model = Mine(find_mask=not old)
    assert ignores_padding(model) != old
    expected = model(PADDED)
    for _ in range(2):
        model.save(tmp_path / "mine.keras")
        model = keras.saving.load_model(tmp_path / "mine.keras", {"Mine": Mine})
        assert_close(model(PADDED), expected)


@pytest.mark.filterwarnings("ignore:`build..` was called on layer")
def test_hand_written_blocks_are_right_or_refused():
    assert ignores_padding(on_ids(lambda x: pool(Block()(x))))
    assert ignores_padding(on_ids(lambda x: pool(Block()(Block(passes_on=True)(x)))))
    with pytest.raises(ValueError, match=r"`call` of 'second'.*supports_masking"):
        on_ids(lambda x: Block(name="second")(Block()(x)))(PADDED)


@pytest.mark.filterwarnings("ignore:`build..` was called on layer")
def test_an_unpadded_sequence_beside_a_padded_one_is_let_through():
    class Captioner(keras.Layer):
        def __init__(self):
            super().__init__()
            self.block, self.attention = Block(), ka.LuongAttention()

        def call(self, words, patches):
            return self.attention(words, self.block(patches * 2))

    captioner = Captioner()
    for patches in (3, 7):  # In the second batch, there are as many words.
        output = captioner(embed(PADDED), normal(1, patches, 4))
        assert_close(ops.any(output != 0, -1), PADDED != 0)
