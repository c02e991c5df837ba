"""The table of layers that the contract holds. A new layer is one more row.

Sizes are distinct primes, or products of them where heads must divide, so swapped axes fail.
"""

from functools import partial as bind

import keras
import pytest
import reference as ref
from harness import Case, DocumentForm, Form, Input
from keras.layers import GRUCell, LSTMCell

import keras_attn as ka

_QUERY, _VALUE = Input("query", "q", "query_mask"), Input("value", "k", "value_mask")
_STEPS, _MEMORY = Input("inputs", "q", "inputs_mask"), Input("memory", "k", "memory_mask")
_LONE = Input("inputs", "k", "mask")

QUERY = Form((_QUERY, _VALUE), ("q.", "qk"))
QUERY_HEADS = Form((_QUERY, _VALUE), ("q.", ".qk"))
QUERY_ALONE = Form((Input("query", "k", "mask"),), ("k.", "kk"))
SEQUENCE = Form((_LONE,), ("k.", ".kk"))
TWO_SEQUENCES = Form((_STEPS, _MEMORY), ("q.", ".qq", ".qk"))
DECODER = Form((_STEPS, _MEMORY), ("q.", "qk"))
DECODER_HEADS = Form((_STEPS, _MEMORY), ("q.", ".qk"))
EPISODES = Form((Input("query", "", None), _VALUE), (".", ".k"))
DOCUMENT = DocumentForm((Input("inputs", "sw", "mask"),), (".", "sw", "s"))

GROUPED = {"key_dim": 4, "num_key_value_heads": 2}
MODERN = {"window": 2, "rotary": True}


def scored(make, score, form=QUERY, widths=(13, 17), options=None, **equation):
    return Case(make, bind(ref.scored, score=score, **equation), form, widths, options or {})


def luong(name, score, align=ref.soft, widths=(13, 17), **options):
    return scored(bind(ka.LuongAttention, name, **options), score, widths=widths, align=align)


def hard(name, score, estimator):
    make = bind(ka.HardAttention, name, estimator=estimator)
    return Case(make, bind(ref.scored, score=score, align=ref.best), QUERY, differentiable=False)


def multi_dimensional(name, score, **options):
    make = bind(ka.MultiDimensionalAttention, 3, name, **options)
    return Case(make, bind(ref.multi_dimensional, score=score, groups=3), QUERY_HEADS, (13, 3 * 2))


def block(form, heads=3, sizes=None, **options):
    def make(dropout=0.0, **settings):
        return ka.TransformerBlock(
            heads,
            19,
            dropout=dropout,
            attention_dropout=dropout,
            cross_attention=len(form.inputs) == 2,
            **(sizes or {"key_dim": 2}),
            **options,
            **settings,
        )

    return Case(make, bind(ref.block, heads=heads, **options), form)


def hierarchical(encoder, cell):
    make = bind(ka.HierarchicalAttention, 2, encoder=encoder)
    return Case(make, bind(ref.hierarchical, cell=cell), DOCUMENT)


def decoder(style, make_cell, cells, attention, form=DECODER):
    def make(**settings):
        return ka.AttentionDecoder(make_cell(), attention.make(**settings), style=style)

    equations = bind(ref.decoder, cells=cells, attention=attention.equations, style=style)
    return Case(make, equations, form, differentiable=attention.differentiable)


def stacked_cells():
    return keras.layers.StackedRNNCells([GRUCell(2), LSTMCell(23)])


QUERY_CASES = {
    "bahdanau": scored(bind(ka.BahdanauAttention, 19), ref.additive),
    "gate": scored(bind(ka.BahdanauAttention, None, gate=True), ref.additive, gate=True),
    "dot": luong("dot", ref.dot, widths=(13, 13)),
    "scaled_dot": luong("scaled_dot", ref.scaled_dot, widths=(13, 13)),
    "general": luong("general", ref.bilinear),
    "concat": luong("concat", ref.concat, units=19),
    "mlp": luong("mlp", ref.mlp, ref.proportional, units=19),
    "location": luong("location", ref.location, max_length=3),
    "monotonic": scored(
        bind(ka.LocalAttention, 2), ref.bilinear, align=bind(ref.monotonic, window=2)
    ),
    "predictive": scored(
        bind(ka.LocalAttention, 3, "concat", mode="predictive", units=19),
        ref.concat,
        align=bind(ref.predictive, window=3),
    ),
    "straight_through": hard("general", ref.bilinear, "straight_through"),
    "reinforce": hard("concat", ref.concat, "reinforce"),
    "multi_bilinear": multi_dimensional("bilinear", ref.bilinear),
    "multi_additive": multi_dimensional("additive", ref.additive, units=19),
    "cross": Case(
        bind(ka.MultiHeadCrossAttention, 3),
        bind(ref.cross_attention, heads=3),
        QUERY_HEADS,
        (3 * 2, 17),
    ),
    "cross_grouped": Case(
        bind(ka.MultiHeadCrossAttention, 6, **GROUPED),
        bind(ref.cross_attention, heads=6),
        QUERY_HEADS,
    ),
}

DECODER_CASES = {
    "bahdanau_gru": decoder("bahdanau", bind(GRUCell, 23), [ref.gru], QUERY_CASES["bahdanau"]),
    "bahdanau_stack_heads": decoder(
        "bahdanau", stacked_cells, [ref.gru, ref.lstm], QUERY_CASES["cross_grouped"], DECODER_HEADS
    ),
    "luong_lstm_local": decoder("luong", bind(LSTMCell, 23), [ref.lstm], QUERY_CASES["monotonic"]),
    "luong_gru_hard": decoder("luong", bind(GRUCell, 23), [ref.gru], QUERY_CASES["reinforce"]),
}

CASES = {
    **QUERY_CASES,
    "query_alone_causal": scored(
        ka.LuongAttention,
        ref.bilinear,
        QUERY_ALONE,
        options={"use_causal_mask": True},
        align=ref.causal,
    ),
    "self": Case(
        bind(ka.MultiHeadSelfAttention, 3), bind(ref.self_attention, heads=3), SEQUENCE, (3 * 2,)
    ),
    "self_window_grouped_rotary": Case(
        bind(ka.MultiHeadSelfAttention, 6, **GROUPED, **MODERN),
        bind(ref.self_attention, heads=6, **MODERN),
        SEQUENCE,
    ),
    "block": block(SEQUENCE),
    "block_norm_first": block(SEQUENCE, norm_first=True),
    "block_causal": block(SEQUENCE, causal=True),
    "block_causal_norm_first": block(SEQUENCE, 6, GROUPED, causal=True, norm_first=True, **MODERN),
    "block_decoder": block(TWO_SEQUENCES, 6, GROUPED, causal=True, **MODERN),
    "block_decoder_norm_first": block(TWO_SEQUENCES, causal=True, norm_first=True),
    "positions": Case(
        lambda **_: ka.PositionalEncoding(), ref.positional_encoding, Form((_LONE,), ("k.",))
    ),
    "pooling": Case(ka.AttentionPooling, ref.pooling, Form((_LONE,), (".", "k"))),
    "pooling_groups": Case(
        bind(ka.AttentionPooling, 19, groups=3),
        ref.grouped_pooling,
        Form((_LONE,), (".", ".k")),
        (3 * 2,),
    ),
    "structured": Case(
        bind(ka.StructuredSelfAttention, 19, 3), ref.structured, Form((_LONE,), ("..", ".k"))
    ),
    "hierarchical_gru": hierarchical("gru", ref.gru),
    "hierarchical_lstm": hierarchical("lstm", ref.lstm),
    "hierarchical_plain": hierarchical(None, None),
    "memory": Case(bind(ka.RecurrentMemoryAttention, 19), ref.recurrent_memory, EPISODES),
    "memory_linear": Case(
        bind(ka.RecurrentMemoryAttention, 19, "linear", episodes=2, start="query"),
        bind(ref.recurrent_memory, linear=True, from_query=True),
        EPISODES,
    ),
    **DECODER_CASES,
}


def each(cases, *names):
    """Run a test on every case, or on those named."""
    names = names or list(cases)
    return pytest.mark.parametrize("case", [cases[name] for name in names], ids=names)
