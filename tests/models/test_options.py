import gc
import warnings
import weakref

import keras
import pytest
import tensorflow as tf
from five_models import TEXTS, make

from keras_attn import TextClassifier
from keras_attn.text.models.search import Hypotheses


@pytest.mark.parametrize(("name", "option"), [("text", "heads"), ("recurrent", "window")])
def test_an_option_without_effect_warns_but_not_on_loading(name, option, tmp_path):
    with pytest.warns(UserWarning, match=f"`{option}` has no effect with a.*='(lstm|bahdanau)'"):
        make(name, **{option: 2}).save(tmp_path / "model.keras")
    with warnings.catch_warnings(action="error", category=UserWarning):
        assert getattr(keras.saving.load_model(tmp_path / "model.keras"), option) == 2


def test_an_option_with_effect_is_silent():
    assert make("text", architecture="structured", heads=2).pooling.hops == 2
    assert make("recurrent", attention="local", window=2).decoder.attention.window == 2


def test_subwords_with_vectors_warns_only_if_the_user_asked():
    options = {"vectors": {"good": [1, 0]}, "width": 2, "units": 1}
    TextClassifier.for_corpus(TEXTS, [0, 1, 0], **options)
    with pytest.warns(UserWarning, match="`subwords` has no effect with `vectors`"):
        TextClassifier.for_corpus(TEXTS, [0, 1, 0], subwords=True, **options)


def test_a_translator_keeps_only_its_latest_graphs(monkeypatch):
    model, graphs = make("recurrent"), weakref.WeakSet()

    def search(self, source, *options):
        graphs.add(tf.compat.v1.get_default_graph())
        return Hypotheses(source, source[:, 0])

    monkeypatch.setattr(type(model), "search", search)  # The real one takes seconds to trace.
    for length in range(1, 13):
        assert model.translate("food", max_length=length) == ["food"]
    gc.collect()
    assert 0 < len(graphs) <= 6
