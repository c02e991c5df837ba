import inspect
import textwrap
from collections.abc import Callable, Collection, Mapping, Sequence
from typing import Any
from unittest import SkipTest

import keras

from keras_attn.layers.core import checks
from keras_attn.testing import keras_rules, rules
from keras_attn.testing.backends import own_message, without_tf32
from keras_attn.testing.case import Case, Layout

RULES = tuple(rule.__name__ for rule in (*rules.RULES, *keras_rules.RULES))
"""The names of the rules that are checked by default, in their order."""

OPTIONAL_RULES = tuple(rule.__name__ for rule in keras_rules.OPTIONAL_RULES)
"""The names of the rules that are checked only when `only` names them."""

# A rule's name and docstring are shown to the author of a layer that breaks it.
_CHECKS = {x.__name__: x for x in (*rules.RULES, *keras_rules.RULES, *keras_rules.OPTIONAL_RULES)}
_QUERY_INPUTS = {"query": ("queries", 12), "value": ("keys", 12)}
_QUERY_OUTPUTS = (("queries", None), ("queries", "keys"))


@without_tf32()
def check_layer(
    make: Callable[..., keras.Layer],
    *,
    inputs: Mapping[str, Layout] = _QUERY_INPUTS,
    outputs: Sequence[Layout] = _QUERY_OUTPUTS,
    equations: Callable | None = None,
    options: Mapping[str, Any] | None = None,
    only: Collection[str] = RULES,
    skip: Collection[str] = (),
) -> list[str]:
    """Check that a layer keeps the rules that this library's layers keep.

    Shapes leave out the batch axis. An axis that can be padded is "queries", "keys" or "steps".
    The defaults describe a query layer such as `LuongAttention`. TF32 is off while the rules run.

    Args:
        make: Returns a new layer that is not built. If it takes `dropout`, `seed` or
            `jit_compile`, those are checked too.
        inputs: The name and shape of each tensor in the call, in order, such as
            `{"inputs": ("steps", 6)}`. As in Keras, the mask of a lone input is passed as `mask`
            and any other as `<name>_mask`.
        outputs: The shape of the output, then of each array of weights that
            `return_attention_scores=True` adds. None stands for any fixed size.
        equations: `equations(w, *inputs)` gives the outputs of one row that has no padding, in
            NumPy. `w` has the layer's variables as arrays, under the layer's attribute names.
            Without it, the layer is compared with itself on each row alone.
        options: Further arguments of every call, such as `{"use_causal_mask": True}`.
        only, skip: Names of rules to check, and to leave out. Skip "gradients" if the layer only
            estimates them, as `HardAttention` does, and "fit" if it needs `Reinforce`. The rule
            "dropout" sets global seeds.

    Returns:
        The rules checked: not those that need another backend, `equations` or a missing setting.

    Raises:
        AssertionError: Names each rule that the layer breaks, and how.

    Example:
        >>> shapes = {"inputs": {"inputs": ("steps", 6)}, "outputs": [(6,), ("steps",)]}
        >>> keras_attn.testing.check_layer(keras_attn.AttentionPooling, **shapes, only=["rows"])
        ['rows']
    """
    for argument, names in (("only", only), ("skip", skip)):
        if isinstance(names, str):
            raise ValueError(f"`{argument}` must be a list of rules: pass {argument}=[{names!r}].")
        for name in names:
            checks.option(argument, name, _CHECKS)
    case = Case(make, inputs, outputs, equations, options or {})
    checked, broken = [], {}
    for name in (name for name in _CHECKS if name in only and name not in skip):
        try:
            _CHECKS[name](case)
        except SkipTest:
            continue
        except Exception as error:  # One rule's failure must not hide what the others find.
            broken[name] = error
        checked.append(name)
    if broken:
        found = "\n\n".join(_describe(name, error) for name, error in broken.items())
        heading = f"The layer breaks {len(broken)} of the {len(checked)} rules checked."
        raise AssertionError(f"{heading}\n\n{found}") from next(iter(broken.values()))
    return checked


def _describe(name: str, error: Exception) -> str:
    found = own_message(error)
    if not isinstance(error, AssertionError):
        found = f"The layer raised {type(error).__name__}: {found}"
    return f"{name}: {inspect.getdoc(_CHECKS[name])}\n{textwrap.indent(found, '    ')}"


# `help(check_layer)` ends with what each rule asks.
check_layer.__doc__ = inspect.cleandoc(check_layer.__doc__ or "")
for _heading, _names in (("RULES", RULES), ("OPTIONAL_RULES", OPTIONAL_RULES)):
    check_layer.__doc__ += f"\n\n{_heading}:"
    check_layer.__doc__ += "".join(f"\n    {name}: {_CHECKS[name].__doc__}" for name in _names)
