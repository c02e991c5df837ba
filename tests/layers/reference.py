"""Every layer's equations in plain NumPy, for one row that has no padding.

Each takes the layer's weights `w` and the row's inputs, and returns the output and the attention
weights. Options are passed in rather than read off the layer, so a mixed-up option shows.
"""

import numpy as np

from keras_attn.testing.case import Weights as Weights


def sigmoid(x):
    return (1 + np.tanh(x / 2)) / 2


def softmax(scores, visible=True):
    """Over the visible entries of a vector; zeros if there are none."""
    visible = np.broadcast_to(visible, len(scores))
    weights = np.zeros(len(scores))
    if visible.any():
        weights[visible] = np.exp(scores[visible] - scores[visible].max())
        weights /= weights.sum()
    return weights


def _sparse(scores, visible, power):
    """`max(scores / power - τ, 0) ** power`, with τ found by bisection."""
    visible, weights = np.broadcast_to(visible, len(scores)), np.zeros(len(scores))
    if visible.any():
        z = scores[visible] / power
        low, high = z.max() - 1, z.max()
        for _ in range(60):
            middle = (low + high) / 2
            too_much = (relu(z - middle) ** power).sum() > 1
            low, high = (middle, high) if too_much else (low, middle)
        weights[visible] = relu(z - low) ** power
    return weights


def sparsemax(scores, visible=True):
    return _sparse(scores, visible, 1)


def entmax15(scores, visible=True):
    return _sparse(scores, visible, 2)


def relu(x):
    return np.maximum(x, 0)


def dense(w, name, x):
    return x @ getattr(w, f"{name}_kernel") + getattr(w, f"{name}_bias", 0)


def rms(x, gamma, epsilon):
    return gamma * x / np.sqrt((x**2).mean(axis=-1, keepdims=True) + epsilon)


ALIGNMENTS = {"softmax": softmax, "sparsemax": sparsemax, "entmax15": entmax15}


# Position biases: what head h of H adds for a key at distance d.


def alibi(w, d, h, heads):
    def slopes(n):
        return [2 ** (-8 * i / n) for i in range(1, n + 1)]

    below = 2 ** int(np.log2(heads))
    return -(slopes(below) + slopes(2 * below)[::2])[h] * abs(d)


def clipped_table(w, d, h, heads):
    furthest = len(w.position_bias.table) // 2
    return w.position_bias.table[np.clip(d, -furthest, furthest) + furthest, h]


# Scores: one query against the key at position j.


def dot(w, q, k, j):
    return q @ k


def scaled_dot(w, q, k, j):
    return q @ k / np.sqrt(len(k))


def bilinear(w, q, k, j, group=0):
    return q @ w.kernel[group] @ k


def additive(w, q, k, j, group=0):
    return np.tanh(q @ w.query_kernel + k @ w.key_kernel + w.bias) @ w.output_kernel[:, group]


def concat(w, q, k, j):
    kernel = np.concatenate([w.query_kernel, w.key_kernel])
    return np.tanh(np.concatenate([q, k]) @ kernel) @ w.output_kernel[:, 0]


def mlp(w, q, k, j):
    return sigmoid(additive(w, q, k, j) + w.output_bias[0])


def location(w, q, k, j):
    scores = q @ w.kernel
    return scores[j] if j < len(scores) else -np.inf


def distance(w, q, k, j, group=0):
    return -0.25 * w.shares[group] @ (q @ w.kernel - k @ w.keys.kernel) ** 2


# Alignments: the weights of query t, from its scores e.


def soft(w, e, q, t):
    return softmax(e)


def sparse(w, e, q, t):
    return sparsemax(e)


def causal(w, e, q, t):
    return softmax(e, np.arange(len(e)) <= t)


def proportional(w, e, q, t):
    return e / e.sum()


def best(w, e, q, t):
    return (e == e.max(initial=-np.inf)).astype(float)


def monotonic(w, e, q, t, window):
    return softmax(e, abs(np.arange(len(e)) - min(t, len(e) - 1)) <= window)


def predictive(w, e, q, t, window):
    p = len(e) * sigmoid(np.tanh(q @ w.predictor_kernel) @ w.predictor_output[:, 0])
    j, sigma = np.arange(len(e)), window / 2
    return softmax(e, abs(j - p) <= window) * np.exp(-((j - p) ** 2) / (2 * sigma**2))


# Query layers. `first` is the index of the first query.


def scored(w, query, value=None, key=None, *, score, align=soft, gate=False, first=0):
    value = query if value is None else value
    key = value if key is None else key
    weights = np.zeros((len(query), len(key)))
    for t, q in enumerate(query):
        scores = np.array([score(w.scorer, q, k, j) for j, k in enumerate(key)])
        weights[t] = align(w, scores, q, first + t)
    scale = sigmoid(query @ w.gate_kernel + w.gate_bias) if gate else 1
    return scale * (weights @ value), weights


def multi_dimensional(w, query, value, *, score, groups, first=0):
    weights = np.zeros((groups, len(query), len(value)))
    for g, t in np.ndindex(groups, len(query)):
        weights[g, t] = softmax(np.array([score(w.scorer, query[t], k, 0, g) for k in value]))
    slices = np.split(value, groups, axis=1)
    return np.concatenate([a @ v for a, v in zip(weights, slices, strict=True)], axis=1), weights


def _rotate(x, base, width):
    """Of the first d features, i and i + d/2 are one complex number, turned by p / base^(2i/d)."""
    half = width // 2
    angles = np.outer(np.arange(len(x)), base ** (-np.arange(half) / half))
    turned = (x[:, :half] + 1j * x[:, half:width]) * np.exp(1j * angles)
    return np.concatenate([turned.real, turned.imag, x[:, width:]], axis=1)


def _heads(
    w,
    x,
    qkv,
    visible,
    *,
    heads,
    rotary=False,
    rotary_base=10000.0,
    rotary_dim=None,
    scale=None,
    softcap=None,
    qk_norm=False,
    use_gate=False,
    alignment="softmax",
    position_bias=None,
    bias=0,
):
    width = qkv[0].shape[1] // heads
    shared = qkv[1].shape[1] // width
    q, k, v = (np.split(y, n, axis=1) for y, n in zip(qkv, (heads, shared, shared), strict=True))
    weights, contexts = np.zeros((heads, *visible.shape)), []
    i, j = np.indices(visible.shape)
    for h in range(heads):
        g = h // (heads // shared)
        queries, keys = q[h], k[g]
        if qk_norm:
            queries, keys = rms(queries, w.query_gamma, 1e-6), rms(keys, w.key_gamma, 1e-6)
        if rotary:
            queries, keys = (_rotate(y, rotary_base, rotary_dim or width) for y in (queries, keys))
        scores = queries @ keys.T * (scale or 1 / np.sqrt(width))
        scores = softcap * np.tanh(scores / softcap) if softcap else scores
        scores += np.broadcast_to(bias, weights.shape)[h]
        scores += position_bias(w, j - i, h, heads) if position_bias else 0
        for t in range(len(queries)):
            weights[h, t] = ALIGNMENTS[alignment](scores[t], visible[t])
        contexts.append(weights[h] @ v[g])
    gate = sigmoid(dense(w, "gate", x)) if use_gate else 1
    output = dense(w, "output", gate * np.concatenate(contexts, axis=1))
    return output * visible.any(axis=1, keepdims=True), weights


def cross_attention(w, query, value, key=None, *, first=0, **options):
    key = value if key is None else key
    qkv = dense(w, "query", query), dense(w, "key", key), dense(w, "value", value)
    return _heads(w, query, qkv, np.ones((len(query), len(key)), bool), **options)


# Sequence layers.


def self_attention(
    w, x, *, heads, key_dim=None, window=None, causal=False, allowed=True, sees=None, **options
):
    value_dim = len(w.output_kernel) // heads
    key_dim = key_dim or value_dim
    shared = (w.qkv_kernel.shape[1] - heads * key_dim) // (key_dim + value_dim)
    qkv = np.split(dense(w, "qkv", x), [heads * key_dim, (heads + shared) * key_dim], axis=1)
    i, j = np.indices((len(x), len(x)))
    visible = (abs(i - j) <= (window or np.inf)) & ((j <= i) | (not causal)) & allowed
    visible = visible & sees(i, j) if sees else visible
    return _heads(w, x, qkv, visible, heads=heads, **options)


def norm(w, x, normalization="layer", epsilon=1e-5):
    if normalization == "rms":
        return rms(x, w.gamma, epsilon)
    beta = 0 if w.beta is None else w.beta
    return rms(x - x.mean(axis=1, keepdims=True), w.gamma, epsilon) + beta


def block(
    w,
    x,
    memory=None,
    *,
    norm_first=False,
    normalization="layer",
    epsilon=1e-5,
    activation=relu,
    gated=False,
    layer_scale=None,
    **options,
):
    def sublayer(x, name, f):
        n = getattr(w, f"{name}_norm")
        y, *weights = f(norm(n, x, normalization, epsilon) if norm_first else x)
        y = y * getattr(w, f"{name}_scale") if layer_scale else y
        return (x + y if norm_first else norm(n, x + y, normalization, epsilon)), weights

    def feed_forward(x):
        f = w.feed_forward
        hidden = activation(dense(f, "hidden", x)) * (dense(f, "linear", x) if gated else 1)
        return [dense(f, "output", hidden)]

    x, weights = sublayer(x, "self", lambda x: self_attention(w.self_attention, x, **options))
    if memory is not None:
        names = options.keys() & {"heads", "scale", "softcap", "qk_norm", "use_gate", "alignment"}
        both = {name: options[name] for name in names}
        x, more = sublayer(
            x, "memory", lambda x: cross_attention(w.memory_attention, x, memory, **both)
        )
        weights += more
    return sublayer(x, "feed_forward", feed_forward)[0], *weights


def stack(w, x, memory=None, **options):
    weights = []
    for own in w.blocks:
        x, *more = block(own, x, memory, **options)
        weights += more
    if options.get("norm_first"):
        x = norm(w.norm, x, options.get("normalization", "layer"))
    return x, *weights


def positional_encoding(w, x, *, start=0):
    output = x.copy()
    for p, f in np.ndindex(x.shape):
        angle = (start + p) / 10000 ** (2 * (f // 2) / x.shape[1])
        output[p, f] += np.cos(angle) if f % 2 else np.sin(angle)
    return (output,)


def learned_positions(w, x):
    return (x + w.table[: len(x)],)


def pooling(w, x, align=softmax):
    weights = align(np.tanh(x @ w.kernel + w.bias) @ w.queries[0])
    return weights @ x, weights


def gated_grouped_pooling(w, x):
    keys = np.tanh(x @ w.kernel + w.bias) * sigmoid(dense(w, "gate", x))
    weights = np.array([softmax(keys @ u) for u in w.queries])
    slices = np.split(x, len(weights), axis=1)
    return np.concatenate([a @ h for a, h in zip(weights, slices, strict=True)]), weights


def structured(w, x):
    weights = np.array([softmax(e) for e in w.queries @ np.tanh(w.kernel.T @ x.T)])
    return weights @ x, weights


# Gates and tokens. A row may have one to three axes of places.


def _excite(w, pooled):
    return dense(w, "output", relu(dense(w, "hidden", pooled)))


def squeeze_excitation(w, x):
    cells = x.reshape(-1, x.shape[-1])
    gates = sigmoid(_excite(w, cells.mean(axis=0))) if x.size else np.zeros(x.shape[-1])
    return x * gates, gates


def cbam(w, x, kernel_size):
    if not x.size:
        return x, np.zeros(x.shape[-1]), np.zeros(0)
    cells, axes = x.reshape(-1, x.shape[-1]), x.ndim - 1
    by_channel = sigmoid(_excite(w, cells.mean(axis=0)) + _excite(w, cells.max(axis=0)))
    x = x * by_channel
    pooled = np.stack([x.mean(axis=-1), x.max(axis=-1)], axis=-1)
    pooled = np.pad(pooled, [(kernel_size // 2,) * 2] * axes + [(0, 0)])
    by_place = np.zeros(x.shape[:-1])
    for place in np.ndindex(by_place.shape):
        around = pooled[tuple(slice(i, i + kernel_size) for i in place)]
        by_place[place] = sigmoid(around.ravel() @ w.place_kernel[:, 0] + w.place_bias[0])
    return x * by_place[..., None], by_channel, by_place


def _resize(x, sizes):
    """Linear interpolation between the middles of the cells."""
    for axis, (have, need) in enumerate(zip(x.shape, sizes, strict=False)):
        old, new = ((np.arange(n) + 0.5) / max(n, 1) for n in (have, need))
        shares = np.reshape([np.interp(new, old, row) for row in np.eye(have)], (have, need))
        x = np.moveaxis(np.tensordot(x, shares, (axis, 0)), -1, axis)
    return x


def attention_gate(w, skip, signal):
    hidden = skip @ w.skip_kernel + _resize(signal, skip.shape[:-1]) @ w.signal_kernel + w.bias
    gates = sigmoid(dense(w, "output", relu(hidden)))
    return skip * gates, gates[..., 0]


def learned_tokens(w, x):
    return np.concatenate([w.tokens, x.reshape(-1, x.shape[-1])])


# Recurrent layers. A cell maps an input and a list of states to the new list, hidden vector first.


def gru(w, x, state):
    (h,) = state
    xz, xr, xh = np.split(x @ w.kernel + w.bias[0], 3)
    hz, hr, hh = np.split(h @ w.recurrent_kernel + w.bias[1], 3)
    z, r = sigmoid(xz + hz), sigmoid(xr + hr)
    return [z * h + (1 - z) * np.tanh(xh + r * hh)]


def lstm(w, x, state):
    h, c = state
    i, f, g, o = np.split(x @ w.kernel + h @ w.recurrent_kernel + w.bias, 4)
    c = sigmoid(f) * c + sigmoid(i) * np.tanh(g)
    return [sigmoid(o) * np.tanh(c), c]


def _zero_state(w, cell):
    return [np.zeros(len(w.recurrent_kernel))] * {gru: 1, lstm: 2}[cell]


def bidirectional(w, x, cell):
    def run(w, x):
        state, outputs = _zero_state(w, cell), np.zeros((len(x), len(w.recurrent_kernel)))
        for t in range(len(x)):
            state = cell(w, x[t], state)
            outputs[t] = state[0]
        return outputs

    forward, backward = run(w.forward_layer.cell, x), run(w.backward_layer.cell, x[::-1])
    return np.concatenate([forward, backward[::-1]], axis=1)


def hierarchical(w, sentences, *, cell):
    """`sentences` is a list of arrays, none of them empty. So are the word weights."""

    def level(w, x):
        return pooling(w.pooling, bidirectional(w.encoder.rnn, x, cell) if cell else x)

    pooled = [level(w.word_level, words) for words in sentences]
    width = len(w.word_level.pooling.kernel)
    output, weights = level(w.sentence_level, np.reshape([v for v, _ in pooled], (-1, width)))
    return output, [a for _, a in pooled], weights


def recurrent_memory(w, query, memory, *, linear=False, from_query=False):
    e = query @ w.start_kernel if from_query else np.zeros(len(w.cell.recurrent_kernel))
    weights = []
    for s in w.scorers:
        asked = np.concatenate([e, query])
        # The paper's linear score also adds a term in e and the query; any such term cancels.
        scores = [
            m @ s.kernel[:, 0] + asked.sum() if linear else additive(s, asked, m, 0) for m in memory
        ]
        weights.append(softmax(np.array(scores)))
        (e,) = gru(w.cell, weights[-1] @ memory, [e])
    return e * bool(len(memory)), np.array(weights)


def decoder(w, inputs, memory, *, cells, attention, style, states=None):
    """`cells` lists the stack from the bottom, and `states` the first state of each."""
    stack = list(zip(w.cell.cells if len(cells) > 1 else [w.cell], cells, strict=True))
    states = list(states or [_zero_state(*pair) for pair in stack])
    outputs, weights = [], [attention(w.attention, states[-1][0][None][:0], memory)[1]]

    def attend(query, t):
        context, a = attention(w.attention, query[None], memory, first=t)
        weights.append(a)
        return context[0]

    def advance(x):
        for i, (cell_weights, cell) in enumerate(stack):
            states[i] = cell(cell_weights, x, states[i])
            x = states[i][0]
        return x

    for t, y in enumerate(inputs):
        if style == "bahdanau":
            c = attend(states[-1][0], t)
            outputs.append(np.concatenate([advance(np.concatenate([y, c])), c, y]))
        else:
            h = advance(np.concatenate([y, outputs[-1] if t else 0 * states[-1][0]]))
            outputs.append(np.tanh(np.concatenate([attend(h, t), h]) @ w.output_kernel))
    return np.array(outputs), np.concatenate(weights, axis=-2)
