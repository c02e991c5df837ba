import numpy as np
import pytest
from harness import assert_close, assign, built, floats, normal

from keras_attn import RecurrentMemoryAttention


@pytest.mark.parametrize(
    ("episodes", "start", "expected"),
    [
        (1, "zeros", 1 / 2 * np.tanh(1)),
        (2, "zeros", 3 / 4 * np.tanh(1)),
        (2, "query", 3 / 4 * np.tanh(1) + 8 / 4),
    ],
)
def test_each_episode_moves_halfway_to_what_it_read(episodes, start, expected):
    # The weights are 3/4 and 1/4, so the context is 1; both gates of the GRU are 1/2.
    query, memory = floats([[8]]), floats([[[2], [-2]]])
    layer = RecurrentMemoryAttention(1, "linear", episodes=episodes, start=start)
    for variable in built(layer, query, memory).weights:
        variable.assign(np.full(variable.shape, variable.name == "start_kernel", "float32"))
    for scorer in layer.scorers:
        assign(scorer, kernel=np.log(3) / 4)
    assign(layer.cell, kernel=[0, 0, 1])

    output, weights = layer(query, memory, return_attention_scores=True)
    assert_close(weights, [[[3 / 4, 1 / 4]] * episodes])
    assert_close(output, [[expected]])


@pytest.mark.parametrize(("score", "alike"), [("tanh", False), ("linear", True)])
def test_only_the_tanh_score_lets_two_queries_read_one_memory_differently(score, alike):
    queries, memory = normal(2, 3), np.repeat(normal(1, 5, 7), 2, axis=0)
    layer = built(RecurrentMemoryAttention(11, score), queries, memory)
    output, weights = layer(queries, memory, return_attention_scores=True)
    assert output.shape == (2, 11)
    assert np.allclose(weights[0], weights[1], atol=1e-3) == alike
