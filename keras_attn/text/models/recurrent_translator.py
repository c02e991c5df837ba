import math
from typing import Any, ClassVar

import keras
from keras import ops

from keras_attn.layers.bahdanau import BahdanauAttention
from keras_attn.layers.bidirectional_encoder import BidirectionalEncoder
from keras_attn.layers.core import checks
from keras_attn.layers.decoder import AttentionDecoder
from keras_attn.layers.local import LocalAttention
from keras_attn.layers.luong import LuongAttention
from keras_attn.ops.masks import masked_mean
from keras_attn.ops.tensors import Tensor
from keras_attn.text.models.base import real_tokens, register, warn_if_unused
from keras_attn.text.models.translator import Translator
from keras_attn.text.tokenizer import Tokenizer


@register
class RecurrentTranslator(Translator):
    """A bidirectional GRU read by an `AttentionDecoder`, with one embedding for both ends.

    Args:
        tokenizer: From `Tokenizer.train`, on the texts of both languages.
        attention: One of
            "bahdanau": `BahdanauAttention`, in Bahdanau's order;
            "luong": `LuongAttention` with the "scaled_dot" score, with input feeding;
            "local": the same with predictive `LocalAttention`.
        width: That of the embedding.
        units: The width of the decoder's state, and of the encoder's two directions together.
        window: The half-width of "local", 10 by default.
        dropout: The rate on the embeddings, the memory and the decoder's output.
        max_length: Texts are cut to this many tokens, with a warning.
        beam_size, length_penalty: The defaults of `translate`, which the model's file keeps.
    """

    peak_rate = 5e-3
    sizes: ClassVar = {
        "narrow": {"width": 64, "units": 96, "dropout": 0.05},
        "large": {"width": 256, "units": 512, "dropout": 0.1},
    }

    def __init__(
        self,
        tokenizer: Tokenizer,
        *,
        attention: str = "bahdanau",
        width: int = 128,
        units: int = 192,
        window: int | None = None,
        dropout: float = 0.1,
        max_length: int = 256,
        beam_size: int = 4,
        length_penalty: float = 0.6,
        **kwargs: Any,
    ) -> None:
        super().__init__(tokenizer, width, dropout, max_length, beam_size, length_penalty, **kwargs)
        self.attention = checks.option("attention", attention, ("bahdanau", "luong", "local"))
        self.units = checks.size("units", units)
        if units % 2:
            raise ValueError(f"`units` must be even, half for each direction. Received: {units=}")
        self.window = checks.optional_size("window", window) or 10
        warn_if_unused("window", window and attention != "local", f"{attention=}")
        self.useful_steps = 1400 if width <= 64 else 2300

        layers, make = keras.layers, self.sublayer
        self.noise = make(layers.Dropout, "noise", dropout)
        self.encoder = make(BidirectionalEncoder, "encoder", units // 2, cell="gru")
        self.bridge = make(layers.Dense, "bridge", units, "tanh")
        cell = make(layers.GRUCell, "cell", units)
        style = "bahdanau" if attention == "bahdanau" else "luong"
        self.decoder = make(AttentionDecoder, "decoder", cell, self._make_attention(), style=style)
        self.readout = make(layers.Dense, "readout", width)
        self.norm = make(layers.LayerNormalization, "norm", epsilon=1e-5)
        self.build()

    def build(self, input_shape: Any = None) -> None:
        if self.built:
            return
        embedded, memory = (None, None, self.width), (None, None, self.units)
        self.embedding.build(embedded[:2])
        self.encoder.build(embedded)
        self.bridge.build((None, self.units))
        self.decoder.build(embedded, memory)
        self.readout.build((None, self.decoder.compute_output_shape(embedded, memory)[-1]))
        self.norm.build((None, self.width))

    def call(self, inputs: tuple[Tensor, Tensor], training: bool | None = None) -> Tensor:
        source, target = inputs
        memory, memory_mask, state = self._read_source(source, training)
        options = {"mask": real_tokens(target), "memory_mask": memory_mask, "training": training}
        features = self.decoder(self._embed(target, training), memory, state, **options)
        logits = self._read_out(ops.reshape(features, (-1, features.shape[-1])), training)
        return ops.reshape(logits, (*ops.shape(target), logits.shape[-1]))

    def start(self, source: Tensor, max_length: int | Tensor) -> tuple[Any, Any]:
        memory, mask, state = self._read_source(source, training=False)
        batch = ops.shape(source)[0]
        return self.decoder.prepare(memory, mask), self.decoder.initial_state(batch, state)

    def step(self, ids: Tensor, memory: Any, state: Any, index: int | Tensor) -> tuple[Tensor, Any]:
        features, state = self.decoder.step(self._embed(ids, False), state, memory, index)
        return self._read_out(features, False), state

    def alignments(self, found: dict[str, Any]) -> list[Tensor]:
        return [found["decoder"][:, None]]

    def _make_attention(self) -> keras.Layer:
        if self.attention == "bahdanau":
            return self.sublayer(BahdanauAttention, "attention", self.width)
        # Under Adam the unscaled scores saturate within an epoch, and attention stops learning.
        if self.attention == "luong":
            return self.sublayer(LuongAttention, "attention", "scaled_dot")
        options = {"mode": "predictive", "units": self.width}
        return self.sublayer(LocalAttention, "attention", self.window, "scaled_dot", **options)

    def _embed(self, ids: Tensor, training: bool | None) -> Tensor:
        return self.noise(self.embedding(ids) * math.sqrt(self.width), training=training)

    def _read_source(self, source: Tensor, training: bool | None) -> tuple[Tensor, Tensor, Tensor]:
        mask = real_tokens(source)
        memory = self.encoder(self._embed(source, training), mask=mask, training=training)
        memory = self.noise(memory, training=training)
        return memory, mask, self.bridge(masked_mean(memory, mask))

    def _read_out(self, features: Tensor, training: bool | None) -> Tensor:
        return self._logits(self.norm(self.readout(self.noise(features, training=training))))
