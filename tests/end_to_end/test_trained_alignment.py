import keras
import numpy as np

from keras_attn import RecurrentTranslator, Tokenizer, WarmupDecay


def test_a_translator_that_reverses_its_input_aligns_on_the_anti_diagonal():
    random = np.random.default_rng(0)
    names = [first + rest for first in "bcdfg" for rest in ("an", "en", "in", "on")]
    rows = [random.choice(names, random.integers(3, 7), replace=False) for _ in range(6020)]
    sources, targets = ([" ".join(row[::way]) for row in rows] for way in (1, -1))
    keras.utils.set_random_seed(0)
    translator = RecurrentTranslator(Tokenizer.train(sources[:200]), width=24, units=32, dropout=0)
    batches = translator.dataset(sources[20:], targets[20:], batch_tokens=200)
    rate = WarmupDecay(1.5e-2, 30, total_steps=3 * len(batches))
    translator.compile(keras.optimizers.Adam(rate, global_clipnorm=1.0))
    translator.fit(batches, epochs=3, verbose=0, shuffle=False)

    explained = translator.explain(sources[:20], max_length=8)
    right = [x for x, target in zip(explained, targets, strict=False) if x.prediction == target]
    assert len(right) >= 18
    assert all(x.target_tokens[:-1] == x.tokens[-2::-1] for x in right)
    # Less the end tokens and mirrored, the anti-diagonal is the diagonal.
    mirrored = [x.weights[:-1, -2::-1] for x in right]
    peaks = np.concatenate([m.argmax(axis=1) == np.arange(len(m)) for m in mirrored])
    assert peaks.mean() > 0.9
    assert np.concatenate([np.diag(m) for m in mirrored]).mean() > 0.5
