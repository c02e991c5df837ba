"""Every name that a release's manual has shown stays importable. Only add here."""

import importlib

import pytest

RELEASED = {
    "keras_attn": """
        AspectClassifier AttentionDecoder AttentionPooling BahdanauAttention CustomScore
        DocumentClassifier HardAttention HierarchicalAttention KeepBest LocalAttention
        LuongAttention MultiDimensionalAttention MultiHeadCrossAttention MultiHeadSelfAttention
        PositionalEncoding RecurrentMemoryAttention RecurrentTranslator Reinforce
        StructuredSelfAttention TextClassifier TokenAccuracy TokenCrossentropy Tokenizer
        TransformerBlock TransformerTranslator WarmupDecay assign_weights attention_weights
        explain_heads explain_images export faithfulness load_corpus named_weights read_labelled
        read_pairs read_series __version__
        attention_rollout attribute explain_model
        BidirectionalEncoder PositionBias RelativePositionBias TransformerStack
        load_pretrained beam_search patterns
        AttentionGate CBAM LearnedTokens SqueezeExcitation
    """,
    "keras_attn.patterns": "Causal Global Pattern Prefix Tiles Window",
    "keras_attn.testing": "OPTIONAL_RULES RULES check_layer check_padding",
    "keras_attn.text.tokenizer": "Tokenizer",  # Pickles name it.
}


@pytest.mark.parametrize("path", RELEASED)
def test_a_released_path_keeps_its_names(path):
    module = importlib.import_module(path)
    assert [name for name in RELEASED[path].split() if not hasattr(module, name)] == []


def test_every_exported_name_is_pinned():
    for path in ("keras_attn", "keras_attn.testing"):
        assert set(importlib.import_module(path).__all__) <= set(RELEASED[path].split())
