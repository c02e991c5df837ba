"""A `(batch, height, columns, width)` grid is read row by row."""

import keras
import numpy as np
import pytest
from harness import MaskProbe, assert_close, normal
from layer_cases import CASES, each

import keras_attn as ka


@each(CASES, "self_alibi", "block", "positions", "positions_learned", "pooling", "structured")
def test_a_grid_equals_the_equations_on_its_rows_in_a_line(case):
    layer, ((x,), masks) = case.layer(), case.batch(np.nan, k=6)
    grid, mask = x.reshape(len(x), 2, 3, -1), masks["mask"].reshape(-1, 2, 3)
    output, *weights = case.run(layer, [grid], {"mask": mask})
    expected, *expected_weights = case.expect(layer, [x], masks)
    if case.keeps_mask:
        expected = expected.reshape(len(x), 2, 3, -1)
        assert_close(MaskProbe()(output), mask)
    for pair in zip([output, *weights], [expected, *expected_weights], strict=True):
        assert_close(*pair)


def test_a_model_of_images_of_any_size():
    layers = [ka.PositionalEncoding(), ka.TransformerStack(1, 2, 3, norm_first=True)]
    model = keras.Sequential([keras.Input((None, None, 4)), keras.layers.Masking(), *layers])
    images = normal(2, 3, 5, 4)
    assert model.output_shape == (None, None, None, 4)
    framed = np.pad(images, [(0, 0), (0, 1), (2, 0), (0, 0)])
    assert_close(model.predict(framed, verbose=0)[:, :3, 2:], model(images))


@pytest.mark.parametrize("options", [{"causal": True}, {"window": 2}])
def test_what_needs_a_line_is_refused(options):
    with pytest.raises(ValueError, match=f"{next(iter(options))}.*is a grid"):
        ka.TransformerBlock(2, 3, **options)(normal(1, 2, 3, 4))
