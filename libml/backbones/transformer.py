"""The transformer of every backbone (Vaswani et al., 2017; Dosovitskiy et al., 2021).

Activations have shape (batch * tokens, width), so each dense layer is one matrix product.
"""

import re
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple

from libml.models.ops import Ops, Tensor

Weights = Mapping[str, Any]  # arrays by name; a kernel may be an `Int8Kernel`
_RESIDUAL_OUTPUT_PATTERN = re.compile(r"(patch_embed|\d+\.out_proj|\d+\.fc2)\.(kernel|bias)")


@dataclass(frozen=True)
class TransformerShape:
    """A transformer's hyperparameters. The field names are keys of the backbone file."""

    width: int
    head_count: int
    depth: int
    epsilon: float  # of the layer norms
    approximate_gelu: bool
    quick_gelu: bool = False  # x · sigmoid(1.702 x), in place of either GELU

    @classmethod
    def from_config(cls, config: Mapping[str, Any], approximate_gelu: bool) -> "TransformerShape":
        """Read the hyperparameters from a Hugging Face `config`."""
        keys = "hidden_size", "num_attention_heads", "num_hidden_layers", "layer_norm_eps"
        width, head_count, depth, epsilon = (config[key] for key in keys)
        return cls(width, head_count, depth, epsilon, approximate_gelu)

    @property
    def query_scale(self) -> float:
        """The scale of the attention logits, which is folded into the query projection."""
        return (self.width // self.head_count) ** -0.5


class Attention(NamedTuple):
    """The result of an attention layer."""

    output: Tensor  # (batch * queries, width)
    probabilities: Tensor  # (batch, heads, queries, tokens)


@dataclass(frozen=True)
class Transformer:
    """A transformer's layers, for one forward pass.

    Block n has the dense layers n.query, n.key, n.value, n.out_proj, n.fc1 and n.fc2, each with a
    `.kernel` and a `.bias`, and the layer norms n.norm1 and n.norm2, each with a `.scale` and a
    `.shift`. Pre-norm blocks need weights that have been through `center_weights`.
    """

    ops: Ops
    shape: TransformerShape
    weights: Weights
    token_count: Any  # per item
    batch_size: Any = -1  # either this or `token_count` may be -1, to be inferred
    attention_bias: Tensor | None = None  # added to logits of shape (batch, heads, tokens, tokens)
    token_sizes: Tensor | None = None  # (batch, tokens): the patches in each merged token

    def apply_pre_norm_block(
        self, x: Tensor, block_index: int, output_token: int | None = None
    ) -> Tensor:
        """Apply a ViT block. With `output_token`, compute only that token of each item."""
        name, query_count = str(block_index), self.token_count
        context_tokens = query_tokens = self.apply_norm(x, f"{name}.norm1")
        if output_token is not None:
            x = self.unflatten_tokens(x)[:, output_token]
            query_tokens, query_count = self.unflatten_tokens(context_tokens)[:, output_token], 1
        x = x + self.apply_attention(query_tokens, context_tokens, name, query_count)
        return x + self.apply_mlp(self.apply_norm(x, f"{name}.norm2"), name)

    def apply_post_norm_block(self, x: Tensor, block_index: int) -> Tensor:
        """Apply a BERT block."""
        name = str(block_index)
        x = x + self.ops.dropout(self.apply_attention(x, x, name, self.token_count))
        x = self.apply_norm(x, f"{name}.norm1", is_centered=False)
        x = x + self.ops.dropout(self.apply_mlp(x, name))
        return self.apply_norm(x, f"{name}.norm2", is_centered=False)

    def apply_attention(
        self, query_tokens: Tensor, context_tokens: Tensor, layer_name: str, query_count: int
    ) -> Tensor:
        """Return the output of `compute_attention`, which is shaped like `query_tokens`."""
        return self.compute_attention(query_tokens, context_tokens, layer_name, query_count).output

    def compute_attention(
        self, query_tokens: Tensor, context_tokens: Tensor, layer_name: str, query_count: int
    ) -> Attention:
        """Apply multi-head attention.

        Parameters
        ----------
        query_tokens : Tensor of shape (batch * query_count, width)
        context_tokens : Tensor of shape (batch * token_count, width)
            The source of the keys and values.
        layer_name : str
            The prefix of the weight names.
        query_count : int
            The number of queries per item.
        """
        ops, width, head_count = self.ops, self.shape.width, self.shape.head_count

        def split_heads(projected: Tensor, token_count: int) -> Tensor:
            shape = self.batch_size, token_count, head_count, width // head_count
            return ops.transpose(ops.reshape(projected, shape), (0, 2, 1, 3))

        query = split_heads(self.apply_dense(query_tokens, f"{layer_name}.query"), query_count)
        keys = self.apply_dense(context_tokens, f"{layer_name}.key")
        values = self.apply_dense(context_tokens, f"{layer_name}.value")
        key, value = split_heads(keys, self.token_count), split_heads(values, self.token_count)
        logits = ops.matmul(query, ops.transpose(key, (0, 1, 3, 2)))
        if self.attention_bias is not None:
            logits = logits + self.attention_bias
        probabilities = ops.softmax(logits)
        attended = ops.matmul(ops.dropout(probabilities), value)
        attended = ops.reshape(ops.transpose(attended, (0, 2, 1, 3)), (-1, width))
        return Attention(self.apply_dense(attended, f"{layer_name}.out_proj"), probabilities)

    def apply_mlp(self, x: Tensor, layer_name: str) -> Tensor:
        """Apply fc1, GELU and fc2."""
        hidden = self.apply_dense(x, f"{layer_name}.fc1")
        if self.shape.quick_gelu:
            hidden = hidden * self.ops.sigmoid(hidden * 1.702)
        else:
            hidden = self.ops.gelu(hidden, self.shape.approximate_gelu)
        return self.apply_dense(hidden, f"{layer_name}.fc2")

    def apply_dense(self, x: Tensor, layer_name: str) -> Tensor:
        """Apply the dense layer `layer_name`."""
        kernel, bias = self.weights[f"{layer_name}.kernel"], self.weights[f"{layer_name}.bias"]
        return self.ops.dense(x, kernel, bias)

    def apply_norm(self, x: Tensor, layer_name: str, is_centered: bool = True) -> Tensor:
        """Apply the layer norm `layer_name`. With `is_centered`, each row of `x` has mean 0."""
        scale, shift = self.weights[f"{layer_name}.scale"], self.weights[f"{layer_name}.shift"]
        return self.ops.layer_norm(x, scale, shift, self.shape.epsilon, is_centered)

    def average_tokens(self, x: Tensor, first_token: int = 0) -> Tensor:
        """Average `x` (batch, tokens, width) from `first_token` on, weighted by `token_sizes`."""
        ops = self.ops
        if self.token_sizes is None:
            return ops.mean(x[:, first_token:], axis=1)
        sizes = ops.expand_dims(self.token_sizes[:, first_token:], 2)
        return ops.sum(x[:, first_token:] * sizes, axis=1) / ops.sum(sizes, axis=1)

    def unflatten_tokens(self, x: Tensor) -> Tensor:
        """Reshape `x` from (batch * tokens, width) to (batch, tokens, width)."""
        return self.ops.reshape(x, (self.batch_size, self.token_count, self.shape.width))


def center_weights(weights: Weights) -> dict[str, Any]:
    """Give zero-mean outputs to every layer that writes to the residual stream.

    The stream then has mean 0, so the layer norms need not subtract it.
    """
    names = filter(_RESIDUAL_OUTPUT_PATTERN.fullmatch, weights)
    centered = {name: weights[name] - weights[name].mean(axis=-1, keepdims=True) for name in names}
    return {**weights, **centered}
