from unittest import mock

import keras
import numpy as np

from keras_attn import Tokenizer, TransformerTranslator


def test_a_shape_that_keeps_coming_is_compiled_and_answers_alike(monkeypatch):
    keras.utils.set_random_seed(0)
    tokenizer = Tokenizer.train(["one two three four 一二三四"] * 9)
    model = TransformerTranslator(tokenizer, width=32, num_layers=2, ff_dim=32)
    model.decoder.norm.gamma.assign(np.resize([1.0, -1.0], 32))  # Or it repeats one token.
    compiled = mock.Mock(wraps=model.compiled_search)
    monkeypatch.setattr(TransformerTranslator, "compiled_search", compiled)
    texts = ["one two three", "", "four"]
    answers = [model.translate(texts) for _ in range(8)]
    assert not compiled.called
    assert len(set(answers[0][0])) > 2
    assert answers[0] == [model.translate(text)[0] for text in texts]
    assert answers[0][1] == ""
    assert model.translate(texts) == answers[0]
    assert compiled.call_count == 1
