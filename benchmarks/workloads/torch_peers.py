"""PyTorch's own layers, holding the weights of ours."""

from typing import Any

import numpy as np

from workloads.steps import Way


def multi_head(values: list[np.ndarray], heads: int, band: np.ndarray | None, causal: bool) -> Way:
    """For batches with no padding."""
    import torch
    from torch.nn.functional import scaled_dot_product_attention as attention

    weights = [torch.tensor(value, requires_grad=True) for value in values]
    seen = None if band is None else torch.tensor(band)

    def call(x: Any, _: None) -> Any:
        batch, length, width = x.shape
        fused = torch.addmm(weights[1], x.view(-1, width), weights[0])
        q, k, v = fused.view(batch, length, 3, heads, -1).permute(2, 0, 3, 1, 4)
        context = attention(q, k, v, seen, is_causal=causal).transpose(1, 2)
        return torch.addmm(weights[3], context.reshape(-1, width), weights[2]).view(x.shape)

    return Way(call, weights)


def block(values: list[np.ndarray], heads: int, width: int, ff_dim: int) -> Way:
    import torch

    layer = torch.nn.TransformerEncoderLayer(width, heads, ff_dim, 0.0, batch_first=True)
    in_its_order = [*values[:4], *values[6:10], *values[4:6], *values[10:]]
    for weight, value in zip(layer.parameters(), in_its_order, strict=True):
        weight.data = torch.tensor(value.T.copy())
    return Way(
        lambda x, mask: layer(x, src_key_padding_mask=None if mask is None else ~mask),
        list(layer.parameters()),
    )


def encoder(values: list[np.ndarray], cell: str, width: int, units: int) -> Way:
    import torch
    from torch.nn.utils.rnn import pack_padded_sequence, pad_packed_sequence

    layer = getattr(torch.nn, cell.upper())(width, units, batch_first=True, bidirectional=True)
    gates = [1, 0, 2] if cell == "gru" else [0, 1, 2, 3]
    for way in (0, 1):
        kernel, recurrent, bias = values[3 * way : 3 * way + 3]
        biases = bias if cell == "gru" else (bias, 0 * bias)
        for weight, x in zip(layer.all_weights[way], (kernel, recurrent, *biases), strict=True):
            by_gate = np.split(x.T, len(gates))
            weight.data = torch.tensor(np.concatenate([by_gate[gate] for gate in gates]))

    def call(x: Any, mask: Any) -> Any:
        if mask is None:
            return layer(x)[0]
        packed = pack_padded_sequence(x, mask.sum(1), True, enforce_sorted=False)
        return pad_packed_sequence(layer(packed)[0], True, total_length=x.shape[1])[0]

    return Way(call, list(layer.parameters()))
