"""What the benchmarks cover."""

from pathlib import Path

import keras

import keras_attn


def test_every_public_layer_has_a_row_to_compile_for_a_gpu(monkeypatch):
    monkeypatch.syspath_prepend(Path(__file__).parents[1] / "benchmarks")
    from workloads.every_layer import ROWS

    public = {name: getattr(keras_attn, name) for name in keras_attn.__all__}
    classes = {name: x for name, x in public.items() if isinstance(x, type)}
    layers = {name for name, x in classes.items() if issubclass(x, keras.Layer)}
    models = {name for name in layers if issubclass(classes[name], keras.Model)}
    rows = {name.split()[0].rstrip(",") for name in ROWS}
    assert layers - models - {"CustomScore", "PositionBias"} == rows  # Those two are bases.
