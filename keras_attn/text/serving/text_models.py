"""The signatures of the text models: raw strings in, names and sentences out."""

import functools
from collections.abc import Callable
from typing import Any

from keras_attn.explain.weights import traced_weights
from keras_attn.ops import target
from keras_attn.ops.tensors import Tensor, Tensors, at_least_one, widen
from keras_attn.serving.endpoints import Endpoints, as_request
from keras_attn.text.explain.translation import for_replay
from keras_attn.text.models.search import SearchOptions
from keras_attn.text.serving.strings import split_at_aspects, valid_start
from keras_attn.text.tokenizer import PAD

_BYTES_PER_TOKEN = 32  # Several times what any language needs.
_FEWEST_BYTES = 65_536
_ASPECT_BYTES = 256
_WARMUP = {
    "text": ["The service was quick. Is it always?"],
    "aspect": ["service"],
    "text_pair": ["It was not slow."],
}


def classifier_endpoints(model: Any, warmup: Any) -> Endpoints:
    names = ["text", *["aspect"] * model.takes_aspects, *["text_pair"] * model.pairs]
    return _endpoints(functools.partial(_classify, model), names, warmup)


def translator_endpoints(model: Any, warmup: Any, search: SearchOptions) -> Endpoints:
    return _endpoints(functools.partial(_translate, model, search), ["text"], warmup)


def sentence_endpoints(encoder: Any, warmup: Any) -> Endpoints:
    endpoints = _endpoints(functools.partial(_embed, encoder), ["text"], warmup)
    del endpoints.signatures["explain"]
    return endpoints


def _endpoints(answer: Callable, names: list[str], warmup: Any) -> Endpoints:
    """`serving_default` and `explain`, from `answer(request, explain)`."""
    import tensorflow as tf

    inputs = {name: tf.TensorSpec([None], tf.string, name) for name in names}
    if warmup is None:
        warmup = {name: _WARMUP[name] for name in names}

    def serve(request: Tensors, explain: bool) -> Tensors:
        # The models need a row, so an empty batch borrows one.
        filled = {name: _at_least_one_row(strings) for name, strings in request.items()}
        rows = tf.shape(request["text"])[0]
        return {name: x[:rows] for name, x in answer(filled, explain).items()}

    signatures: dict[str, Callable] = {
        "serving_default": functools.partial(serve, explain=False),
        "explain": functools.partial(serve, explain=True),
    }
    return Endpoints(inputs, signatures, as_request(warmup, inputs))


def _embed(encoder: Any, request: Tensors, explain: bool) -> Tensors:
    limit = encoder.sentence_modules.max_length
    (text,), cut = _starts(request, max(_BYTES_PER_TOKEN * limit, _FEWEST_BYTES))
    ids, lengths = encoder.sentence_ids(text)
    vectors = encoder.sentence_vectors((ids.to_tensor(), ids.row_lengths()))
    return {"embedding": vectors, "truncated": cut | (lengths > limit)}


def _classify(model: Any, request: Tensors, explain: bool) -> Tensors:
    import tensorflow as tf

    (text, *second), cut = _starts(request, _byte_limit(model))
    outputs = {}
    if "aspect" in request:
        parts, outputs["aspect_found"] = split_at_aspects(text, *second)
        # Putting the aspect in place of each `$T$` can lengthen the text, so cut it again.
        text = valid_start(tf.reshape(parts, [-1]), _byte_limit(model))
    if "text_pair" in request:
        text = tf.stack([text, *second], axis=1)
    ids, lengths = model.tokenize(text)
    inputs = tf.nest.map_structure(_padded, ids)
    outputs["truncated"] = cut | (lengths > model.max_length)

    if explain:
        probabilities, found = traced_weights(model, inputs)
        outputs |= _weighed_tokens(model, model.ids_and_aspect(inputs)[0], found)
    else:
        probabilities = model(inputs, training=False)
    names = tf.constant(model.labels)
    if model.multi_label:  # A response cannot be ragged, so each label keeps its place.
        outputs["labels"] = tf.where(probabilities >= model.thresholds, names, "")
    else:
        outputs["label"] = tf.gather(names, tf.argmax(probabilities, axis=1))
    return {"probabilities": probabilities, **outputs}


def _weighed_tokens(model: Any, ids: Tensor, found: dict[str, Any]) -> Tensors:
    """One weight for each token: the mean over hops, groups or episodes."""
    import tensorflow as tf

    weights = widen(model.token_weights(found))
    if weights.shape.rank > ids.shape.rank:
        weights = tf.reduce_mean(weights, axis=1)
    if ids.shape.rank == 2:
        return {"tokens": _pieces(model, ids), "weights": weights}

    places = tf.where(ids != PAD)  # Of documents: row, sentence, word.

    def in_one_line(values: Tensor, padding: Any) -> Tensor:
        rows = tf.shape(ids, tf.int64)[0]
        return tf.RaggedTensor.from_value_rowids(values, places[:, 0], rows).to_tensor(padding)

    return {
        "tokens": _pieces(model, in_one_line(tf.gather_nd(ids, places), PAD)),
        "weights": in_one_line(tf.gather_nd(weights, places), 0),
        "sentence_numbers": in_one_line(tf.cast(places[:, 1], tf.int32), -1),
    }


def _translate(model: Any, search: SearchOptions, request: Tensors, explain: bool) -> Tensors:
    import tensorflow as tf

    (text,), cut = _starts(request, _byte_limit(model))
    ids, lengths = model.source_ids(text)
    source = ids.to_tensor(PAD)
    compiled = target.current().export == "xla server" and model.compiles_search
    best = (model.compiled_search if compiled else model.search)(source, *search.with_spares())
    texts, scores = model.spell(best, search.n_best)
    outputs = {"translation": texts[:, 0], "score": scores[:, 0]}
    outputs["truncated"] = cut | (lengths > model.max_length)
    if search.n_best:
        outputs |= {"translations": texts, "scores": scores}
    if not explain:
        return outputs

    chosen, so_far = for_replay(best.ids[:, 0] if search.n_best else best.ids)
    _, found = traced_weights(model, (source, so_far))
    layers = widen(tf.stack(model.alignments(found)))
    return {
        **outputs,
        "tokens": _pieces(model, source),
        "target_tokens": _pieces(model, chosen),
        "weights": tf.reduce_mean(layers, axis=[0, 2]),
    }


def _starts(request: Tensors, limit: int) -> tuple[list[Tensor], Tensor]:
    """The `valid_start` of each input, and for each row whether that left anything out."""
    import tensorflow as tf

    limits = {name: _ASPECT_BYTES if name == "aspect" else limit for name in request}
    over = [tf.strings.length(request[name]) > most for name, most in limits.items()]
    return [valid_start(request[name], most) for name, most in limits.items()], tf.reduce_any(
        over, 0
    )


def _byte_limit(model: Any) -> int:
    """How much of a text is tokenized, so that what `max_length` drops costs nothing either."""
    tokens = model.max_length * getattr(model, "sentence_length", 1)
    return max(_BYTES_PER_TOKEN * tokens, _FEWEST_BYTES)


def _at_least_one_row(strings: Tensor) -> Tensor:
    import tensorflow as tf

    return tf.concat([strings, tf.fill([tf.maximum(1 - tf.size(strings), 0)], "")], axis=0)


def _padded(ragged: Any) -> Tensor:
    ids = ragged.to_tensor(PAD)
    return functools.reduce(at_least_one, range(1, ids.shape.rank), ids)


def _pieces(model: Any, ids: Tensor) -> Tensor:
    """The tokenizer's name for each id, and "" for padding. A byte is spelled as `<0xE4>`."""
    import tensorflow as tf

    names = model.tokenizer.names(tf.reshape(ids, [-1]))
    return tf.where(ids == PAD, "", tf.reshape(names, tf.shape(ids)))
