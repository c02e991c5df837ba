"""Whether a stock CPU build of TF Serving can run a SavedModel."""

from collections.abc import Iterator
from pathlib import Path
from typing import Any

# The server links TensorFlow's own ops, and tensorflow-text's, whose names start like these.
_TEXT_OPS = (
    "CaseFoldUTF8",
    "ConstrainedSequence",
    "FastBertNormalize",
    "FastWordpiece",
    "FindSourceOffsets",
    "MaxSpanningTree",
    "NormalizeUTF8",
    "PhraseTokenize",
    "RegexSplitWithOffsets",
    "RougeL",
    "SentenceFragments",
    "Sentencepiece",
    "SplitMergeTokenizeWithOffsets",
    "TFText>",
    "TokenizerFromLogits",
    "UnicodeScriptTokenizeWithOffsets",
    "WhitespaceTokenizeWithOffsets",
    "WordpieceTokenizeWithOffsets",
)
_PYTHON_OPS = ("PyFunc", "EagerPyFunc")
_GPU_OPS = ("Cudnn", "Nccl")
_NEEDS_XLA = "needs XLA: remove `jit_compile=True`, or pass `xla=True` for a server that has it"


def check_runs_on_stock_server(folder: Path, *, xla: bool) -> None:
    """Refuse the SavedModel in `folder` if it would fail there, naming each op at fault."""
    from tensorflow.core.protobuf import saved_model_pb2

    saved = saved_model_pb2.SavedModel.FromString((folder / "saved_model.pb").read_bytes())
    faults = dict(_faults(saved.meta_graphs[0].graph_def, xla))
    if faults:
        raise ValueError(
            "A stock TF Serving cannot run this model, so nothing was exported."
            + "".join(f"\n- {what} {why}." for what, why in faults.items())
        )


def _faults(graph: Any, xla: bool) -> Iterator[tuple[str, str]]:
    functions = {function.signature.name: function for function in graph.library.function}
    for name, function in functions.items():
        if not xla and "_XlaMustCompile" in function.attr and function.attr["_XlaMustCompile"].b:
            yield f"The function `{name}`", _NEEDS_XLA
    nodes = [*graph.node, *(node for function in functions.values() for node in function.node_def)]
    for op, place in {node.op: node.name for node in nodes if node.op not in functions}.items():
        if why := _why_not(op, xla):
            yield f"The op `{op}` at '{place}'", why


def _why_not(op: str, xla: bool) -> str | None:
    import tensorflow as tf

    if op.startswith(_PYTHON_OPS):
        return "calls Python: write that step with TensorFlow's ops"
    if op.startswith(_GPU_OPS):
        return "needs a GPU: use Keras's own LSTM or GRU, which export without it"
    if op.startswith("Xla"):
        return None if xla else _NEEDS_XLA
    if not (hasattr(tf.raw_ops, op) or op.startswith(_TEXT_OPS)):
        return (
            "is in neither TensorFlow nor tensorflow-text: use `model.export` and a custom server"
        )
    return None
