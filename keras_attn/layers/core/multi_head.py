"""What multi-head self-attention and cross-attention share."""

import math
from typing import Any

from keras import ops

from keras_attn.layers.core import checks
from keras_attn.layers.core.base import AttentionLayer
from keras_attn.layers.core.projection import Projection
from keras_attn.ops.attention import Attended
from keras_attn.ops.masks import zero_masked
from keras_attn.ops.tensors import Tensor, merge_heads


class MultiHeadLayer(AttentionLayer):
    """The sizes of the heads, the scaling of queries, and the output projection.

    Args:
        num_heads: The number of heads.
        key_dim: The width of a head. None means the query's width over `num_heads`.
        num_key_value_heads: Fewer heads of keys and values, each shared by neighbouring query
            heads (Ainslie et al. 2023). It must divide `num_heads`.
    """

    def __init__(
        self,
        num_heads: int,
        key_dim: int | None = None,
        *,
        num_key_value_heads: int | None = None,
        **kwargs: Any,
    ) -> None:
        super().__init__(**kwargs)
        self.num_heads = checks.size("num_heads", num_heads)
        self.key_dim = checks.optional_size("key_dim", key_dim)
        self.num_key_value_heads = checks.optional_size("num_key_value_heads", num_key_value_heads)
        self.memory_heads = self.num_key_value_heads or self.num_heads
        checks.divides("num_key_value_heads", self.memory_heads, "`num_heads`", self.num_heads)

    def _size_heads(self, width: int) -> None:
        if self.key_dim is None:
            cure = ", unless `key_dim` is given"
            checks.divides("num_heads", self.num_heads, "the input's width", width, cure)
        self.head_width = self.key_dim or width // self.num_heads
        self.query_scale = 1 / math.sqrt(self.head_width)

    def _build_output(self, width: int) -> None:
        self._output = Projection(self, "output_kernel", (self.num_heads * self.head_width, width))

    def _project_output(self, attended: Attended) -> Tensor:
        output = self._output(merge_heads(attended.context))
        # A query that saw nothing must not come out as the bias.
        return (
            output if attended.active is None else zero_masked(output, ops.any(attended.active, 1))
        )
