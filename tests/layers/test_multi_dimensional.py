import numpy as np
import pytest
from harness import assert_close, assign, built, floats, normal

from keras_attn import MultiDimensionalAttention

LN3 = np.log(3)


@pytest.mark.parametrize(
    ("score", "options", "weights"),
    [
        ("bilinear", {}, {"kernel": [[[LN3]], [[-LN3]]]}),
        (
            "additive",
            {"units": 1},
            {"query_kernel": 0, "key_kernel": 99, "bias": 0, "output_kernel": [LN3, -LN3]},
        ),
    ],
)
def test_each_group_weighs_its_own_slice(score, options, weights):
    # The first group's scores are ln 3 and 0, the second's -ln 3 and 0.
    query, key, value = floats([[[1]]]), floats([[[1], [0]]]), floats([[[4, 8, 4, 8], [0] * 4]])
    layer = built(MultiDimensionalAttention(2, score, **options), query, value, key)
    assign(layer.scorer, **weights)
    context, weights = layer(query, value, key, return_attention_scores=True)
    assert_close(weights, [[[[3 / 4, 1 / 4]], [[1 / 4, 3 / 4]]]])
    assert_close(context, [[[3, 6, 1, 2]]])


@pytest.mark.parametrize("groups", [1, 7])
def test_one_group_and_one_for_each_feature_both_keep_the_axis(groups):
    value = normal(2, 5, 7)
    layer = MultiDimensionalAttention(groups)
    context, weights = layer(normal(2, 3, 11), value, return_attention_scores=True)
    assert weights.shape == (2, groups, 3, 5)
    assert_close(context, np.einsum("bdqk,bkd->bqd", np.broadcast_to(weights, (2, 7, 3, 5)), value))


def test_groups_must_divide_the_values_width():
    with pytest.raises(ValueError, match=r"`groups` must divide.*7.*groups=2"):
        MultiDimensionalAttention(2)(normal(1, 3, 4), normal(1, 3, 7))
