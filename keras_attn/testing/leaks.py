"""Following a wrong output back to the step at which padding got in, and naming the cure."""

import re
from collections.abc import Callable
from typing import Any

import keras

from keras_attn.layers.core.lost_masks.moves import keras_name
from keras_attn.layers.core.lost_masks.trails import Place, how_to_keep_mask
from keras_attn.testing.tracing import Step, Value

_BY_HAND = "Give the Keras layers after it the mask by hand, as `mask=`."
_POOL = "Pool with `keras_attn.AttentionPooling` or `GlobalAveragePooling1D`, which take the mask."
_POSITIONS = (
    "To add positions, use `keras_attn.PositionalEncoding()`, or `PositionalEncoding(learned=True, "
    "max_length=...)` for a table."
)
# By the name of the class, for those that read every step whatever mask they are given.
_BLIND = {
    r"\w*Conv\w*|(Max|Average)Pooling\dD": (
        "Its window reads the padded steps. Pad on the right, and use `padding='valid'` or "
        "'causal', or set the padded steps to zero before a convolution with a stride of 1."
    ),
    r"Flatten|Reshape": f"It turns padded steps into features. {_POOL}",
    r"GlobalMaxPooling\dD|Mean|Sum|Max|Min|Amax|Amin|Var|Std": (
        f"It counts the padded steps too. {_POOL}"
    ),
    r"GetItem": (
        "A fixed index can land on padding. For an RNN's last state use `return_sequences=False`."
    ),
}


def find_leak(output: Value, is_wrong: Callable[[Value], bool]) -> str:
    """Where the padding got into `output`, and what to do."""
    assert output.step
    path = [output.step]
    while wrong := [x.step for x in path[0].inputs if x.step and is_wrong(x)]:
        path.insert(0, wrong[0])
    leak = Place(path[0].operation, path[0].path)
    enters, blind = f"The padding first changes a result at {leak}.", _blind_cure(leak.operation)

    # Left padding shifts positions where they are made, but the cure is where they are added.
    join = next((step for step in path[1:] if _joins(step) and step.padded), None)
    if join and not getattr(leak.operation, "weights", None) and not blind:
        return f"Padding shifts what is joined at {Place(join.operation, join.path)}. {_POSITIONS}"
    if (lost := path[0].dropped_at) and not blind:
        return f"The mask is lost at {lost}. {_dropped_cure(lost.operation)}\n{enters}"
    if path[0].padded:
        return f"The mask is lost at {leak}, or ignored there. {blind or _ignored_cure(leak)}"
    if embedding := _unmasked_embedding(path[0]):
        return f"The mask is lost at {embedding}. Pad with 0 and set `mask_zero=True`.\n{enters}"
    return (
        f"{enters} No mask reaches it. Start with `Embedding(mask_zero=True)` or `Masking`, or "
        f"give it your mask input, as `mask=`. {blind}"
    ).strip()


def _unmasked_embedding(step: Step | None) -> Place | None:
    """The `Embedding` of one of the model's inputs, if the step's first input comes from one."""
    while step and step.inputs:
        if isinstance(step.operation, keras.layers.Embedding) and not step.inputs[0].step:
            return Place(step.operation, step.path)
        step = step.inputs[0].step
    return None


def _joins(step: Step) -> bool:
    """Whether it is `+`, `Add`, `Concatenate` or their like."""
    is_merge = ".merging." in type(step.operation).__module__
    return is_merge or (len(step.inputs) > 1 and not isinstance(step.operation, keras.Layer))


def _blind_cure(operation: Any) -> str:
    name = keras_name(operation)
    return next((cure for names, cure in _BLIND.items() if re.fullmatch(names, name)), "")


def _dropped_cure(operation: Any) -> str:
    if isinstance(operation, keras.layers.MultiHeadAttention | keras.layers.GroupQueryAttention):
        return f"It takes the mask off its inputs, so their other readers find none. {_BY_HAND}"
    return how_to_keep_mask(operation) or _BY_HAND


def _ignored_cure(place: Place) -> str:
    if keras_name(place.operation):
        return "Use a layer that takes the mask."
    return (
        "It must take `mask` in its `call`, hand it to each sublayer that reads several steps, "
        "count positions in real steps, and set `self.supports_masking = True` to pass the mask on."
    )
