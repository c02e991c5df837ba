"""What the translators share: one embedding for both ends, batches, and search."""

import functools
import itertools
from collections.abc import Callable
from typing import Any, ClassVar, Self

import keras
import numpy as np
from keras import ops

from keras_attn.layers.core import checks
from keras_attn.ops import backend
from keras_attn.ops.fast.xla import round_up
from keras_attn.ops.masks import real_lengths
from keras_attn.ops.sizes import pad_axis
from keras_attn.ops.tensors import Tensor, dtype_of, widen
from keras_attn.text.batches import length_batches
from keras_attn.text.explain import text_models, translation
from keras_attn.text.inputs import as_strings
from keras_attn.text.models.base import TextModel, real_tokens
from keras_attn.text.models.checks import check_rows, own_tokenizer, weights_part
from keras_attn.text.models.heads import NextToken
from keras_attn.text.models.search import (
    NOT_FOUND,
    Advance,
    Hypotheses,
    SearchOptions,
    as_rows,
    distinct,
    search_beams,
)
from keras_attn.text.predicting import as_graph, check_backend, predict_rows, warn_of_cuts
from keras_attn.text.serving.text_models import translator_endpoints
from keras_attn.text.tokenizer import END, START, Tokenizer, as_tensor
from keras_attn.training.losses import as_column

_SEARCH_TOKENS = 6000  # Source tokens times beams in one batch.
_BATCHES_BEFORE_COMPILING = 8  # Fewer would not win back the time.
_NARROW_TOKENS = 200
_LARGE_PAIRS = 200_000


class Translator(TextModel):
    """`call` takes `(source ids, target ids so far)` and gives the next tokens' logits.

    A source closes with the end token, and the target so far opens with the start token. A
    subclass supplies `call`, and `start` and `step` for the search.

    Attributes:
        beam_size, length_penalty: The defaults of every search. Set them, and a file keeps them.
    """

    task = NextToken()
    input_ranks = (2, 2)
    open_warmup_steps = 100
    epoch_range = (3, 80)
    sizes: ClassVar[dict[str, dict[str, Any]]]
    """What `for_corpus` changes in the defaults for a "narrow" and for a "large" corpus."""
    compiles_search: ClassVar[bool] = False
    """Whether "auto" may compile the search. XLA cannot hold the cuDNN op of an RNN."""

    def __init__(
        self,
        tokenizer: Tokenizer,
        *,
        width: int,
        dropout: float,
        max_length: int,
        beam_size: int = 4,
        length_penalty: float = 0.6,
        **kwargs: Any,
    ) -> None:
        super().__init__(own_tokenizer(tokenizer), max_length, **kwargs)
        self.width = checks.size("width", width)
        self.dropout = checks.rate("dropout", dropout)
        self.beam_size = checks.size("beam_size", beam_size)
        self.length_penalty = checks.non_negative("length_penalty", length_penalty)
        self.embedding = self.sublayer(
            keras.layers.Embedding,
            "embedding",
            tokenizer.vocab_size,
            width,
            embeddings_initializer=keras.initializers.RandomNormal(stddev=width**-0.5),
        )

    @classmethod
    def for_corpus(cls, sources: Any, targets: Any, **options: Any) -> Self:
        """A model and its tokenizer, sized for a training corpus. `options` have the last word.

        Targets that use few different tokens, such as dates or commands, get a small model.
        """
        sources, targets = as_strings(sources, "sources"), as_strings(targets, "targets")
        tokenizer = Tokenizer.train(sources + targets)
        sample = tokenizer.encode(targets[:: len(targets) // 10_000 + 1])
        if len({token for ids in sample for token in ids}) < _NARROW_TOKENS:
            options = {**cls.sizes["narrow"], **options}
        elif len(targets) >= _LARGE_PAIRS:
            options = {**cls.sizes["large"], **options}
        return cls(tokenizer, **options)

    def start(self, source: Tensor, max_length: int | Tensor) -> tuple[Any, Any]:
        """Encode `(batch, steps)` ids, for up to `max_length` calls of `step`.

        Returns:
            The memory, which no step changes, and the first state: nests of batch-first tensors.
        """
        raise NotImplementedError

    def step(self, ids: Tensor, memory: Any, state: Any, index: int | Tensor) -> tuple[Tensor, Any]:
        """From the `(batch,)` target ids at `index`: the next tokens' logits and the new state."""
        raise NotImplementedError

    def dataset(
        self,
        sources: Any,
        targets: Any,
        *,
        batch_tokens: int | None = None,
        shuffle: bool = True,
        sample_weight: Any = None,
    ) -> Any:
        """Batches of `((source, target so far), next tokens)`.

        Args:
            shuffle: Group the rows by length, anew in each epoch. Otherwise they keep their order.
            batch_tokens: The size of a batch in tokens of the longer side. The default, 1,800,
                shrinks for a small corpus, so that an epoch still takes many steps.
            sample_weight: How much each pair counts in the loss. It is a batch's third part.
        """
        sources, targets = as_strings(sources, "sources"), as_strings(targets, "targets")
        check_rows(sources=sources, targets=targets)
        source = _framed(self._tokenize_and_warn(as_tensor(sources), "sources"), END, last=True)
        target = self._tokenize_and_warn(as_tensor(targets), "targets")
        lengths = np.maximum(source.row_lengths(), target.row_lengths() + 1)
        if batch_tokens is None:
            batch_tokens = int(np.clip(lengths.sum() // 200, 256, 1800))
        inputs = (source, _framed(target, START, last=False))
        return length_batches(
            (inputs, _framed(target, END, last=True), *weights_part(sample_weight, sources)),
            lengths,
            max_rows=checks.size("batch_tokens", batch_tokens),
            max_tokens=batch_tokens,
            shuffle=shuffle,
        )

    def translate(
        self,
        texts: Any,
        beam_size: int | None = None,
        length_penalty: float | None = None,
        *,
        max_length: int | None = None,
        no_repeat_ngram: int | None = None,
        n_best: int | None = None,
        jit_compile: bool | str = "auto",
    ) -> list[Any]:
        """The translation of each text. The other arguments are those of `search`.

        Args:
            n_best: Give each text a list of so many different translations, the best first, or
                fewer if the search ends with fewer. The beam is at least this wide.
            jit_compile: Whether XLA compiles the search, which takes seconds for each shape of
                batch. "auto" does for a Transformer, once a shape has come eight times.
        """
        options = (beam_size, length_penalty, max_length, no_repeat_ngram, n_best)
        found = self.scored_translations(texts, *options, jit_compile=jit_compile)
        return [[text for text, _ in row] if n_best else row[0][0] for row in found]

    def scored_translations(
        self, texts: Any, *search: Any, jit_compile: bool | str = "auto", **named: Any
    ) -> list[list[tuple[str, float]]]:
        """As `translate`, but each text always gets a list of `(translation, score)`."""
        checks.option("jit_compile", jit_compile, ("auto", True, False))
        options = self._options(*search, **named)
        source, lengths = self._sources(as_strings(texts))
        budget = _SEARCH_TOKENS // options.beam_size
        translate = functools.partial(self._translate, jit_compile=jit_compile, options=options)
        return predict_rows(translate, source, lengths, max_rows=128, max_tokens=budget)

    def explain(
        self,
        texts: Any,
        beam_size: int | None = None,
        length_penalty: float | None = None,
        *,
        max_length: int | None = None,
        no_repeat_ngram: int | None = None,
    ) -> Any:
        """What `translate` gives each text, aligned with its words, to show, save or plot."""
        options = self._options(beam_size, length_penalty, max_length, no_repeat_ngram)
        texts = as_strings(texts)
        check_backend()
        explain_batch = functools.partial(translation.explain_batch, self, options)
        return text_models.explain(explain_batch, texts, *self._sources(texts))

    @backend.without_autograph
    def search(
        self,
        source: Tensor,
        beam_size: int | None = None,
        length_penalty: float | None = None,
        max_length: int | None = None,
        no_repeat_ngram: int | None = None,
        n_best: int | None = None,
    ) -> Hypotheses:
        """Beam search from `(batch, steps)` ids that close with the end token. Works in a graph.

        Args:
            beam_size: The number of open hypotheses. 1 is greedy search. By default the model's.
            length_penalty: α in `((5 + length) / 6)^α`, by which scores are divided. By default
                the model's.
            max_length: The most tokens in a translation, before its end token. The default is
                20 more than twice its source's. An empty source gives an empty translation.
            no_repeat_ngram: No run of this many tokens may come twice in a translation.
            n_best: Return so many hypotheses for each row, along a new axis after the batch.
        """
        beam_size, length_penalty, *_ = self._options(
            beam_size, length_penalty, max_length, no_repeat_ngram
        )
        tokens = real_lengths(real_tokens(source)) - 1
        limits = ops.where(tokens > 0, max_length or 2 * tokens + 20, 0) + 1
        steps = (max_length or 2 * ops.shape(source)[1] + 18) + 1
        advance, state = self._start_search(source, steps, beam_size)
        options = (beam_size, length_penalty, no_repeat_ngram, n_best)
        return search_beams(advance, state, limits, steps, *options)

    def spell(self, found: Hypotheses, n_best: int | None) -> tuple[Tensor, Tensor]:
        """`(batch, n_best or 1)` different texts and their scores. Works in a graph."""
        import tensorflow as tf

        if not n_best:
            return self.tokenizer.detokenize(found.ids)[:, None], found.scores[:, None]
        texts = self.tokenizer.detokenize(tf.reshape(found.ids, (-1, tf.shape(found.ids)[2])))
        return distinct(tf.reshape(texts, tf.shape(found.scores)), found.scores, n_best)

    def compute_loss(
        self,
        x: Any = None,
        y: Any = None,
        y_pred: Any = None,
        sample_weight: Any = None,
        training: bool = True,
    ) -> Tensor:
        return super().compute_loss(x, y, y_pred, as_column(sample_weight), training)

    def compute_metrics(self, x: Any, y: Any, y_pred: Any, sample_weight: Any = None) -> Any:
        return super().compute_metrics(x, y, y_pred, as_column(sample_weight))

    def serving_endpoints(self, warmup: Any, **search: Any) -> Any:
        """What `keras_attn.export` writes."""
        return translator_endpoints(self, warmup, self._options(**search))

    def _options(
        self,
        beam_size: int | None = None,
        length_penalty: float | None = None,
        max_length: int | None = None,
        no_repeat_ngram: int | None = None,
        n_best: int | None = None,
    ) -> SearchOptions:
        """Check the options, and widen the beam to `n_best`."""
        beam_size = self.beam_size if beam_size is None else beam_size
        length_penalty = self.length_penalty if length_penalty is None else length_penalty
        n_best = checks.optional_size("n_best", n_best)
        return SearchOptions(
            max(checks.size("beam_size", beam_size), n_best or 1),
            checks.non_negative("length_penalty", length_penalty),
            checks.optional_size("max_length", max_length),
            checks.optional_size("no_repeat_ngram", no_repeat_ngram),
            n_best,
        )

    def _start_search(self, source: Tensor, steps: Any, beam_size: int) -> tuple[Advance, Any]:
        return as_rows(self.step, *self.start(source, steps), beam_size)

    def _translate(self, source: Tensor, jit_compile: bool | str, options: SearchOptions) -> list:
        """One batch, compiled if `jit_compile` says so, or once its shape has come often."""
        shape = _rounded_shape(source)
        if jit_compile == "auto":
            often = next(self._batches_seen(shape, options)) > _BATCHES_BEFORE_COMPILING
            jit_compile = often and self.compiles_search
        if jit_compile:
            best = self.compiled_search(source, *options.with_spares())
        else:
            best = as_graph(self.search, source, *options.with_spares())
        texts, scores = (x.numpy().tolist() for x in as_graph(self.spell, best, options.n_best))
        return [
            [(text.decode(), score) for text, score in zip(*row, strict=True) if score != NOT_FOUND]
            for row in zip(texts, scores, strict=True)
        ]

    def compiled_search(self, source: Tensor, *options: Any) -> Hypotheses:
        """`search` as one XLA program for each of a few shapes."""
        rows, steps = _rounded_shape(source)
        padded = pad_axis(pad_axis(source, 0, rows), 1, steps)
        best = as_graph(self.search, padded, *options, xla=True)
        return Hypotheses(*(x[: ops.shape(source)[0]] for x in best))

    @functools.cached_property
    def _batches_seen(self) -> Callable:
        """A counter for each recent shape of batch and options."""
        return functools.lru_cache(256)(lambda *key: itertools.count(1))

    def alignments(self, found: dict[str, Any]) -> list[Tensor]:
        """From what `attention_weights` finds: each layer's `(batch, heads, target, source)`."""
        raise NotImplementedError

    def _sources(self, texts: list[str]) -> tuple[Any, np.ndarray]:
        """Ragged ids for `search`, and their lengths."""
        source, lengths = as_graph(self.source_ids, as_tensor(texts))
        warn_of_cuts(lengths, self.max_length)
        return source, np.minimum(lengths.numpy(), self.max_length) + 1

    def source_ids(self, text: Tensor) -> tuple[Any, Tensor]:
        """`tokenize`, with the end token that `search` needs."""
        ids, lengths = self.tokenize(text)
        return _framed(ids, END, last=True), lengths

    def _logits(self, features: Tensor) -> Tensor:
        """Score `(..., width)` features against the embedding of every token."""
        table = self.embedding.embeddings
        if self.embedding.quantization_mode:  # Only a call applies the scales.
            table = self.embedding(ops.arange(self.tokenizer.vocab_size, dtype="int32"))
        table = ops.cast(table, dtype_of(features))
        logits = ops.matmul(ops.reshape(features, (-1, self.width)), ops.transpose(table))
        return widen(ops.reshape(logits, (*ops.shape(features)[:-1], table.shape[0])))


def _rounded_shape(source: Tensor) -> tuple[Any, Any]:
    batch, steps = ops.shape(source)
    return round_up("b", batch), round_up("k", steps)


def _framed(ids: Any, marker: int, *, last: bool) -> Any:
    """Ragged rows with `marker` put last or first."""
    import tensorflow as tf

    column = tf.fill([ids.nrows(), 1], marker)
    return tf.concat([ids, column] if last else [column, ids], axis=1)
