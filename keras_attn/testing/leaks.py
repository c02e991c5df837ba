"""Following a wrong output back to the step at which padding got in, and naming the cure."""

import re
from collections.abc import Callable

import keras

from keras_attn.layers.core.lost_masks.moves import keras_name
from keras_attn.layers.core.lost_masks.trails import STRIPPERS, how_to_keep_mask
from keras_attn.testing.tracing import Value

_BY_HAND = "Give the Keras layers after it the mask by hand, as `mask=`."
_POOL = "Pool with `keras_attn.AttentionPooling` or `GlobalAveragePooling1D`, which take the mask."
_POSITIONS = (
    "To add positions, use `keras_attn.PositionalEncoding()`, or `PositionalEncoding(learned=True, "
    "max_length=...)` for a table."
)
_TAKE_THE_MASK = (
    "It must take `mask` in its `call`, hand it to each sublayer that reads several steps, "
    "count positions in real steps, and set `self.supports_masking = True` to pass the mask on."
)
# By the name of the class, for those that read every step whatever mask they are given.
_BLIND = {
    r"\w*Conv\w*|(Max|Average)Pooling\dD": (
        "Its window reads the padded steps. Pad on the right, and use `padding='valid'` or "
        "'causal', or set the padded steps to zero before a convolution with a stride of 1."
    ),
    r"Flatten|Reshape": f"It turns padded steps into features. {_POOL}",
    r"GlobalMaxPooling\dD|Mean|Sum|Max|Min|Amax|Amin|Var|Std": f"It counts padding too. {_POOL}",
    r"GetItem": "It can land on padding. For an RNN's last state use `return_sequences=False`.",
}


def find_leak(output: Value, is_wrong: Callable[[Value], bool]) -> str:
    """Where the padding got into `output`, and what to do."""
    path = [output]
    while wrong := [x for x in path[0].inputs if x.place.operation and is_wrong(x)]:
        path.insert(0, wrong[0])
    first, leak = path[0], path[0].place
    name, enters = keras_name(leak.operation), f"The padding first changes a result at {leak}."
    blind = next((cure for names, cure in _BLIND.items() if re.fullmatch(names, name)), "")

    # Left padding shifts positions where they are made, but the cure is where they are added.
    join = next((x for x in path[1:] if _is_joined(x) and x.padded), None)
    if join and not getattr(leak.operation, "weights", None) and not blind:
        return f"Padding shifts what is joined at {join.place}. {_POSITIONS}"
    if (lost := first.dropped_at) and not blind:
        cure = how_to_keep_mask(lost.operation) or _BY_HAND
        if isinstance(lost.operation, STRIPPERS):
            cure = f"It takes the mask off its inputs, so their other readers find none. {cure}"
        return f"The mask is lost at {lost}. {cure}\n{enters}"
    if first.padded:
        cure = blind or ("Use a layer that takes the mask." if name else _TAKE_THE_MASK)
        return f"The mask is lost at {leak}, or ignored there. {cure}"
    while first.inputs and first.inputs[0].inputs:  # Back to the step that read the model's input.
        first = first.inputs[0]
    if isinstance(first.place.operation, keras.layers.Embedding):
        return f"The mask is lost at {first.place}. Pad with 0 and set `mask_zero=True`.\n{enters}"
    return (
        f"{enters} No mask reaches it. Start with `Embedding(mask_zero=True)` or `Masking`, or "
        f"give it your mask input, as `mask=`. {blind}"
    ).strip()


def _is_joined(x: Value) -> bool:
    """Whether it comes from `+`, `Add`, `Concatenate` or their like."""
    is_merge = ".merging." in type(x.place.operation).__module__
    return is_merge or (len(x.inputs) > 1 and not isinstance(x.place.operation, keras.Layer))
