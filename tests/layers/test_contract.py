"""Every layer against the rules of `keras_attn.testing`, on any backend.

All backends are held to the same NumPy equations, so they agree with each other. Pairs of a layer
and a rule that would repeat another pair's work run only under `--every-rule`.
"""

import keras
import pytest
from layer_cases import CASES, VARIANTS, each

import keras_attn
from keras_attn.testing import OPTIONAL_RULES, RULES

pytestmark = pytest.mark.filterwarnings("error::UserWarning")
BACKEND = keras.backend.backend()
GRAPHS = ("graph", "xla", "export")  # Checked in test_contract_graphs.py.
ARITHMETIC = ("values", "padding", "gradients", "empty", "rows", "mixed_precision", "float64")
ONLY_TENSORFLOW = (
    "float64",
    "empty_in_float64",
    "masks_in_a_graph",
    "attribution",
    "gradient_penalty",
)
# For the rules that save or trace, the rows that differ in how they hold sublayers and masks.
COSTLY = {
    "freezing": ("stack", "bahdanau", "bahdanau_gru", "hierarchical_gru", "memory"),
    "changed_policy": ("block_decoder", "own_score", "hierarchical_gru"),
    "quantizing": ("block_decoder", "stack", "own_score", "luong_lstm_local", "hierarchical_gru"),
    "legacy_h5": ("stack", "luong_lstm_local"),
    "masks_in_a_graph": ("general", "pooling", "positions"),
    "gradient_penalty": ("bahdanau", "block"),
    "scaled_inputs": ("bahdanau", "block", "pooling", "positions", "memory_linear"),
    "empty_in_float64": ("bahdanau", "reinforce", "block", "pooling"),
}


def applies(name, rule):
    case = CASES[name]
    elsewhere = rule in GRAPHS or (rule in ONLY_TENSORFLOW and BACKEND != "tensorflow")
    weightless = name in ("positions", "dot", "scaled_dot")
    no_weights = weightless and rule in ("fit", "freezing", "quantizing")
    no_attention = rule in ("dropout", "attribution") and not case.attends
    one_input = rule == "list_of_inputs" and len(case.inputs) == 1
    return not (elsewhere or no_weights or no_attention or one_input or rule in case.skip)


def is_worth_its_time(name, rule):
    if rule in OPTIONAL_RULES:
        rows = COSTLY.get(rule, CASES.keys() - VARIANTS)
        return name in rows and (BACKEND != "jax" or name == "block_decoder")
    if name == "own_score" or rule == "padding":
        return True
    if BACKEND == "jax":  # It compiles each operation for each shape, at ten times the cost.
        return name == "block_decoder" or (rule == "gradients" and name not in VARIANTS)
    if rule == "fit":  # test_backends.py fits all the layers in one model, as do the examples.
        return False
    return name not in VARIANTS or rule in (*ARITHMETIC, "config")


def pytest_generate_tests(metafunc):
    if "rule" in metafunc.fixturenames:
        every = metafunc.config.getoption("every_rule")
        pairs = [
            (name, rule) for name in CASES for rule in RULES + OPTIONAL_RULES if applies(name, rule)
        ]
        metafunc.parametrize(("name", "rule"), [x for x in pairs if every or is_worth_its_time(*x)])


def test_the_table_holds_every_public_layer():
    parts = {"CustomScore", "PositionBias", "RelativePositionBias"}  # Rows hold them as options.
    exported = [getattr(keras_attn, name) for name in keras_attn.__all__ if name not in parts]
    layers = {x for x in exported if isinstance(x, type) and ".layers." in x.__module__}
    assert layers == {type(case.make()) for name, case in CASES.items() if name not in VARIANTS}


def test_keeps_the_rule(name, rule):
    assert CASES[name].check(rule) == [rule]


@each({name: case for name, case in CASES.items() if case.attends})
def test_wrong_settings_are_refused(case):
    for name, value in [("dropout", 1.0), ("dropout", -0.1), ("jit_compile", "on"), ("seed", 0.5)]:
        with pytest.raises(ValueError, match=f"`{name}`.*{name}={value!r}"):
            case.make(**{name: value})
