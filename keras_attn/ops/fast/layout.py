"""The core's tensors by name, and their axes, for the paths that pad or cut all of them alike."""

from keras import ops

from keras_attn.ops.attention import Attended, Operands
from keras_attn.ops.sizes import Size
from keras_attn.ops.tensors import Tensor, Tensors

# Where the batch (b), the queries (q) and the keys (k) lie in each tensor.
AXES = {
    "query": "b.q.",
    "key": "b.k.",
    "value": "b.k.",
    "query_mask": "bq",
    "key_mask": "bk",
    "attention_mask": "b.qk",
    "attention_bias": "b.qk",
    "distance_bias": "k..",
    "centres": "bq",
    "query_segments": "bq",
    "key_segments": "bk",
    "key_positions": "bk",
    "context": "b.q.",
    "weights": "b.qk",
    "active": "b.q",
    "statistics": "b.q.",
}


def sizes_of(operands: Operands) -> dict[str, Size]:
    """The batch size and both lengths, under their letters."""
    batch, _, queries, _ = ops.shape(operands.query)
    return {"b": batch, "q": queries, "k": ops.shape(operands.key)[2]}


def by_name(fields: Operands | Attended) -> Tensors:
    """Flatten to the tensors that are present, which is what loops and compiled functions take."""
    named = fields._asdict()
    named.update({f"parameter_{i}": x for i, x in enumerate(named.pop("parameters", ()))})
    return {name: ops.convert_to_tensor(x) for name, x in named.items() if x is not None}


def operands_from(tensors: Tensors) -> Operands:
    """The inverse of `by_name`."""
    fields = {name: x for name, x in tensors.items() if name in Operands._fields}
    parameters = tuple(tensors[f"parameter_{i}"] for i in range(len(tensors) - len(fields)))
    return Operands(parameters=parameters, **fields)


def spread(name: str, tensor: Tensor, sizes: dict[str, Size]) -> tuple[Tensor, list[str]]:
    """The tensor, and for each axis the letter of the size in `sizes` that it has, or ""."""
    letters = AXES.get(name, "." * len(tensor.shape))
    axes = [letter if letter in sizes else "" for letter in letters]
    if name not in ("attention_mask", "attention_bias"):
        return tensor, axes
    axes[:3] = ["" if n == 1 else axis for axis, n in zip(axes[:3], tensor.shape, strict=False)]
    # A size unknown when tracing may turn out to be 1.
    shape = [sizes.get(axis, n) for axis, n in zip(axes, ops.shape(tensor), strict=True)]
    return ops.broadcast_to(tensor, shape), axes


def trim(name: str, tensor: Tensor, sizes: dict[str, Size]) -> Tensor:
    """Cut a tensor down to `sizes`."""
    ends = [sizes.get(letter) for letter in AXES.get(name, "")]
    return tensor if all(end is None for end in ends) else tensor[tuple(map(slice, ends))]
