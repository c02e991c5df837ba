"""Text models that predict without tracing, which costs seconds. The tests of exports do trace."""

import pytest

from keras_attn.text import graphs


@pytest.fixture
def eagerly(monkeypatch):
    def untraced(method, specs, options, *rest):
        return lambda inputs: method(inputs, *options)

    monkeypatch.setattr(graphs, "_trace", untraced)
