import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import keras

from keras_attn.layers.bidirectional_encoder import without_cudnn
from keras_attn.ops import backend, target
from keras_attn.serving.versions import write_version


def export(
    model: keras.Model,
    base_dir: str | os.PathLike[str],
    *,
    xla: bool = False,
    warmup: Mapping[str, Any] | None = None,
    input_signature: Any = None,
    beam_size: int | None = None,
    length_penalty: float | None = None,
    max_length: int | None = None,
    no_repeat_ngram: int | None = None,
    n_best: int | None = None,
) -> Path:
    """Write `model` as the next numbered SavedModel under `base_dir`, and return its path.

    It runs on a stock CPU build of TF Serving. The version appears whole or not at all, and never
    replaces another. A text model takes raw strings, in the signatures `serving_default` and
    `explain`. Your own model's `explain` adds the attention weights to its outputs. To load a text
    model's export in Python, `import tensorflow_text` before `tf.saved_model.load`.

    Args:
        model: A text model of this library, or any built Keras model.
        base_dir: The local folder that the server watches. It is made if it is missing.
        xla: Compile with XLA, for a server that has it. The layers' `jit_compile` alone does not.
        warmup: A batch for each input, by name, for the server to run first. None makes one up.
        input_signature: For your own model, a `keras.InputSpec` or a nest of them for each
            argument of its call. A functional or sequential model needs none.
        beam_size, length_penalty, max_length, no_repeat_ngram, n_best: As in `translate`.

    Example:
        >>> model = keras.Sequential([keras.Input((None, 8)), keras_attn.AttentionPooling()])
        >>> keras_attn.export(model, "models/pooling").name
        '1'
    """
    _check_arguments(model, base_dir, xla)  # Before TensorFlow is imported.
    from keras_attn.serving.saved_model import endpoints_of, write_saved_model

    options = {"beam_size": beam_size, "length_penalty": length_penalty, "max_length": max_length}
    options |= {"no_repeat_ngram": no_repeat_ngram, "n_best": n_best}
    search = {name: value for name, value in options.items() if value is not None}
    # A text model says itself how it is served.
    own: Any = input_signature is None and getattr(model, "serving_endpoints", None)
    if search and not (own and hasattr(model, "translate")):
        raise ValueError(f"`{next(iter(search))}` is for translators, not '{model.name}'.")
    with target.resolved(export="server"), without_cudnn(model):
        endpoints = own(warmup, **search) if own else endpoints_of(model, warmup, input_signature)

    def write(folder: Path) -> None:
        with target.resolved(export="xla server" if xla else "server"), without_cudnn(model):
            write_saved_model(folder, model, endpoints, xla)

    return write_version(Path(base_dir).expanduser(), write)


def _check_arguments(model: Any, base_dir: Any, xla: Any) -> None:
    if not backend.on("tensorflow"):
        raise ValueError(
            f"`export` needs Keras's TensorFlow backend, not {keras.backend.backend()}. Save the "
            "model, and load it in a process that has KERAS_BACKEND=tensorflow."
        )
    if not isinstance(model, keras.Model):
        raise ValueError(
            "`model` must be a Keras model. For a file, call `keras.saving.load_model` first. "
            f"Received: a {type(model).__name__}"
        )
    if not model.built:
        raise ValueError(f"'{model.name}' has no weights yet. Train it, load it or call it first.")
    if "://" in os.fspath(base_dir):
        raise ValueError(
            "`base_dir` must be a local folder, where a version can appear in one step. Export "
            f"there, then upload. Received: {base_dir}"
        )
    if not isinstance(xla, bool):
        raise ValueError(f"`xla` must be True or False. Received: {xla=}")
