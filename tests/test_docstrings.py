"""`help()` on a public name gives its arguments, its shapes and an example that runs."""

import doctest
import fnmatch
import inspect
import re
from pathlib import Path

import keras
import numpy as np
import pytest

import keras_attn
import keras_attn.testing
from keras_attn.layers.core.base import MaskedLayer

PUBLIC = {
    name: getattr(module, name)
    for module in (keras_attn, keras_attn.testing)
    for name in module.__all__
    if callable(getattr(module, name))
} | {"Pattern": keras_attn.patterns.Pattern}
SELF_EXPLANATORY = {"self", "name", "dtype", "training", "sublayers", "inputs", "query", "value"}
# These train, export or download, so their examples are only compiled.
SLOW = {"KeepBest", "Reinforce", "export", "faithfulness"}
TEXT_MODELS = {name for name in PUBLIC if name.endswith(("Classifier", "Translator", "pretrained"))}


def arguments(function):
    found = inspect.signature(function).parameters.values()
    return {x.name for x in found if x.kind not in (x.VAR_KEYWORD, x.VAR_POSITIONAL)}


@pytest.mark.parametrize("name", PUBLIC)
def test_every_argument_is_described(name):
    public = PUBLIC[name]
    text = public.__doc__.partition("Example:")[0]
    wanted = arguments(public.__init__ if inspect.isclass(public) else public)
    is_layer = inspect.isclass(public) and issubclass(public, MaskedLayer)
    if is_layer and not issubclass(public, keras_attn.PositionBias):
        assert set(public.config_keys) <= wanted, "The signature must name every argument."
        wanted |= arguments(public.call)
        assert "`(batch, " in text.partition("\n\nArgs:")[0]
    lists = re.findall(r"(?m)^ {4,8}((?:[\w*]+,\s+)*[\w*]+):", text)
    listed = re.findall(r"\w+\*?", " ".join(lists))  # `kernel_*` stands for all that start so.
    described = {name for pattern in listed for name in fnmatch.filter(wanted, pattern)}
    assert wanted - SELF_EXPLANATORY - described == set()


@pytest.mark.parametrize("name", [name for name in PUBLIC if name not in TEXT_MODELS])
def test_the_example_runs(name, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    names = {"keras": keras, "keras_attn": keras_attn, "np": np, "Path": Path}
    test = doctest.DocTestParser().get_doctest(PUBLIC[name].__doc__, names, name, None, 0)
    assert any(name in example.source for example in test.examples)
    if name in SLOW:
        compile("".join(example.source for example in test.examples), name, "exec")
    else:
        assert not doctest.DocTestRunner().run(test).failed


def test_help_on_check_layer_says_what_each_rule_asks():
    assert "rows: Rows of a batch never mix" in keras_attn.testing.check_layer.__doc__
