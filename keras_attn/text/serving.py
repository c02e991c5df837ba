"""The signatures of the text models: raw strings in, names and sentences out."""

import functools
from collections.abc import Callable
from typing import Any

from keras_attn.data.splits import ASPECT_MARK
from keras_attn.explain.weights import traced_weights
from keras_attn.ops import target
from keras_attn.ops.tensors import Tensor, Tensors, at_least_one, widen
from keras_attn.serving.endpoints import Endpoints, as_request
from keras_attn.text.explaining import for_replay
from keras_attn.text.graphs import tf, tf_text
from keras_attn.text.tokenizer import PAD

_BYTES_PER_TOKEN = 32  # Several times what any language needs.
_FEWEST_BYTES = 65_536
_ASPECT_BYTES = 256
_AS_READ_FROM_A_FILE = ((r"\r\n?", "\n"), ("\xa0", " "), (r"^[\s\p{Z}]+|[\s\p{Z}]+$", ""))
_CUT = b"\xff"  # Never part of valid UTF-8.
_NOT_A_WORD = r"[^\pL\pN_]"
_WARMUP = {
    "text": "The service was quick. Is it always?",
    "aspect": "service",
    "text_pair": "It was not slow.",
}


def endpoints(answer: Callable, tokens: int, warmup: Any, *more_inputs: str) -> Endpoints:
    """Both signatures, from `answer(request, explain)` of a model that reads so many `tokens`."""
    inputs = {name: tf.TensorSpec([None], tf.string, name) for name in ("text", *more_inputs)}
    warmup = {name: [_WARMUP[name]] for name in inputs} if warmup is None else warmup

    def serve(request: Tensors, explain: bool) -> Tensors:
        rows, cut, starts = tf.shape(request["text"])[0], False, {}
        for name, strings in request.items():
            limit = _ASPECT_BYTES if name == "aspect" else _byte_limit(tokens)
            cut |= tf.strings.length(strings) > limit
            # The models need a row, so an empty batch borrows one.
            filled = tf.concat([strings, tf.fill([tf.maximum(1 - rows, 0)], "")], axis=0)
            starts[name] = _valid_start(filled, limit)
        outputs = {name: x[:rows] for name, x in answer(starts, explain).items()}
        return {**outputs, "truncated": outputs["truncated"] | cut}

    signatures: dict[str, Callable] = {
        name: functools.partial(serve, explain=name == "explain")
        for name in ("serving_default", "explain")
    }
    return Endpoints(inputs, signatures, as_request(warmup, inputs))


def classify(model: Any, request: Tensors, explain: bool) -> Tensors:
    text, outputs = request["text"], {}
    if "aspect" in request:
        parts, outputs["aspect_found"] = _split_at_aspects(text, request["aspect"])
        # Putting the aspect in place of each `$T$` can lengthen the text, so cut it again.
        text = _valid_start(tf.reshape(parts, [-1]), _byte_limit(model.max_length))
    if "text_pair" in request:
        text = tf.stack([text, request["text_pair"]], axis=1)
    ids, lengths = model.tokenize(text)
    inputs = tf.nest.map_structure(_padded, ids)
    if explain:
        probabilities, found = traced_weights(model, inputs)
        outputs |= _weighed_tokens(model, model.ids_and_aspect(inputs)[0], found)
    else:
        probabilities = model(inputs, training=False)
    if model.multi_label:  # A response cannot be ragged, so each label keeps its place.
        outputs["labels"] = tf.where(probabilities >= model.thresholds, list(model.labels), "")
    else:
        outputs["label"] = tf.gather(list(model.labels), tf.argmax(probabilities, axis=1))
    return {"probabilities": probabilities, "truncated": lengths > model.max_length, **outputs}


def translate(model: Any, options: Any, request: Tensors, explain: bool) -> Tensors:
    ids, lengths = model.source_ids(request["text"])
    source = ids.to_tensor(PAD)
    compiled = target.current().export == "xla server" and model.compiles_search
    best = (model.compiled_search if compiled else model.search)(source, *options.with_spares())
    texts, scores = model.spell(best, options.n_best)
    outputs = {"translation": texts[:, 0], "score": scores[:, 0]}
    if options.n_best:
        outputs |= {"translations": texts, "scores": scores}
    if explain:
        chosen, so_far = for_replay(best.ids[:, 0] if options.n_best else best.ids)
        layers = model.alignments(traced_weights(model, (source, so_far))[1])
        outputs["weights"] = tf.reduce_mean(widen(tf.stack(layers)), axis=[0, 2])
        outputs |= {"tokens": _pieces(model, source), "target_tokens": _pieces(model, chosen)}
    return {**outputs, "truncated": lengths > model.max_length}


def _weighed_tokens(model: Any, ids: Tensor, found: dict[str, Any]) -> Tensors:
    """One weight for each token: the mean over hops, groups or episodes."""
    weights = widen(model.token_weights(found))
    if weights.shape.rank > ids.shape.rank:
        weights = tf.reduce_mean(weights, axis=1)
    if ids.shape.rank == 2:
        return {"tokens": _pieces(model, ids), "weights": weights}
    places, rows = tf.where(ids != PAD), tf.shape(ids, tf.int64)[0]  # Row, sentence and word.

    def in_one_line(values: Tensor, padding: Any) -> Tensor:
        return tf.RaggedTensor.from_value_rowids(values, places[:, 0], rows).to_tensor(padding)

    return {
        "tokens": _pieces(model, in_one_line(tf.gather_nd(ids, places), PAD)),
        "weights": in_one_line(tf.gather_nd(weights, places), 0),
        "sentence_numbers": in_one_line(tf.cast(places[:, 1], tf.int32), -1),
    }


def _byte_limit(tokens: int) -> int:
    """How much of a text is tokenized, so that what `max_length` drops costs nothing either."""
    return max(_BYTES_PER_TOKEN * tokens, _FEWEST_BYTES)


def _padded(ragged: Any) -> Tensor:
    return functools.reduce(at_least_one, range(1, ragged.shape.rank), ragged.to_tensor(PAD))


def _pieces(model: Any, ids: Tensor) -> Tensor:
    names = model.tokenizer.names(tf.reshape(ids, [-1]))
    return tf.where(ids == PAD, "", tf.reshape(names, tf.shape(ids)))


def _valid_start(text: Tensor, limit: int) -> Tensor:
    """The first `limit` bytes of each string, with U+FFFD for whatever is not UTF-8."""
    text = tf.strings.unicode_transcode(tf.strings.substr(text, 0, limit), "UTF-8", "UTF-8")
    # Normalising sorts a run of marks in quadratic time. Unicode's stream-safe text allows 30.
    return tf.strings.regex_replace(text, r"(\pM{30})\pM+", r"\1")


def _split_at_aspects(text: Tensor, aspect: Tensor) -> tuple[Tensor, Tensor]:
    """`split_at_aspect` for each row, and whether it found the aspect. If not, that is put last."""

    def split(text: Tensor, aspect: Tensor, *cleaned: Tensor) -> tuple[Tensor, Tensor]:
        pieces = tf.strings.split(text, ASPECT_MARK)
        after = tf.strings.reduce_join(tf.concat([pieces[1:2], aspect + pieces[2:]], 0))
        at_mark = tf.stack([pieces[0], aspect, after])
        parts = tf.cond(tf.size(pieces) > 1, lambda: at_mark, lambda: _around_mention(*cleaned))
        found = tf.size(parts) == 3
        return tf.cond(found, lambda: parts, lambda: tf.stack([text, aspect, ""])), found

    cleaned = tf.stack([text, aspect])
    for pattern, replacement in _AS_READ_FROM_A_FILE:
        cleaned = tf.strings.regex_replace(cleaned, pattern, replacement)
    rows = (text, aspect, *tf.unstack(tf_text.normalize_utf8(cleaned, "NFC"), 2))
    outputs = (tf.TensorSpec([3], tf.string), tf.TensorSpec([], tf.bool))
    return tf.map_fn(lambda row: split(*row), rows, fn_output_signature=outputs)


def _around_mention(text: Tensor, aspect: Tensor) -> Tensor:
    """The text in three parts, or in one if it lacks the aspect. A whole word comes first."""
    literal = tf.strings.regex_replace(aspect, r"[[:punct:]]", r"\\\0")

    def cut(left: str, right: str) -> Tensor:
        pattern = tf.strings.join([f"(?i)({left})(", literal, f")({right})"])
        rewrite = tf.constant(_CUT.join([rb"\1", rb"\2", rb"\3"]))
        marked = tf.strings.regex_replace(text, pattern, rewrite, replace_global=False)
        return tf.strings.split(tf.where(aspect == "", text, marked), _CUT)

    as_word = cut(f"^|{_NOT_A_WORD}", f"$|{_NOT_A_WORD}")
    return tf.cond(tf.size(as_word) == 3, lambda: as_word, lambda: cut("", ""))
