"""A Llama's forward pass over a tree of tokens, whose keys and values share one buffer.

Candidates are branches of one sequence, kept apart by the attention mask. So a step reads the
weights and the prompt's keys once for all of them, and nothing is copied when one ends. A small
model spends as long dispatching operations as computing them, hence the few, fused ones here.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional

Projection = Callable[[Tensor], Tensor]


class Slots:
    """Keys and values, as [layer, key or value, head, slot, channel], with room to grow."""

    def __init__(self, states: Tensor) -> None:
        self.buffer = states
        self.used = states.shape[3]

    @property
    def states(self) -> Tensor:
        return self.buffer[:, :, :, : self.used]

    def reserve(self, count: int) -> None:
        if self.used + count > self.buffer.shape[3]:
            shape = list(self.buffer.shape)
            shape[3] = self.used + count + max(256, self.used // 4)
            states, self.buffer = self.states, self.buffer.new_empty(shape)
            self.states.copy_(states)


class Llama:
    """Takes over the weights of `model`'s language model, which cannot run by itself afterwards."""

    def __init__(self, model: Any) -> None:
        decoder = model.get_decoder()
        config = decoder.config
        self.embed: Projection = decoder.embed_tokens
        self._rotary = decoder.rotary_emb
        self._layers = [_Layer(layer, config) for layer in decoder.layers]
        self._norm = _norm(decoder.norm)
        self._head = _fuse(model.get_output_embeddings())
        self._groups = config.num_attention_heads // config.num_key_value_heads
        shape = len(self._layers), 2, config.num_key_value_heads, 0, config.head_dim
        self.no_states = torch.empty(shape, dtype=model.dtype, device=model.device)

    def forward(self, hidden: Tensor, positions: Tensor, visible: Tensor, slots: Slots) -> Tensor:
        """Add tokens to `slots`. `visible` says which slots, old and new, each of them sees."""
        slots.reserve(len(hidden))
        slots.used += len(hidden)
        cos, sin = (table[0] for table in self._rotary(hidden, positions[None]))
        sin[:, : sin.shape[1] // 2].neg_()
        mask = torch.where(visible, 0, -torch.inf).to(hidden.dtype).repeat(self._groups, 1)
        for layer, states in zip(self._layers, slots.states, strict=True):
            hidden = layer(hidden, cos, sin, mask, states)
        return hidden

    def logits(self, hidden: Tensor) -> Tensor:
        return self._head(self._norm(hidden))


class _Layer:
    def __init__(self, layer: Any, config: Any) -> None:
        attention, mlp = layer.self_attn, layer.mlp
        self._attention_norm = _norm(layer.input_layernorm)
        self._qkv = _fuse(attention.q_proj, attention.k_proj, attention.v_proj)
        self._out = _fuse(attention.o_proj)
        self._mlp_norm = _norm(layer.post_attention_layernorm)
        self._gate_up = _fuse(mlp.gate_proj, mlp.up_proj)
        self._activation = mlp.act_fn.forward
        self._down = _fuse(mlp.down_proj)
        self._heads: int = config.num_attention_heads

    def __call__(
        self, hidden: Tensor, cos: Tensor, sin: Tensor, mask: Tensor, states: Tensor
    ) -> Tensor:
        count, heads = len(hidden), self._heads
        _, kv_heads, _, width = states.shape
        qkv = self._qkv(self._attention_norm(hidden)).view(count, -1, width).transpose(0, 1)
        rotated = qkv[: heads + kv_heads]
        torch.add(rotated * cos, rotated.roll(width // 2, -1) * sin, out=rotated)
        states[:, :, -count:] = qkv[heads:].view(2, kv_heads, count, width)
        # Query heads that share a key head go in as one longer query: no key is repeated.
        queries = qkv[:heads].reshape(1, kv_heads, -1, width)
        mixed = functional.scaled_dot_product_attention(queries, states[:1], states[1:], mask)
        mixed = mixed.reshape(heads, count, width).transpose(0, 1).reshape(count, -1)
        hidden = self._out(mixed).add_(hidden)
        gate, up = self._gate_up(self._mlp_norm(hidden)).chunk(2, -1)
        return self._down(self._activation(gate).mul_(up)).add_(hidden)


def _norm(module: Any) -> Projection:
    weight, epsilon = module.weight.data, module.variance_epsilon
    return lambda hidden: torch.rms_norm(hidden, weight.shape, weight, epsilon)


def _fuse(*linears: nn.Linear) -> Projection:
    """Several layers with one input as one product. They lose their weights, to save memory."""
    weight = torch.cat([linear.weight.data for linear in linears])
    bias = None if linears[0].bias is None else torch.cat([each.bias.data for each in linears])
    for linear in linears:
        del linear.weight
    onednn = torch.ops.mkldnn
    if weight.is_cpu and weight.dtype == torch.bfloat16 and _has_onednn_bfloat16():
        # oneDNN would otherwise rearrange the weights in every call, for half of its time.
        packed, product = onednn._reorder_linear_weight(weight, 8), onednn._linear_pointwise.default
        return lambda hidden: product(hidden, packed, bias, "none", [], "")
    return lambda hidden: functional.linear(hidden, weight, bias)


def _has_onednn_bfloat16() -> bool:
    available = torch.backends.mkldnn.is_available()  # type: ignore[no-untyped-call]
    return bool(available and torch.ops.mkldnn._is_mkldnn_bf16_supported())
