"""Following a wrong output back to the step at which the mask was lost, and naming the cure."""

import re
from collections.abc import Callable, Iterator

import keras
import numpy as np

from keras_attn.testing.tracing import Step, Value

_BY_HAND = "give the layers after it the mask by hand, as `mask=`"
_POOL = "Pool with `keras_attn.AttentionPooling` or `GlobalAveragePooling1D`, which take the mask."
_POSITIONS = (
    "To add positions, use `keras_attn.PositionalEncoding()`, or `PositionalEncoding(learned=True, "
    "max_length=...)` for a table. Otherwise join two masked tensors with a layer such as "
    f"`keras.layers.Add`, or {_BY_HAND}."
)
# By the name of the class, for those that read every step whatever mask they are given.
_BLIND = {
    r"\w*Conv\w*|(Max|Average)Pooling\dD": (
        "Its window reads the padded steps. Set them to zero before it, pad at one end, keep the "
        f"length with `padding='same'` and a stride of 1, and {_BY_HAND}."
    ),
    r"Flatten|Reshape": f"It turns padded steps into features. {_POOL}",
    r"GlobalMaxPooling\dD|Mean|Sum|Max|Min|Amax|Amin|Average|Var|Std": (
        f"It counts the padded steps too. {_POOL}"
    ),
    r"GetItem": (
        "A fixed index can land on padding, and a slice has no mask. For an RNN's last state use "
        f"`return_sequences=False`; after a slice, {_BY_HAND}."
    ),
}


def find_leak(output: Value, is_wrong: Callable[[Value], bool], lengths: set[int]) -> str:
    """Where the padding got into `output`, and what to do. `lengths` are those of padded axes."""
    assert output.step
    path = [output.step]
    while wrong := [x.step for x in path[0].inputs if x.step and is_wrong(x)]:
        path.insert(0, wrong[0])
    leak = path[0]
    enters = f"The padding first changes a result at {_name(leak)}."

    # Left padding shifts positions where they are made, but the cure is where they are added.
    join = next((step for step in path[1:] if _joins(step) and _has_mask(step)), None)
    if join and not getattr(leak.operation, "weights", None) and not _blind_cure(leak):
        return f"The mask is lost at {_name(join)}. {_cure(join)}"
    for step in path:
        if lost := next(_losses(step, lengths, set()), None):
            also = f" {_blind_cure(leak)}" if lost is not leak and _blind_cure(leak) else ""
            return f"The mask is lost at {_name(lost)}. {_cure(lost)}\n{enters}{also}"
        if _has_mask(step):
            return f"The mask is lost at {_name(step)}, or ignored there. {_cure(step)}"
    return (
        f"{enters} No mask reaches it. Start with `Embedding(mask_zero=True)` or `Masking`, or "
        f"give it your mask input, as `mask=`. {_blind_cure(leak)}"
    ).strip()


def _losses(step: Step, lengths: set[int], seen: set[Step]) -> Iterator[Step]:
    """The steps before this one that gave it a sequence with no mask, and could have given one."""
    for x in step.inputs:
        source = x.step
        if not source or source in seen or _hides(x.mask) or not lengths & set(x.tensor.shape[1:]):
            continue
        seen.add(source)
        is_embedding = isinstance(source.operation, keras.layers.Embedding)
        if _has_mask(source) or (is_embedding and _holds_padding(source)):
            yield source
        else:
            yield from _losses(source, lengths, seen)


def _holds_padding(embedding: Step) -> bool:
    ids = embedding.inputs[0]
    return ids.step is None and not embedding.operation.mask_zero


def _hides(mask: np.ndarray | None) -> bool:
    """`Concatenate` answers an unmasked tensor with a mask that is True everywhere."""
    return mask is not None and not mask.all()


def _has_mask(step: Step) -> bool:
    return any(_hides(x.mask) for x in step.inputs) or any(_hides(x.array) for x in step.masks)


def _joins(step: Step) -> bool:
    """Whether it is `+`, `Add`, `Concatenate` or their like."""
    is_merge = ".merging." in type(step.operation).__module__
    return is_merge or (len(step.inputs) > 1 and not isinstance(step.operation, keras.Layer))


def _name(step: Step) -> str:
    kind = "layer" if isinstance(step.operation, keras.Layer) else "operation"
    return f"the {kind} '{step.path}' ({type(step.operation).__name__})"


def _blind_cure(step: Step) -> str:
    kind = type(step.operation)
    if not kind.__module__.startswith("keras.") or kind is keras.layers.Average:
        return ""
    return next((cure for names, cure in _BLIND.items() if re.fullmatch(names, kind.__name__)), "")


def _cure(step: Step) -> str:
    operation = step.operation
    if cure := _blind_cure(step):
        return cure
    if isinstance(operation, keras.layers.Embedding):
        return f"It makes no mask. Pad with 0 and set `mask_zero=True`, or {_BY_HAND}."
    if not isinstance(operation, keras.Layer):
        return f"An operator such as `+`, or a function of `keras.ops`, keeps no mask. {_POSITIONS}"
    if step.stripped:
        return (
            "Keras's `MultiHeadAttention` has taken the mask off a tensor that this layer reads "
            f"too. Use `keras_attn.MultiHeadSelfAttention`, or {_BY_HAND}."
        )
    if _joins(step):
        return (
            f"One of the tensors that it joins has no mask, so no step stays hidden. {_POSITIONS}"
        )
    if isinstance(operation, keras.layers.Lambda):
        return f"Give it `mask=lambda inputs, mask: mask` if it keeps the steps, or {_BY_HAND}."
    if type(operation).__module__.startswith("keras."):
        return f"Use a layer that keeps the mask, or {_BY_HAND}."
    return (
        "It must take `mask` in its `call`, hand it to each sublayer that reads several steps, "
        "count positions in real steps, and set `self.supports_masking = True` to pass the mask on."
    )
