"""Every layer against the rules of `keras_attn.testing`, on any backend.

All backends are held to the same NumPy equations, so they agree with each other. A rule about code
that the backends share is tried on every layer on one of them, and on a few layers on the others.
The rules about graphs are in test_contract_graphs.py, and `quantizing` in test_weight_options.py.
"""

import keras
import pytest
from layer_cases import CASES, LAYERS, QUERY_CASES, class_of, each

import keras_attn

BACKEND = keras.backend.backend()
ARITHMETIC = ("values", "padding", "gradients")
EXTREMES = ("empty", "mixed_precision")
CALLS = ("rows", "mask_by_hand", "refusals", "list_of_inputs")
MODELS = ("shapes", "mask_flow", "config", "saving", "dropout")

# The other rows only put these together.
DISTINCT = [*LAYERS | QUERY_CASES, "self_alibi", "positions", "pooling_sparse", "luong_lstm_local"]
# Pairs of rows and the rules that they are held to.
PLAN = {
    "tensorflow": [
        (CASES, ARITHMETIC),
        (LAYERS, (*EXTREMES, *CALLS, "float64", "attribution")),
        (["sparse", "mlp", "location", "self_alibi", "positions"], (*EXTREMES, "float64")),
        (["own_score"], (*MODELS, "fit", "changed_policy")),
        (["stack_of_one"], ("shapes", "saving", "legacy_h5")),
        (["pooling"], ("gradient_penalty", "empty_in_float64", "masks_in_a_graph")),
        (["block"], ("gradient_penalty",)),
        (["general", "positions"], ("masks_in_a_graph", "scaled_inputs")),
    ],
    "torch": [
        (DISTINCT, (*ARITHMETIC, *EXTREMES)),
        (LAYERS, MODELS),
        (["own_score", "block"], (*CALLS, "scaled_inputs", "quantizing")),
        (["stack"], (*EXTREMES, "config")),
        (["cross_options", "hierarchical_gru"], ("config",)),
        (["stack_of_one", "luong_lstm_local"], ("freezing", "mask_flow")),
        (["encoder"], ("changed_policy",)),
    ],
    "jax": [  # It compiles each operation for each shape, at ten times the cost.
        ([*LAYERS, "sparse", "pooling_sparse", "self_alibi"], ("padding", "gradients")),
        (["own_score"], ("values", "fit", "freezing", "quantizing", *EXTREMES, *CALLS, *MODELS)),
    ],
}[BACKEND]


def applies(name, rule):
    case = CASES[name]
    no_attention = rule in ("dropout", "attribution") and not case.attends
    one_input = rule == "list_of_inputs" and len(case.inputs) == 1
    return not (no_attention or one_input or rule in case.skip)


def rows(wanted):
    """Each row with those of its rules that are wanted. One check shares its work among them."""
    for name in CASES:
        planned = {rule for names, rules in PLAN if name in names for rule in rules}
        if rules := {rule for rule in planned if wanted(rule) and applies(name, rule)}:
            yield pytest.param(CASES[name], rules, id=name)


def test_the_table_holds_every_public_layer():
    parts = {"CustomScore", "PositionBias", "RelativePositionBias"}  # Rows hold them as options.
    exported = [getattr(keras_attn, name) for name in keras_attn.__all__ if name not in parts]
    layers = {x for x in exported if isinstance(x, type) and ".layers." in x.__module__}
    assert layers == set(map(class_of, LAYERS.values()))


@pytest.mark.parametrize(("case", "rules"), list(rows(lambda rule: rule in ARITHMETIC)))
def test_equals_its_equations_under_padding(case, rules):
    assert set(case.check(*rules)) == rules


@pytest.mark.parametrize(("case", "rules"), list(rows(lambda rule: rule not in ARITHMETIC)))
def test_keeps_the_other_rules(case, rules):
    assert set(case.check(*rules)) == rules


@each({name: case for name, case in LAYERS.items() if applies(name, "dropout")})
def test_wrong_settings_are_refused(case):
    for name, value in [("dropout", 1.0), ("dropout", -0.1), ("jit_compile", "on"), ("seed", 0.5)]:
        with pytest.raises(ValueError, match=f"`{name}`.*{name}={value!r}"):
            case.make(**{name: value})
