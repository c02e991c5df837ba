"""What multi-head self-attention and cross-attention share."""

import dataclasses
import math
from typing import Any

from keras import ops

from keras_attn.layers.core import checks
from keras_attn.layers.core.attention_layer import AttentionLayer
from keras_attn.layers.core.projection import Projection, own_weight
from keras_attn.ops.attention import Attended, Recipe
from keras_attn.ops.masks import zero_masked
from keras_attn.ops.tensors import Tensor, merge_heads

_QK_EPSILON = 1e-6


class MultiHeadLayer(AttentionLayer):
    """The sizes of the heads, the scaling of queries, and the output projection."""

    def __init__(
        self,
        num_heads: int,
        key_dim: int | None = None,
        *,
        num_key_value_heads: int | None = None,
        value_dim: int | None = None,
        output_dim: int | None = None,
        use_gate: bool = False,
        scale: float | None = None,
        softcap: float | None = None,
        qk_norm: bool = False,
        **kwargs: Any,
    ) -> None:
        super().__init__(**kwargs)
        self.num_heads = checks.size("num_heads", num_heads)
        self.key_dim = checks.optional_size("key_dim", key_dim)
        self.num_key_value_heads = checks.optional_size("num_key_value_heads", num_key_value_heads)
        self.value_dim = checks.optional_size("value_dim", value_dim)
        self.output_dim = checks.optional_size("output_dim", output_dim)
        self.use_gate = checks.flag("use_gate", use_gate)
        self.scale = checks.optional_positive("scale", scale)
        self.softcap = checks.optional_positive("softcap", softcap)
        self.qk_norm = checks.flag("qk_norm", qk_norm)
        self.memory_heads = self.num_key_value_heads or self.num_heads
        checks.divides("num_key_value_heads", self.memory_heads, "`num_heads`", self.num_heads)

    def _size_heads(self, width: int) -> tuple[int, int, int]:
        """Returns the widths of all heads' queries, keys and values."""
        if self.key_dim is None:
            cure = ", unless `key_dim` is given"
            checks.divides("num_heads", self.num_heads, "the input's width", width, cure)
        self.head_width = self.key_dim or width // self.num_heads
        self.head_value_width = self.value_dim or self.head_width
        self.query_scale = self.scale or 1 / math.sqrt(self.head_width)
        return (
            self.num_heads * self.head_width,
            self.memory_heads * self.head_width,
            self.memory_heads * self.head_value_width,
        )

    def _build_output(self, width: int) -> None:
        """Make the weights that come after those of the inputs, for queries of this width."""
        contexts = self.num_heads * self.head_value_width
        self._output = Projection(self, "output_kernel", (contexts, self.output_dim or width))
        if self.use_gate:
            self._gate = Projection(self, "gate_kernel", (width, contexts))
        for name in ("query_gamma", "key_gamma") if self.qk_norm else ():
            own_weight(self, name, (self.head_width,), "ones")

    def _recipe(self) -> Recipe:
        return dataclasses.replace(super()._recipe(), softcap=self.softcap)

    def _normed(self, name: str, heads: Tensor) -> Tensor:
        """The heads of "query" or "key", after any `qk_norm`."""
        if not self.qk_norm:
            return heads
        return ops.rms_normalization(heads, getattr(self, f"{name}_gamma"), epsilon=_QK_EPSILON)

    def _project_output(self, attended: Attended, query: Tensor) -> Tensor:
        context = merge_heads(attended.context)
        output = self._output(
            context * ops.sigmoid(self._gate(query)) if self.use_gate else context
        )
        if attended.active is None:
            return output
        # A query that saw nothing must not come out as the bias.
        return zero_masked(output, ops.any(attended.active, 1))
