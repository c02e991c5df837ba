"""What the translators share: one embedding for both ends, batches, and search."""

import collections
import functools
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
from keras_attn.text import explaining, serving
from keras_attn.text.batches import length_batches, predict_rows
from keras_attn.text.framing import Frame, warn_of_cuts
from keras_attn.text.graphs import as_graph, tf
from keras_attn.text.inputs import as_strings, check_rows, weights_part
from keras_attn.text.models import search as beams
from keras_attn.text.models.base import TextModel, real_tokens
from keras_attn.text.models.heads import NextToken
from keras_attn.text.models.search import NOT_FOUND, Advance, Hypotheses, SearchOptions
from keras_attn.text.tokenizer import END, START, Tokenizer, as_tensor, own_tokenizer
from keras_attn.training.losses import as_column

_SEARCH_TOKENS = 6000  # Source tokens times beams in one batch.
_BATCHES_BEFORE_COMPILING = 8  # Fewer would not win back the time.
_NARROW_TOKENS = 200
_LARGE_PAIRS = 200_000
_OPENED, _CLOSED = Frame(opening=(START,)), Frame(closing=(END,))


class Translator(TextModel):
    """`call` takes `(source ids, target ids so far)` and gives the next tokens' logits.

    A subclass supplies `call`; `start` and `step` for the search; and `alignments`, from what
    `attention_weights` finds to each layer's `(batch, heads, target, source)` weights.
    """

    task = NextToken()
    input_ranks = (2, 2)
    open_warmup_steps = 100
    epoch_range = (3, 80)
    sizes: ClassVar[dict[str, dict[str, Any]]]  # For a "narrow" and for a "large" corpus.
    compiles_search: ClassVar[bool] = False  # XLA cannot hold the cuDNN op of an RNN.

    def __init__(
        self,
        tokenizer: Tokenizer,
        width: int,
        dropout: float,
        max_length: int,
        beam_size: int = 4,
        length_penalty: float = 0.6,
        **kwargs: Any,
    ) -> None:
        super().__init__(own_tokenizer(tokenizer), max_length, **kwargs)
        self.width, self.dropout = checks.size("width", width), checks.rate("dropout", dropout)
        self.beam_size, self.length_penalty, *_ = SearchOptions(beam_size, length_penalty).checked()
        start, ids = keras.initializers.RandomNormal(stddev=width**-0.5), tokenizer.vocab_size
        self.embedding = self.sublayer(keras.layers.Embedding, "embedding", ids, width, start)

    @classmethod
    def for_corpus(cls, sources: Any, targets: Any, **options: Any) -> Self:
        """A model and its tokenizer, sized for a training corpus. `options` have the last word."""
        sources, targets = as_strings(sources, "sources"), as_strings(targets, "targets")
        tokenizer = Tokenizer.train(sources + targets)
        sample = tokenizer.encode(targets[:: len(targets) // 10_000 + 1])
        if len({token for ids in sample for token in ids}) < _NARROW_TOKENS:
            options = {**cls.sizes["narrow"], **options}
        elif len(targets) >= _LARGE_PAIRS:
            options = {**cls.sizes["large"], **options}
        return cls(tokenizer, **options)

    def start(self, source: Tensor, max_length: int | Tensor) -> tuple[Any, Any]:
        """From `(batch, steps)` ids: a memory and a first state, for up to `max_length` steps."""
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
            batch_tokens: Counted on the longer side. By default 1,800, or less for a small corpus.
            shuffle: Group the rows by length, anew in each epoch. Otherwise they keep their order.
            sample_weight: How much each pair counts in the loss. It is a batch's third part.
        """
        sources, targets = as_strings(sources, "sources"), as_strings(targets, "targets")
        check_rows(sources=sources, targets=targets)
        source, widths = _CLOSED.around([self._tokenize_and_warn(as_tensor(sources), "sources")])
        target = self._tokenize_and_warn(as_tensor(targets), "targets")
        so_far, steps = _OPENED.around([target])
        following, _ = _CLOSED.around([target])
        lengths = np.maximum(widths, steps)
        usual = int(np.clip(lengths.sum() // 200, 256, 1800))
        tokens = checks.optional_size("batch_tokens", batch_tokens) or usual
        rows = ((source, so_far), following, *weights_part(sample_weight, sources))
        return length_batches(rows, lengths, tokens, tokens, shuffle)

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
        """The translation of each text. An empty text gives an empty one.

        Args:
            beam_size, length_penalty, no_repeat_ngram: As in `beam_search`. The first two are by
                default the model's.
            max_length: The most tokens in a translation. By default 20 more than twice its text's.
            n_best: Give each text a list of up to so many different translations, the best first.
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
        options, sources = self._options(*search, **named), self._sources(as_strings(texts))
        budget = _SEARCH_TOKENS // options.with_spares().beam_size
        translate = functools.partial(self._translate, jit_compile=jit_compile, options=options)
        return predict_rows(translate, *sources, max_rows=128, max_tokens=budget)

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
        return explaining.translated(self, options, texts, *self._sources(texts))

    @backend.without_autograph
    def search(self, source: Tensor, *given: Any, **named: Any) -> Hypotheses:
        """`beam_search` from `(batch, steps)` ids that close with the end token, in any graph."""
        options = self._options(*given, **named)
        tokens = real_lengths(real_tokens(source)) - 1
        limits = ops.where(tokens > 0, options.max_length or 2 * tokens + 20, 0) + 1
        steps = (options.max_length or 2 * ops.shape(source)[1] + 18) + 1
        advance, state = self._start_search(source, steps, options.beam_size)
        return beams.search_beams(advance, state, limits, steps, options)

    def compiled_search(self, source: Tensor, *options: Any) -> Hypotheses:
        """`search` as one XLA program for each of a few shapes."""
        rows, steps = _rounded_shape(source)
        padded = pad_axis(pad_axis(source, 0, rows), 1, steps)
        best = as_graph(self.search, padded, *options, xla=True)
        return Hypotheses(*(x[: ops.shape(source)[0]] for x in best))

    def source_ids(self, text: Tensor) -> tuple[Any, Tensor]:
        ids, lengths = self.tokenize(text)
        return _CLOSED.around([ids])[0], lengths

    def spell(self, found: Hypotheses, n_best: int | None) -> tuple[Tensor, Tensor]:
        """`(batch, n_best or 1)` different texts and their scores. Works in a graph."""
        if not n_best:
            return self.tokenizer.detokenize(found.ids)[:, None], found.scores[:, None]
        texts = self.tokenizer.detokenize(tf.reshape(found.ids, (-1, tf.shape(found.ids)[2])))
        return beams.distinct(tf.reshape(texts, tf.shape(found.scores)), found.scores, n_best)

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
        answer = functools.partial(serving.translate, self, self._options(**search))
        return serving.endpoints(answer, self.max_length, warmup)

    def _options(self, *given: Any, **named: Any) -> SearchOptions:
        options = SearchOptions(*given, **named)
        unset = [name for name in ("beam_size", "length_penalty") if getattr(options, name) is None]
        return options._replace(**{name: getattr(self, name) for name in unset}).checked()

    def _start_search(self, source: Tensor, steps: Any, beam_size: int) -> tuple[Advance, Any]:
        return beams.as_rows(self.step, *self.start(source, steps), beam_size)

    def _translate(self, source: Tensor, jit_compile: bool | str, options: SearchOptions) -> list:
        if jit_compile == "auto":
            seen = self.__dict__.setdefault("_batches_seen", collections.Counter())
            key = _rounded_shape(source), options
            seen[key] += 1
            jit_compile = self.compiles_search and seen[key] > _BATCHES_BEFORE_COMPILING
        run = self.compiled_search if jit_compile else functools.partial(as_graph, self.search)
        best = run(source, *options.with_spares())
        texts, scores = (x.numpy().tolist() for x in as_graph(self.spell, best, options.n_best))
        return [
            [(text.decode(), score) for text, score in zip(*row, strict=True) if score != NOT_FOUND]
            for row in zip(texts, scores, strict=True)
        ]

    def _sources(self, texts: list[str]) -> tuple[Any, np.ndarray]:
        source, lengths = as_graph(self.source_ids, as_tensor(texts))
        warn_of_cuts(lengths, self.max_length)
        return source, np.minimum(lengths.numpy(), self.max_length) + 1

    def _logits(self, features: Tensor) -> Tensor:
        table = self.embedding.embeddings
        if self.embedding.quantization_mode:  # Only a call applies the scales.
            table = self.embedding(ops.arange(self.tokenizer.vocab_size, dtype="int32"))
        table = ops.cast(table, dtype_of(features))
        logits = ops.matmul(ops.reshape(features, (-1, self.width)), ops.transpose(table))
        return widen(ops.reshape(logits, (*ops.shape(features)[:-1], table.shape[0])))


def _rounded_shape(source: Tensor) -> tuple[Any, Any]:
    return round_up("b", ops.shape(source)[0]), round_up("k", ops.shape(source)[1])
