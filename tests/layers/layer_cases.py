"""The table of layers that the contract holds. A new layer is one more row.

A layer's first row is held to every rule, so make it a quick one. Its other rows differ in their
arithmetic, and are held to the rules about that.

Sizes are distinct primes, or products of them where heads must divide, so swapped axes fail.
"""

import dataclasses
from functools import partial as bind

import keras
import numpy as np
import pytest
import reference as ref
from harness import Case
from keras.layers import GRUCell, LSTMCell
from own_scores import Distance

import keras_attn as ka
from keras_attn.layers.core.base import MaskedLayer
from keras_attn.layers.core.masking import mask_of
from keras_attn.ops.masks import zero_masked
from keras_attn.patterns import Global, Tiles

QUERY = {"query": ("queries", 13), "value": ("keys", 17)}
EQUAL_WIDTHS = {**QUERY, "value": ("keys", 13)}
GROUPED_VALUES = {**QUERY, "value": ("keys", 3 * 2)}
SEQUENCE, GROUPED_SEQUENCE = {"inputs": ("steps", 13)}, {"inputs": ("steps", 3 * 2)}
TWO_SEQUENCES = {"inputs": ("queries", 13), "memory": ("keys", 17)}
EPISODES = {**QUERY, "query": (13,)}

READING = [("queries", None), ("queries", "keys")]
READING_HEADS = [("queries", None), (None, "queries", "keys")]
SELF_READING = [("steps", None), (None, "steps", "steps")]

# A sample's gradient is an estimate, and REINFORCE trains only inside its wrapper.
HARD_SKIPS = {"straight_through": ("gradients",), "reinforce": ("gradients", "fit")}

GROUPED = {"key_dim": 4, "num_key_value_heads": 2}
MODERN = {"window": 2, "rotary": True}
OF_HEADS = {"use_gate": True, "scale": 0.7, "softcap": 1.5, "qk_norm": True}
OF_BLOCKS = {"normalization": "rms", "gated": True, "norm_first": True, "causal": True}


def scored(make, score, inputs=QUERY, **equation):
    return Case(make, inputs, READING, bind(ref.scored, score=score, **equation))


def luong(name, score, align=ref.soft, inputs=QUERY, **options):
    return scored(bind(ka.LuongAttention, name, **options), score, inputs, align=align)


def hard(name, score, estimator):
    case = scored(bind(ka.HardAttention, name, estimator=estimator), score, align=ref.best)
    return dataclasses.replace(case, skip=HARD_SKIPS[estimator])


def multi_dimensional(name, score, **options):
    make = bind(ka.MultiDimensionalAttention, 3, name, **options)
    equations = bind(ref.multi_dimensional, score=score, groups=3)
    return Case(make, GROUPED_VALUES, READING_HEADS, equations)


def block(inputs, heads=3, sizes=None, **options):
    def make(dropout=0.0, **settings):
        return ka.TransformerBlock(
            heads,
            19,
            dropout=dropout,
            attention_dropout=dropout,
            cross_attention="memory" in inputs,
            **(sizes or {"key_dim": 2}),
            **options,
            **settings,
        )

    both = [("queries", 13), (heads, "queries", "queries"), (heads, "queries", "keys")]
    outputs = both if "memory" in inputs else SELF_READING
    return Case(make, inputs, outputs, bind(ref.block, heads=heads, **options))


def stack(blocks, own=dict, table=None, sees=None, **options):
    """`own()` gives the options that the equations need not be told."""

    def make(dropout=0.0, **settings):
        rates = {"dropout": dropout, "attention_dropout": dropout, "drop_path": 0.3 * bool(dropout)}
        return ka.TransformerStack(blocks, 3, 19, **own(), **rates, **options, **settings)

    equations = bind(ref.stack, heads=3, position_bias=table, sees=sees, **options)
    return Case(make, SEQUENCE, [SELF_READING[0], *[SELF_READING[1]] * blocks], equations)


def one_table():
    return {"value_dim": 5, "use_bias": False, "position_bias": ka.RelativePositionBias(2)}


def encoder(name, cell):
    def make(**settings):
        return ka.BidirectionalEncoder(2, cell=name, trainable=settings.get("trainable", True))

    return Case(make, SEQUENCE, [("steps", 4)], lambda w, x: [ref.bidirectional(w.rnn, x, cell)])


def hierarchical(encoder, cell):
    return Case(
        bind(ka.HierarchicalAttention, 2, encoder=encoder),
        {"inputs": ("sentences", "words", 13)},
        [(None,), ("sentences", "words"), ("sentences",)],
        bind(ref.hierarchical, cell=cell),
    )


def decoder(style, make_cell, cells, attention):
    def make(**settings):
        own = {"trainable": settings.pop("trainable", True), "style": style}
        return ka.AttentionDecoder(make_cell(), attention.make(**settings), **own)

    equations = bind(ref.decoder, cells=cells, attention=attention.equations, style=style)
    # Its weights are stacked after the loop that uses them, so they have no gradient.
    skip = (*attention.skip, "attribution")
    return Case(make, TWO_SEQUENCES, attention.outputs, equations, skip=skip)


def gate(make, equations, outputs, inputs=SEQUENCE):
    return Case(lambda **_: make(), inputs, outputs, equations, skip=("dropout",))


@keras.saving.register_keras_serializable(package="tests")
class SummedTokens(MaskedLayer):
    """The contract takes no output that is longer than the input, so this sums the real steps."""

    keeps_mask = False

    def __init__(self, **kwargs):
        super().__init__(**kwargs)
        self.inner = ka.LearnedTokens(2, dtype=self.dtype_policy)

    def build(self, inputs_shape):
        self.inner.build(inputs_shape)

    def call(self, inputs, mask=None, inputs_mask=None):
        steps = self.inner(inputs, mask=inputs_mask if mask is None else mask)
        return keras.ops.sum(zero_masked(keras.ops.cos(steps) / 16, mask_of(steps)), axis=1)


def stacked_cells():
    return keras.layers.StackedRNNCells([GRUCell(2), LSTMCell(23)])


QUERY_CASES = {
    "bahdanau": scored(bind(ka.BahdanauAttention, 19), ref.additive),
    "gate": scored(bind(ka.BahdanauAttention, None, gate=True), ref.additive, gate=True),
    "sparse": scored(
        bind(ka.BahdanauAttention, 19, alignment="sparsemax"), ref.additive, align=ref.sparse
    ),
    "own_score": scored(lambda **x: ka.LuongAttention(Distance(0.25), **x), ref.distance),
    "dot": luong("dot", ref.dot, inputs=EQUAL_WIDTHS),
    "scaled_dot": luong("scaled_dot", ref.scaled_dot, inputs=EQUAL_WIDTHS),
    "general": luong("general", ref.bilinear),
    "concat": luong("concat", ref.concat, units=19),
    "mlp": luong("mlp", ref.mlp, ref.proportional, units=19),
    "location": luong("location", ref.location, max_length=3),
    "predictive": scored(
        bind(ka.LocalAttention, 3, "concat", mode="predictive", units=19),
        ref.concat,
        align=bind(ref.predictive, window=3),
    ),
    "monotonic": scored(
        bind(ka.LocalAttention, 2), ref.bilinear, align=bind(ref.monotonic, window=2)
    ),
    "reinforce": hard("concat", ref.concat, "reinforce"),
    "straight_through": hard("general", ref.bilinear, "straight_through"),
    "multi_bilinear": multi_dimensional("bilinear", ref.bilinear),
    "multi_additive": multi_dimensional("additive", ref.additive, units=19),
    "cross_grouped": Case(
        bind(ka.MultiHeadCrossAttention, 6, **GROUPED),
        QUERY,
        READING_HEADS,
        bind(ref.cross_attention, heads=6),
    ),
    "cross": Case(
        bind(ka.MultiHeadCrossAttention, 3),
        {**QUERY, "query": ("queries", 3 * 2)},
        READING_HEADS,
        bind(ref.cross_attention, heads=3),
    ),
    "cross_options": Case(
        bind(ka.MultiHeadCrossAttention, 6, **GROUPED, **OF_HEADS, value_dim=5, output_dim=7),
        QUERY,
        READING_HEADS,
        bind(ref.cross_attention, heads=6, **OF_HEADS),
    ),
}

DECODER_CASES = {
    "bahdanau_gru": decoder("bahdanau", bind(GRUCell, 23), [ref.gru], QUERY_CASES["bahdanau"]),
    "bahdanau_stack_heads": decoder(
        "bahdanau", stacked_cells, [ref.gru, ref.lstm], QUERY_CASES["cross_grouped"]
    ),
    "luong_lstm_local": decoder("luong", bind(LSTMCell, 23), [ref.lstm], QUERY_CASES["monotonic"]),
    "luong_gru_hard": decoder("luong", bind(GRUCell, 23), [ref.gru], QUERY_CASES["reinforce"]),
}

CASES = {
    **QUERY_CASES,
    "query_alone_causal": Case(
        ka.LuongAttention,
        {"query": ("steps", 13)},
        [("steps", 13), ("steps", "steps")],
        bind(ref.scored, score=ref.bilinear, align=ref.causal),
        {"use_causal_mask": True},
    ),
    "self_window_grouped_rotary": Case(
        bind(ka.MultiHeadSelfAttention, 6, **GROUPED, **MODERN),
        SEQUENCE,
        SELF_READING,
        bind(ref.self_attention, heads=6, **MODERN),
    ),
    "self": Case(
        bind(ka.MultiHeadSelfAttention, 3),
        GROUPED_SEQUENCE,
        SELF_READING,
        bind(ref.self_attention, heads=3),
    ),
    "self_alibi": Case(
        bind(ka.MultiHeadSelfAttention, 3, position_bias="alibi", output_dim=7),
        GROUPED_SEQUENCE,
        SELF_READING,
        bind(ref.self_attention, heads=3, position_bias=ref.alibi),
    ),
    "stack_of_one": stack(
        1,
        bind(dict, pattern=Tiles(3, shift=1) | Global(1)),
        sees=lambda q, k: ((q - 1) // 3 == (k - 1) // 3) | (q < 1) | (k < 1),
        **{"key_dim": 4, "rotary": True, "rotary_dim": 2, "norm_first": True, "layer_scale": 0.1},
    ),
    "stack": stack(
        2, one_table, ref.clipped_table, **OF_HEADS, **OF_BLOCKS, key_dim=4, alignment="entmax15"
    ),
    "encoder": encoder("lstm", ref.lstm),
    "block_decoder": block(TWO_SEQUENCES, 6, GROUPED, causal=True, **MODERN),
    "block": block(SEQUENCE),
    "block_decoder_norm_first": block(TWO_SEQUENCES, causal=True, norm_first=True),
    "positions_learned": Case(
        lambda trainable=True, **_: ka.PositionalEncoding(
            learned=True, max_length=29, trainable=trainable
        ),
        SEQUENCE,
        [("steps", 13)],
        ref.learned_positions,
    ),
    "positions": Case(
        lambda **_: ka.PositionalEncoding(), SEQUENCE, [("steps", 13)], ref.positional_encoding
    ),
    "pooling_groups": Case(
        bind(ka.AttentionPooling, 19, groups=3, gated=True),
        GROUPED_SEQUENCE,
        [(3 * 2,), (3, "steps")],
        ref.gated_grouped_pooling,
    ),
    "pooling_sparse": Case(
        bind(ka.AttentionPooling, alignment="entmax15"),
        SEQUENCE,
        [(13,), ("steps",)],
        bind(ref.pooling, align=ref.entmax15),
    ),
    "pooling": Case(ka.AttentionPooling, SEQUENCE, [(13,), ("steps",)], ref.pooling),
    "structured": Case(
        bind(ka.StructuredSelfAttention, 19, 3), SEQUENCE, [(3, 13), (3, "steps")], ref.structured
    ),
    "hierarchical_plain": hierarchical(None, None),
    "hierarchical_gru": hierarchical("gru", ref.gru),
    "memory_linear": Case(
        bind(ka.RecurrentMemoryAttention, 19, "linear", episodes=2, start="query"),
        EPISODES,
        [(19,), (2, "keys")],
        bind(ref.recurrent_memory, linear=True, from_query=True),
    ),
    "memory": Case(
        bind(ka.RecurrentMemoryAttention, 19), EPISODES, [(19,), (3, "keys")], ref.recurrent_memory
    ),
    "squeeze": gate(bind(ka.SqueezeExcitation, 4), ref.squeeze_excitation, [("steps", 13), (13,)]),
    "cbam": gate(
        bind(ka.CBAM, 4, 3), bind(ref.cbam, kernel_size=3), [("steps", 13), (13,), ("steps",)]
    ),
    "skip_gate": gate(
        bind(ka.AttentionGate, 19),
        ref.attention_gate,
        [("queries", 13), ("queries",)],
        {"skip": ("queries", 13), "signal": ("keys", 17)},
    ),
    "tokens": gate(
        SummedTokens, lambda w, x: np.cos(ref.learned_tokens(w.inner, x)).sum(axis=0) / 16, [(13,)]
    ),
    **DECODER_CASES,
}


def class_of(case):
    layer = case.make()
    return type(getattr(layer, "inner", layer))


def _first_rows():
    firsts = {}
    for name, case in CASES.items():
        firsts.setdefault(class_of(case), name)
    return {name: CASES[name] for name in firsts.values()}


LAYERS = _first_rows()


def each(cases, *names, slow=()):
    """Run a test on every case, or on those named. Those in `slow` get that mark."""
    marks = dict.fromkeys(names or cases, ()) | dict.fromkeys(slow, pytest.mark.slow)
    rows = [pytest.param(cases[name], id=name, marks=mark) for name, mark in marks.items()]
    return pytest.mark.parametrize("case", rows)
