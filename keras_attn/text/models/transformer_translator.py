import functools
from typing import Any, ClassVar

from keras import ops

from keras_attn.layers.core import checks
from keras_attn.layers.transformer_stack import TransformerStack
from keras_attn.ops import loops, target
from keras_attn.ops.tensors import Tensor
from keras_attn.text.graphs import tf
from keras_attn.text.models.base import real_tokens, register
from keras_attn.text.models.embeddings import AddPositions
from keras_attn.text.models.search import Advance
from keras_attn.text.models.translator import Translator
from keras_attn.text.tokenizer import Tokenizer


@register
class TransformerTranslator(Translator):
    """Pre-norm `TransformerBlock`s, with one embedding for source, target and output.

    Args:
        tokenizer: From `Tokenizer.train`, on the texts of both languages.
        num_layers: The number of blocks in the encoder, and in the decoder.
        width: That of the embedding and the blocks.
        num_heads, ff_dim, dropout: As in `TransformerBlock`.
        max_length: Texts are cut to this many tokens, with a warning.
        beam_size, length_penalty: The defaults of `translate`, which the model's file keeps.
    """

    peak_rate = 4e-3
    weight_decay = 0.1
    defaults_version = 2
    compiles_search = True
    sizes: ClassVar = {
        "narrow": {"num_layers": 2, "width": 64, "ff_dim": 128, "dropout": 0.05},
        "large": {"width": 256, "ff_dim": 1024, "dropout": 0.1},
    }

    def __init__(
        self,
        tokenizer: Tokenizer,
        *,
        num_layers: int = 3,
        width: int = 128,
        num_heads: int = 4,
        ff_dim: int = 256,
        dropout: float = 0.2,
        max_length: int = 256,
        beam_size: int = 4,
        length_penalty: float = 0.6,
        **kwargs: Any,
    ) -> None:
        super().__init__(tokenizer, width, dropout, max_length, beam_size, length_penalty, **kwargs)
        self.num_layers = checks.size("num_layers", num_layers)
        self.num_heads = checks.size("num_heads", num_heads)
        self.ff_dim = checks.size("ff_dim", ff_dim)
        checks.divides("num_heads", num_heads, "`width`", width)
        if type(self).peak_rate == TransformerTranslator.peak_rate:  # A subclass's own rate stands.
            self.peak_rate *= min(1, 128 / width) ** 0.5  # As in Vaswani et al. 2017, section 5.3.
        self.useful_steps = 1400 if width <= 64 else 11_500
        make, sizes = self.sublayer, (num_layers, num_heads, ff_dim)
        stack = functools.partial(TransformerStack, *sizes, dropout=dropout, norm_first=True)
        self.source_positions = make(AddPositions, "source_positions", dropout)
        self.encoder = make(stack, "encoder")
        self.target_positions = make(AddPositions, "target_positions", dropout)
        self.decoder = make(stack, "decoder", causal=True, cross_attention=True)
        self.build()

    def build(self, input_shape: Any = None) -> None:
        if self.built:
            return
        shape = (None, None, self.width)
        self.embedding.build(shape[:2])
        for layer in (self.source_positions, self.encoder, self.target_positions):
            layer.build(shape)
        self.decoder.build(shape, shape)

    def call(self, inputs: tuple[Tensor, Tensor], training: bool | None = None) -> Tensor:
        source, so_far = inputs
        options = {"mask": real_tokens(so_far), "training": training}
        with target.resolved(longest=self.max_length + 1, by_length=bool(training)):
            memory, memory_mask = self._read_source(source, training)
            x = self.target_positions(self.embedding(so_far), **options)
            return self._logits(self.decoder(x, memory, memory_mask=memory_mask, **options))

    def start(self, source: Tensor, max_length: int | Tensor) -> tuple[Any, Any]:
        memory = self._read_source(source, training=False)
        caches = self.decoder.init_cache(ops.shape(source)[0], max_length, *memory)
        return [cache["memory"] for cache in caches], _without_memory(caches)

    def step(self, ids: Tensor, memory: Any, state: Any, index: int | Tensor) -> tuple[Tensor, Any]:
        x = self._embed_at(ids, index)
        features, caches = self.decoder.step(x, _with_memory(state, memory), index)
        return self._logits(features), _without_memory(caches)

    def _start_search(self, source: Tensor, steps: Any, beam_size: int) -> tuple[Advance, Any]:
        """A sentence's beams share its memory and one cache, in which each sees its ancestors."""
        if type(self).step is not TransformerTranslator.step:  # A subclass's own must be heard.
            return super()._start_search(source, steps, beam_size)
        room = steps * beam_size if target.current().compiled else 1
        memory, caches = self.start(source, room)
        seen = ops.zeros((ops.shape(source)[0], beam_size, room), "bool")
        state = seen, [{name: cache[name] for name in ("key", "value")} for cache in caches]
        if not target.current().compiled:  # Growing from nothing spares the empty slots.
            state = tf.nest.map_structure(_emptied, state)

        def advance(last: Tensor, parents: Tensor, state: Any, index: Tensor) -> tuple[Tensor, Any]:
            itself = tf.eye(beam_size, batch_shape=tf.shape(last)[:1], dtype=tf.bool)
            seen = tf.gather(state[0], parents, batch_dims=1)
            seen = loops.append(seen, itself, index * beam_size, axis=2)
            x, caches = self._embed_at(last, index), _with_memory(state[1], memory)
            with target.resolved(longest=self.max_length + 1):
                features, caches = self.decoder.branch(x, caches, index, seen)
            logits = self._logits(ops.reshape(features, (-1, self.width)))
            return logits, (seen, _without_memory(caches))

        return advance, state

    def alignments(self, found: dict[str, Any]) -> list[Tensor]:
        return [cross for _, cross in [*found.values()][self.num_layers :]]

    def _read_source(self, source: Tensor, training: bool | None) -> tuple[Tensor, Tensor]:
        options = {"mask": real_tokens(source), "training": training}
        x = self.source_positions(self.embedding(source), **options)
        with target.resolved(longest=self.max_length + 1):
            return self.encoder(x, **options), options["mask"]

    def _embed_at(self, ids: Tensor, index: int | Tensor) -> Tensor:
        """Target ids of any shape, which all stand at one position."""
        rows = self.embedding(ops.reshape(ids, (-1, 1)))
        placed = self.target_positions(rows, start=index, training=False)
        return ops.reshape(placed, (*ops.shape(ids), self.width))


def _with_memory(caches: list[dict], memories: list[Any]) -> list[dict]:
    return [{**cache, "memory": own} for cache, own in zip(caches, memories, strict=True)]


def _without_memory(caches: list[dict]) -> list[dict]:
    """A search copies its state at every step, so what never changes stays out of it."""
    return [{name: x for name, x in cache.items() if name != "memory"} for cache in caches]


def _emptied(x: Tensor) -> Tensor:
    """`x` with nothing along axis 2, and in a graph an unknown size there."""
    shape = [None if axis == 2 else size for axis, size in enumerate(x.shape)]
    return tf.compat.v1.placeholder_with_default(x[:, :, :0], shape)
