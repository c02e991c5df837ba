"""Every layer against the rules of `keras_attn.testing`, on any backend.

All backends are held to the same NumPy equations, so they agree with each other. The rules about
graphs are in test_contract_graphs.py, and `quantizing` is in test_weight_options.py.
"""

import keras
import pytest
from layer_cases import CASES, LAYERS, QUERY_CASES, class_of, each

import keras_attn

BACKEND = keras.backend.backend()
ARITHMETIC = ("values", "padding", "gradients")
EXTREMES = ("empty", "mixed_precision", "float64")
OF_A_LAYER = (
    *("shapes", "rows", "mask_flow", "mask_by_hand", "refusals", "list_of_inputs"),
    *("dropout", "attribution"),
)
FILES = ("config", "saving")
ONLY_TENSORFLOW = {
    *("float64", "empty_in_float64", "masks_in_a_graph", "attribution", "gradient_penalty")
}


def applies(name, rule):
    case = CASES[name]
    no_attention = rule in ("dropout", "attribution") and not case.attends
    one_input = rule == "list_of_inputs" and len(case.inputs) == 1
    elsewhere = rule in ONLY_TENSORFLOW and BACKEND != "tensorflow"
    return not (no_attention or one_input or elsewhere or rule in case.skip)


def pairs(names, *rules, marks=()):
    found = [(name, rule) for name in names for rule in rules if applies(name, rule)]
    return [pytest.param(*pair, marks=marks) for pair in found]


# The other rows only put these together.
DISTINCT = [*LAYERS | QUERY_CASES, "self_alibi", "positions", "pooling_sparse", "luong_lstm_local"]
slow = pytest.mark.slow
if BACKEND == "jax":  # It compiles each operation for each shape, at ten times the cost.
    PAIRS = [
        *pairs(DISTINCT, "padding"),
        *pairs(["own_score"], "values", "empty", "mixed_precision", "fit", *OF_A_LAYER, *FILES),
        *pairs(["own_score", "block", "predictive", "sparse", "bahdanau_gru"], "gradients"),
        *pairs(["block"], "freezing", "changed_policy", "quantizing"),
    ]
else:
    PAIRS = [
        *pairs(CASES, *ARITHMETIC),
        *pairs(DISTINCT, *EXTREMES),
        *pairs(["stack"], *EXTREMES, marks=slow),
        *pairs(LAYERS, *OF_A_LAYER),
        *pairs(LAYERS if BACKEND == "tensorflow" else ["own_score", "stack_of_one"], *FILES),
        # These rules try code that the layers share, on each way of holding sublayers and masks.
        *pairs(["own_score"], "fit", "changed_policy"),
        *pairs(["bahdanau", "block"], "gradient_penalty", "scaled_inputs", "empty_in_float64"),
        *pairs(["general", "pooling", "positions"], "masks_in_a_graph", "scaled_inputs"),
        *pairs(["stack_of_one"], "freezing", "legacy_h5"),
        *pairs(["luong_lstm_local"], "freezing", "mask_flow", marks=slow),
        *pairs(["encoder"], "changed_policy", marks=slow),
        *pairs(["stack", "cross_options", "hierarchical_gru"], "config", marks=slow),
        *pairs(["block"] if BACKEND == "torch" else [], "quantizing"),
    ]


def test_the_table_holds_every_public_layer():
    parts = {"CustomScore", "PositionBias", "RelativePositionBias"}  # Rows hold them as options.
    exported = [getattr(keras_attn, name) for name in keras_attn.__all__ if name not in parts]
    layers = {x for x in exported if isinstance(x, type) and ".layers." in x.__module__}
    assert layers == set(map(class_of, LAYERS.values()))


@pytest.mark.parametrize(("name", "rule"), PAIRS)
def test_keeps_the_rule(name, rule):
    assert CASES[name].check(rule) == [rule]


@each({name: case for name, case in LAYERS.items() if applies(name, "dropout")})
def test_wrong_settings_are_refused(case):
    for name, value in [("dropout", 1.0), ("dropout", -0.1), ("jit_compile", "on"), ("seed", 0.5)]:
        with pytest.raises(ValueError, match=f"`{name}`.*{name}={value!r}"):
            case.make(**{name: value})
