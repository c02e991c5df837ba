"""Drawn combinations of options, on every path and step by step, against the NumPy equations."""

import contextlib
import dataclasses
import random
from unittest import mock

import keras
import numpy as np
import pytest
import reference as ref
from harness import arrays, assert_close, built, normal

import keras_attn as ka
from keras_attn.ops.fast import bands, bins, flash, packing, paths
from keras_attn.testing import backends

BACKEND = keras.backend.backend()
BATCH, STEPS, WIDTH, HEADS = 3, 11, 5, 6
CHOICES = {
    "alignment": ["softmax", "sparsemax", "entmax15"],
    "position_bias": [None, "alibi", "table"],
    "window": [None, 2],
    "rotary_base": [None, 50.0],
    "scale": [None, 0.8],
    "softcap": [None, 1.5],
    "qk_norm": [False, True],
    "use_gate": [False, True],
    "use_bias": [False, True],
    "value_dim": [None, 3],
    "num_key_value_heads": [None, 2],
    "normalization": ["layer", "rms"],
    "gated": [False, True],
    "norm_first": [False, True],
    "causal": [False, True],
    "segments": [False, True],
    "bias": [False, True],
}
ONLY_SHAPES = ("use_bias", "value_dim", "num_key_value_heads")  # The equations read the weights.
# For tests whose cost is in tracing and compiling, where these options would only add to it.
LEAN = dict.fromkeys(("qk_norm", "use_gate", "use_bias", "gated"), False) | {"alignment": "softmax"}
BIASES = {"alibi": ref.alibi, "table": ref.clipped_table}
on_tensorflow = pytest.mark.skipif(BACKEND != "tensorflow", reason="needs graphs")


def seeds(count):
    """JAX compiles for seconds, so it takes the first."""
    return pytest.mark.parametrize("seed", range(1 if BACKEND == "jax" else count))


@dataclasses.dataclass
class Drawn:
    """A block with random options, and a batch with padding anywhere and NaN under it."""

    options: dict
    block: ka.TransformerBlock
    x: np.ndarray
    mask: np.ndarray
    segments: np.ndarray | None
    bias: np.ndarray | None

    def run(self, x, bias=None, **options):
        extras = {"segment_ids": self.segments, "attention_bias": bias}
        return self.block(x, mask=self.mask, **extras, **options)

    def expect(self, moves=None, bias=None):
        """Each text by itself, with no padding."""
        w, bias = ref.Weights(self.block, moves), self.bias if bias is None else bias
        options = {name: x for name, x in self.options.items() if name not in ONLY_SHAPES}
        options["position_bias"] = BIASES.get(options["position_bias"])
        texts = np.zeros(self.mask.shape) if self.segments is None else self.segments
        output, weights = np.zeros(self.x.shape), np.zeros((BATCH, HEADS, STEPS, STEPS))
        for b, text in {(b, texts[b, t]) for b, t in zip(*self.mask.nonzero(), strict=True)}:
            own = np.flatnonzero(self.mask[b] & (texts[b] == text))
            pairs = np.ix_(range(HEADS), own, own)
            if bias is not None:
                allowed = np.isfinite(bias[b][pairs][0])
                options |= {"bias": np.where(allowed, bias[b][pairs], 0), "allowed": allowed}
            found = ref.block(w, self.x[b, own].astype("float64"), heads=HEADS, **options)
            output[b, own], weights[b][pairs] = found
        return output, weights


def draw(seed, extras=True, **fixed):
    """Within a hundred, three seeds in a row take every value of every option."""
    first, rng = random.Random(seed // 100).randrange, np.random.default_rng(seed)
    options = {name: x[(first(6) + seed) % len(x)] for name, x in CHOICES.items()} | fixed
    has_segments, has_bias = (options.pop(name) and extras for name in ("segments", "bias"))
    base = options.pop("rotary_base")
    options |= {"key_dim": 4, **({"rotary": True, "rotary_base": base} if base else {})}
    table = {"position_bias": ka.RelativePositionBias(3)}
    given = options | (table if options["position_bias"] == "table" else {})
    x, mask = normal(BATCH, STEPS, WIDTH, seed=seed), rng.random((BATCH, STEPS)) < 0.8
    x[~mask] = np.nan
    segments = rng.integers(-1, 2, mask.shape) if has_segments else None
    bias = None
    if has_bias:
        bias = normal(BATCH, HEADS, STEPS, STEPS, seed=seed)
        bias[np.broadcast_to(rng.random((BATCH, 1, STEPS, STEPS)) < 0.2, bias.shape)] = -np.inf
    block = ka.TransformerBlock(HEADS, 7, kernel_initializer="zeros", **given)
    return Drawn(options, built(block, x), x, mask, segments, bias)


@contextlib.contextmanager
def as_if_long():
    limits = dict.fromkeys(paths.LIMITS, paths.Limits(8, HEADS * STEPS * 6, 4))
    with (
        mock.patch.dict(paths.LIMITS, limits),
        mock.patch.object(paths, "bands_pay", return_value=True),
        mock.patch.object(bands, "bands_pay", return_value=True),
        mock.patch.object(bands, "band_size", return_value=4),
    ):
        yield


def at_once(function):
    """JAX would otherwise compile every operation by itself."""
    return pytest.importorskip("jax").jit(function)() if BACKEND == "jax" else function()


def with_gradients(drawn):
    tensors = [drawn.x] if drawn.bias is None else [drawn.x, drawn.bias]
    variables = drawn.block.trainable_weights
    return backends.differentiate(lambda x: [drawn.run(*x)], tensors, variables)


def assert_right(drawn, outputs, gradients):
    """The output, and the loss's slope along the gradient of a kernel, the table and the bias."""
    assert_close(outputs[0], drawn.expect()[0], 1e-4)
    variables, gradients = drawn.block.trainable_weights, arrays(gradients)
    assert all(np.isfinite(x).all() for x in gradients)

    def check(name, slope, moved):
        size = np.linalg.norm(slope)
        up, down = (np.sin(moved(h * slope / size)[0] + 1).sum() for h in (1e-5, -1e-5))
        assert (up - down) / 2e-5 == pytest.approx(size, rel=2e-3), name

    for variable, slope in zip(variables, gradients[-len(variables) :], strict=True):
        if variable.name in ("qkv_kernel", "table"):
            check(variable.name, slope, lambda step, key=id(variable): drawn.expect({key: step}))  # noqa: B008
    if drawn.bias is not None:
        check("attention_bias", gradients[1], lambda step: drawn.expect(bias=drawn.bias + step))


@seeds(3)
def test_the_plain_path_and_its_weights(seed, paths_taken):
    drawn = draw(seed)
    assert_right(drawn, *with_gradients(drawn))
    _, weights = at_once(lambda: drawn.run(drawn.x, drawn.bias, return_attention_scores=True))
    assert_close(weights, drawn.expect()[1], 1e-4)
    assert paths_taken == []


@seeds(3)
def test_in_blocks(seed, paths_taken):
    drawn = draw(100 + seed, window=None if seed % 2 else 2)
    with as_if_long():
        assert_right(drawn, *with_gradients(drawn))
    assert "blocks" in paths_taken


@seeds(2)
def test_in_bands(seed, paths_taken):
    drawn = draw(200 + seed, extras=False, window=2)
    with as_if_long():
        assert_right(drawn, *with_gradients(drawn))
    assert paths_taken[0] == "bands"


@pytest.mark.skipif(BACKEND == "jax", reason="JAX needs fixed shapes")
@seeds(3)
def test_packed(seed, paths_taken, monkeypatch):
    """Every other batch is taken to be long, so that its groups run in blocks or bands."""
    monkeypatch.setattr("keras_attn.layers.core.real_tokens.is_long_and_causal", lambda *_: False)
    drawn = dataclasses.replace(draw(700 + seed), bias=None)
    long = as_if_long() if seed % 2 else contextlib.nullcontext()
    with long, mock.patch.dict(packing.LEAST_WORK, eagerly=0):
        assert_right(drawn, *with_gradients(drawn))
    assert paths_taken[0] == "groups"
    assert bool({"blocks", "bands"} & set(paths_taken)) == seed % 2


@on_tensorflow
@pytest.mark.slow
def test_compiled(paths_taken):
    drawn = draw(300, position_bias="table", segments=True, bias=True)
    drawn.block.self_attention.jit_compile = True
    assert_right(drawn, *backends.trace(lambda: with_gradients(drawn), [])())
    assert "compiled" in paths_taken


@on_tensorflow
@pytest.mark.slow
def test_in_a_graph_of_unknown_sizes(paths_taken):
    drawn = draw(400, position_bias="table", window=None, segments=True, bias=True, **LEAN)
    given = {name: getattr(drawn, name) for name in ("x", "mask", "segments", "bias")}
    shapes = {
        name: [None if n in (BATCH, STEPS) else n for n in x.shape] for name, x in given.items()
    }
    symbols = {name: keras.KerasTensor(shapes[name], x.dtype.name) for name, x in given.items()}
    with as_if_long():
        graph = backends.trace(lambda x: with_gradients(dataclasses.replace(drawn, **x)), [symbols])
    assert_right(drawn, *graph(given))
    assert "blocks" in paths_taken


@on_tensorflow
@pytest.mark.slow
def test_by_flash_attention_with_a_learnt_bias(paths_taken, monkeypatch):
    monkeypatch.setattr(flash, "_SIDE", 4)
    plain = LEAN | {"softcap": None, "window": None, "num_key_value_heads": 2}
    drawn = draw(800, extras=False, position_bias="table", causal=True, **plain)
    with as_if_long():
        assert_right(drawn, *backends.trace(lambda: with_gradients(drawn), [])())
    assert paths_taken == ["flash"]


@seeds(3)
def test_step_by_step(seed):
    drawn = draw(500 + seed, extras=False, causal=True)
    pieces, expected = [slice(5), 5, slice(6, STEPS)], drawn.expect()[0]

    def outputs():
        cache = drawn.block.init_cache(BATCH, STEPS + 2)
        for piece in pieces:
            y, cache = drawn.block.step(drawn.x[:, piece], cache, mask=drawn.mask[:, piece])
            yield y

    for piece, y in zip(pieces, at_once(lambda: list(outputs())), strict=True):
        assert_close(y, expected[:, piece], 1e-4)


@on_tensorflow
@pytest.mark.parametrize("seed", range(3))
def test_in_a_beam_search_whose_hypotheses_share_a_cache(seed):
    """The rows of the batch are the hypotheses, and each step takes them in another order."""
    drawn = draw(600 + seed, extras=False, causal=True)
    drawn.x, drawn.mask = normal(BATCH, STEPS, WIDTH), np.ones((BATCH, STEPS), bool)
    cache = {name: x[:, :, :0] for name, x in drawn.block.init_cache(1, 1).items() if x.ndim == 4}
    owners, expected = [], drawn.expect()[0]
    for index in range(5):
        order = np.roll(np.arange(BATCH), index)
        owners += list(order)
        seen = order[:, None] == np.array(owners)
        y, cache = drawn.block.branch(drawn.x[None, order, index], cache, index, seen[None])
        assert_close(y[0], expected[order, index], 1e-4)


@pytest.fixture
def compiled(monkeypatch):
    """Compiles a function with XLA, where rows of any size go into bins."""
    monkeypatch.setattr(bins, "LEAST_WORK", 0)
    monkeypatch.setattr(bins, "_FEWEST_ROWS", 0)
    if BACKEND == "tensorflow":
        return lambda function, *inputs: backends.trace(function, [*inputs], jit_compile=True)
    return lambda function, *_: pytest.importorskip("jax").jit(function)


@pytest.mark.skipif(BACKEND == "torch", reason="about XLA")
@pytest.mark.slow
def test_bins_drop_anew_in_each_turn_and_batch_and_alike_in_the_gradient(compiled):
    x, mask = np.tile(normal(1, 12, 2), (6, 1, 1)), np.tile(np.arange(12) < 6, (6, 1))
    layer = built(ka.MultiHeadSelfAttention(1, dropout=0.5, seed=1), x)
    state = layer.seed_generator.state

    def run(x, seed):
        with keras.StatelessScope([(state, seed)]) as scope:
            return layer(x, mask=mask, training=True), scope.get_current_value(state)

    def with_slope(x, seed):
        return run(x, seed), backends.differentiate(lambda x: [run(x[0], seed)[0]], [x], [])[1][0]

    seed = keras.ops.convert_to_numpy(state)
    step = compiled(with_slope, keras.Input((12, 2)), keras.KerasTensor((2,), state.dtype))
    (first, later_seed), slope = step(x, seed)
    both = np.concatenate(arrays([first, step(x, later_seed)[0][0]]))
    assert len(np.unique(both.round(4), axis=0)) == 12
    move = 0.01 * np.asarray(slope) / np.linalg.norm(slope)
    up, down = (np.sin(arrays(step(x + d, seed)[0][0])[0] + 1).sum() for d in (move, -move))
    assert (up - down) / 0.02 == pytest.approx(np.linalg.norm(slope), rel=5e-3)


@pytest.mark.skipif(BACKEND == "torch", reason="about XLA")
@pytest.mark.slow
def test_under_fixed_shapes_short_rows_share_a_bin(compiled):
    drawn = draw(900, extras=False, position_bias="table", causal=True, **LEAN)
    full = dataclasses.replace(drawn, x=np.nan_to_num(drawn.x), mask=np.ones_like(drawn.mask))
    drawn.mask &= np.arange(STEPS) % 2 == np.arange(BATCH)[:, None] % 2
    assert drawn.mask.sum(1).max() + drawn.mask.sum(1).min() <= STEPS

    def run(x, mask):
        return with_gradients(dataclasses.replace(drawn, x=x, mask=mask))

    with mock.patch.object(bins, "_starts", wraps=bins._starts) as binned:
        run = compiled(run, keras.Input((STEPS, WIDTH)), keras.Input((STEPS,), dtype="bool"))
        for batch in (drawn, full):
            assert_right(batch, *run(batch.x, batch.mask))
        spoilt = np.where(np.arange(BATCH)[:, None, None] == 0, np.float32("nan"), drawn.x)
        assert_close(run(spoilt, drawn.mask)[0][0][1:], drawn.expect()[0][1:], 1e-4)
    assert binned.call_count == 1


@pytest.mark.skipif(BACKEND == "torch", reason="about XLA")
@pytest.mark.slow
def test_drop_path_draws_for_each_row_though_all_would_fit_one_bin(compiled):
    x, mask = np.tile(normal(1, 12, 4), (12, 1, 1)), np.tile(np.arange(12) < 1, (12, 1))
    block = built(ka.TransformerBlock(1, 3, dropout=0.0, drop_path=0.5, seed=1), x)

    def run(x):
        with keras.StatelessScope():
            return block(x, mask=mask, training=True)

    (y,) = arrays(compiled(run, keras.Input((12, 4), 12))(x))
    assert len(np.unique(y.round(3), axis=0)) > 1


@pytest.mark.skipif(BACKEND == "torch", reason="about XLA")
def test_rows_go_longest_first_into_the_first_bin_with_room():
    starts = bins._starts(keras.ops.convert_to_tensor([2, 7, 0, 5, 3], "int32"), 10)
    assert_close(starts, [15, 0, 10, 10, 7])
