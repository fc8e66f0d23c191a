"""A Llama's layers, over tokens that lie side by side without padding.

A small model spends as long dispatching operations as computing them, hence the few, fused ones.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.nn import functional

Projection = Callable[[Tensor], Tensor]


class Attention(NamedTuple):
    """One call to the kernel: some tokens, the slots that they read, and an additive mask."""

    rows: slice
    slots: Tensor
    mask: Tensor


class Layer:
    def __init__(self, layer: Any, project: Callable[..., Projection]) -> None:
        attention, mlp = layer.self_attn, layer.mlp
        self._attention_norm = rms_norm(layer.input_layernorm)
        self._qkv = project(attention.q_proj, attention.k_proj, attention.v_proj)
        self._out = project(attention.o_proj)
        self._mlp_norm = rms_norm(layer.post_attention_layernorm)
        self._gate_up = project(mlp.gate_proj, mlp.up_proj)
        self._activation = mlp.act_fn.forward
        self._down = project(mlp.down_proj)

    def add_to(
        self,
        hidden: Tensor,
        cache: Tensor,
        slots: Tensor,
        rotation: tuple[Tensor, Tensor],
        calls: list[Attention],
    ) -> None:
        """`cache` is [key heads and then value heads, slot, channel]. The tokens fill `slots`."""
        count, kv_heads, width = hidden.shape[0], cache.shape[0] // 2, cache.shape[2]
        qkv = self._qkv(self._attention_norm(hidden).to(cache.dtype))
        qkv = qkv.view(count, -1, width).transpose(0, 1)
        rotated, (cos, sin) = qkv[:-kv_heads], rotation
        torch.addcmul(rotated * cos, rotated.roll(width // 2, -1), sin, out=rotated)
        cache.index_copy_(1, slots, qkv[-2 * kv_heads :])
        mixed = [_attend(qkv[: -2 * kv_heads, call.rows], cache, call) for call in calls]
        hidden += self._out(torch.cat(mixed) if len(mixed) > 1 else mixed[0])
        gate, up = self._gate_up(self._mlp_norm(hidden).to(cache.dtype)).chunk(2, -1)
        hidden += self._down(self._activation(gate).mul_(up))


def _attend(query: Tensor, cache: Tensor, call: Attention) -> Tensor:
    """Query heads that share a key head are laid out as more queries of that one head.

    With a mask, `enable_gqa` would rule out the one CUDA kernel of the two that takes masks.
    """
    heads, count, width = query.shape
    key, value = (
        cache.index_select(1, call.slots).view(2, 1, cache.shape[0] // 2, -1, width).unbind()
    )
    queries = query.reshape(1, key.shape[1], -1, width)
    mixed = functional.scaled_dot_product_attention(queries, key, value, call.mask)
    return mixed.reshape(heads, count, width).transpose(0, 1).reshape(count, -1)


def rms_norm(module: Any) -> Projection:
    weight, epsilon = module.weight.data.float(), module.variance_epsilon
    return lambda hidden: torch.rms_norm(hidden, weight.shape, weight, epsilon)


def side_by_side(first: nn.Linear, *others: nn.Linear) -> Projection:
    """Several layers with one input, left as they are."""
    if not others:
        return first
    return lambda hidden: torch.cat([linear(hidden) for linear in (first, *others)], -1)


def fused(*linears: nn.Linear) -> Projection:
    """Several layers with one input as one product. They lose their weights, to save memory."""
    weight = torch.cat([linear.weight.data for linear in linears])
    bias = None if linears[0].bias is None else torch.cat([each.bias.data for each in linears])
    for linear in linears:
        del linear.weight
    onednn = torch.ops.mkldnn
    if weight.is_cpu and weight.dtype == torch.bfloat16 and _can_pack_weights():
        # Every public route rearranges the weights in each call, which nearly doubles its time.
        packed, product = onednn._reorder_linear_weight(weight, 8), onednn._linear_pointwise.default
        return lambda hidden: product(hidden, packed, bias, "none", [], "")
    return lambda hidden: functional.linear(hidden, weight, bias)


def _can_pack_weights() -> bool:
    """These operators are private: a build of torch may lack them."""
    names = "_is_mkldnn_bf16_supported", "_reorder_linear_weight", "_linear_pointwise"
    onednn = torch.ops.mkldnn
    return all(hasattr(onednn, name) for name in names) and onednn._is_mkldnn_bf16_supported()
