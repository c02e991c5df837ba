"""Attention layers for Keras 3. Importing the package registers every class for loading."""

import sys

# `python -m keras_attn` runs this file first, but `--help` should not wait for TensorFlow.
if sys.argv[:1] == ["-m"] and sys.orig_argv[-len(sys.argv)] in ("keras_attn", "-mkeras_attn"):
    import keras_attn_command

    keras_attn_command.start()

from keras_attn import patterns
from keras_attn.data.corpora.loaders import load_corpus
from keras_attn.data.readers import read_labelled, read_pairs
from keras_attn.data.series import read_series
from keras_attn.explain.arrays import attention_rollout, explain_heads, explain_images
from keras_attn.explain.attribution import attribute
from keras_attn.explain.faithfulness import faithfulness
from keras_attn.explain.model import explain_model
from keras_attn.explain.weights import attention_weights
from keras_attn.layers.attention_gate import AttentionGate
from keras_attn.layers.bahdanau import BahdanauAttention
from keras_attn.layers.bidirectional_encoder import BidirectionalEncoder
from keras_attn.layers.cbam import CBAM
from keras_attn.layers.cross_attention import MultiHeadCrossAttention
from keras_attn.layers.decoder import AttentionDecoder
from keras_attn.layers.hard import HardAttention
from keras_attn.layers.hierarchical import HierarchicalAttention
from keras_attn.layers.learned_tokens import LearnedTokens
from keras_attn.layers.local import LocalAttention
from keras_attn.layers.luong import LuongAttention
from keras_attn.layers.multi_dimensional import MultiDimensionalAttention
from keras_attn.layers.parts.scores import CustomScore
from keras_attn.layers.pooling import AttentionPooling
from keras_attn.layers.position_bias import PositionBias, RelativePositionBias
from keras_attn.layers.positional_encoding import PositionalEncoding
from keras_attn.layers.recurrent_memory import RecurrentMemoryAttention
from keras_attn.layers.self_attention import MultiHeadSelfAttention
from keras_attn.layers.squeeze_excitation import SqueezeExcitation
from keras_attn.layers.structured import StructuredSelfAttention
from keras_attn.layers.transformer_block import TransformerBlock
from keras_attn.layers.transformer_stack import TransformerStack
from keras_attn.layers.weights.names import assign_weights, named_weights
from keras_attn.serving.export import export
from keras_attn.text.models.aspect_classifier import AspectClassifier
from keras_attn.text.models.document_classifier import DocumentClassifier
from keras_attn.text.models.recurrent_translator import RecurrentTranslator
from keras_attn.text.models.search import beam_search
from keras_attn.text.models.text_classifier import TextClassifier
from keras_attn.text.models.transformer_translator import TransformerTranslator
from keras_attn.text.pretrained.loading import load_pretrained
from keras_attn.text.tokenizer import Tokenizer
from keras_attn.training.callbacks import KeepBest
from keras_attn.training.losses import TokenAccuracy, TokenCrossentropy
from keras_attn.training.reinforce import Reinforce
from keras_attn.training.schedules import WarmupDecay

__version__ = "0.2.0"

__all__ = [
    "CBAM",
    "AspectClassifier",
    "AttentionDecoder",
    "AttentionGate",
    "AttentionPooling",
    "BahdanauAttention",
    "BidirectionalEncoder",
    "CustomScore",
    "DocumentClassifier",
    "HardAttention",
    "HierarchicalAttention",
    "KeepBest",
    "LearnedTokens",
    "LocalAttention",
    "LuongAttention",
    "MultiDimensionalAttention",
    "MultiHeadCrossAttention",
    "MultiHeadSelfAttention",
    "PositionBias",
    "PositionalEncoding",
    "RecurrentMemoryAttention",
    "RecurrentTranslator",
    "Reinforce",
    "RelativePositionBias",
    "SqueezeExcitation",
    "StructuredSelfAttention",
    "TextClassifier",
    "TokenAccuracy",
    "TokenCrossentropy",
    "Tokenizer",
    "TransformerBlock",
    "TransformerStack",
    "TransformerTranslator",
    "WarmupDecay",
    "assign_weights",
    "attention_rollout",
    "attention_weights",
    "attribute",
    "beam_search",
    "explain_heads",
    "explain_images",
    "explain_model",
    "export",
    "faithfulness",
    "load_corpus",
    "load_pretrained",
    "named_weights",
    "patterns",
    "read_labelled",
    "read_pairs",
    "read_series",
]
