"""The Transformer encoder-decoder."""

from typing import Any, ClassVar

from keras import ops

from keras_attn.explain.protocol import TranslatorMaps
from keras_attn.layers.core import checks
from keras_attn.layers.core.base import register
from keras_attn.layers.transformer_stack import TransformerStack
from keras_attn.models.base import real_tokens
from keras_attn.models.search import Advance
from keras_attn.models.translator import Translator
from keras_attn.ops import backend, loops
from keras_attn.ops.tensors import Tensor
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
        **kwargs: Any,
    ) -> None:
        super().__init__(tokenizer, width=width, dropout=dropout, max_length=max_length, **kwargs)
        self.num_layers = checks.size("num_layers", num_layers)
        self.num_heads = checks.size("num_heads", num_heads)
        self.ff_dim = checks.size("ff_dim", ff_dim)
        checks.divides("num_heads", num_heads, "`width`", width)
        if type(self).peak_rate == TransformerTranslator.peak_rate:  # A subclass's own rate stands.
            self.peak_rate *= min(1, 128 / width) ** 0.5  # As in Vaswani et al. 2017, section 5.3.
        self.useful_steps = 1400 if width <= 64 else 11_500
        sizes = (num_layers, num_heads, ff_dim, dropout, max_length + 1)
        self.encoder = self._sublayer(TransformerStack, "encoder", *sizes)
        self.decoder = self._sublayer(TransformerStack, "decoder", *sizes, decoder=True)
        self.build()

    def build(self, input_shape: Any = None) -> None:
        if self.built:
            return
        shape = (None, None, self.width)
        self.embedding.build(shape[:2])
        self.encoder.build(shape)
        self.decoder.build(shape, shape)

    def call(self, inputs: tuple[Tensor, Tensor], training: bool | None = None) -> Tensor:
        source, target = inputs
        memory, memory_mask = self._read_source(source, training)
        features = self.decoder(
            self.embedding(target),
            memory,
            mask=real_tokens(target),
            memory_mask=memory_mask,
            training=training,
        )
        return self._logits(features)

    def start(self, source: Tensor, max_length: int | Tensor) -> tuple[Any, Any]:
        return self.decoder.start(*self._read_source(source, training=False), max_length)

    def step(self, ids: Tensor, memory: Any, state: Any, index: int | Tensor) -> tuple[Tensor, Any]:
        features, state = self.decoder.step(self.embedding(ids), memory, state, index)
        return self._logits(features), state

    def _start_search(self, source: Tensor, steps: Any, beam_size: int) -> tuple[Advance, Any]:
        """A sentence's beams share its memory and one cache, in which each sees its ancestors."""
        import tensorflow as tf

        if type(self).step is not TransformerTranslator.step:  # A subclass's own must be heard.
            return super()._start_search(source, steps, beam_size)
        room = steps * beam_size if backend.has_fixed_shapes() else 1
        memory, caches = self.start(source, room)
        state = (
            ops.zeros((ops.shape(source)[0], beam_size, room), "bool"),
            [{name: cache[name] for name in ("key", "value")} for cache in caches],
        )
        if not backend.has_fixed_shapes():  # Growing from nothing spares the empty slots.
            state = tf.nest.map_structure(_emptied, state)

        def advance(last: Tensor, parents: Tensor, state: Any, index: Tensor) -> tuple[Tensor, Any]:
            itself = tf.eye(beam_size, batch_shape=tf.shape(last)[:1], dtype=tf.bool)
            seen = tf.gather(state[0], parents, batch_dims=1)
            seen = loops.append(seen, itself, index * beam_size, axis=2)
            features, caches = self.decoder.branch(
                self.embedding(last), memory, state[1], index, seen
            )
            return self._logits(ops.reshape(features, (-1, self.width))), (seen, caches)

        return advance, state

    def attention_maps(self, found: dict[str, Any]) -> TranslatorMaps:
        blocks = list(found.values())
        decoder, alignment = zip(*blocks[self.num_layers :], strict=True)
        return TranslatorMaps(alignment, blocks[: self.num_layers], decoder)

    def _read_source(self, source: Tensor, training: bool | None) -> tuple[Tensor, Tensor]:
        mask = real_tokens(source)
        return self.encoder(self.embedding(source), mask=mask, training=training), mask


def _emptied(x: Tensor) -> Tensor:
    """`x` with nothing along axis 2, and in a graph an unknown size there."""
    import tensorflow as tf

    shape = [None if axis == 2 else size for axis, size in enumerate(x.shape)]
    return tf.compat.v1.placeholder_with_default(x[:, :, :0], shape)
