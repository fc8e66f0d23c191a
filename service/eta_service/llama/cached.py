"""Runs a Llama over only those tokens that it has not seen after the same prefix.

Keys and values live in one block of fixed size, a slot to a token. The new tokens of many
sequences go through each layer together, and attend to the slots of their own prefix.
"""

from bisect import bisect_left
from collections.abc import Iterator, Sequence
from itertools import accumulate, groupby
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel

from eta_service.llama.layers import Attention, Layer, Projection, fused, rms_norm, side_by_side
from eta_service.llama.prefix_tree import Ints, PrefixTree

# Together these bound activations and masks, however long the text.
PASS_TOKENS = 2048
SPAN_TOKENS = 256
# Query-key pairs that cost about as much as one more call to the attention kernel.
CALL_COST = {"cpu": 4_000, "cuda": 500_000}
# Not the math kernel, which stores every attention weight, nor cuDNN's, which plans each new shape.
KERNELS = [SDPBackend.FLASH_ATTENTION, SDPBackend.EFFICIENT_ATTENTION]


class Span(NamedTuple):
    """Consecutive new tokens of one sequence."""

    tokens: Ints
    positions: Ints
    path: Ints
    """The slots of the sequence, from its start to the last of these tokens."""
    is_last: bool


class Group:
    """Spans that share one call to the attention kernel, as they share most of their prefix."""

    def __init__(self, span: Span) -> None:
        self.spans, self.slots, self.queries = [span], span.path, len(span.tokens)
        self._columns = [np.arange(len(span.path))]  # Where each span's path lies in `slots`.

    def join(self, span: Span, call_cost: int) -> bool:
        """Take in the next span, if the pairs masked out then cost less than a call."""
        last, queries, before = self.spans[-1].path, len(span.tokens), len(self.slots)
        shared = np.count_nonzero(last[: len(span.path)] == span.path[: len(last)])
        after = before + len(span.path) - shared
        apart = self.queries * before + queries * len(span.path) + call_cost
        if (self.queries + queries) * after > apart:
            return False
        self.spans.append(span)
        self.slots, self.queries = np.append(self.slots, span.path[shared:]), self.queries + queries
        self._columns.append(np.append(self._columns[-1][:shared], np.arange(before, after)))
        return True

    def unseen(self) -> Tensor:
        """For each query and slot, whether the slot lies in its future or on another path."""
        blocks = []
        for span, columns in zip(self.spans, self._columns, strict=True):
            positions = np.full(len(self.slots), len(columns))
            positions[columns] = np.arange(len(columns))
            blocks.append(positions > span.positions[:, None])
        return torch.from_numpy(np.concatenate(blocks))


class CachedLlama:
    def __init__(self, llama: Any, cache_tokens: int, *, take_weights: bool = False) -> None:
        """`take_weights` is faster for a few tokens at a time, but leaves `llama` unusable."""
        config = llama.config
        self._embed: Projection = llama.embed_tokens
        self._layers = [
            Layer(each, fused if take_weights else side_by_side) for each in llama.layers
        ]
        self._norm = rms_norm(llama.norm)
        self._sharing_heads: int = config.num_attention_heads // config.num_key_value_heads
        self._tree = PrefixTree(cache_tokens)
        shape = len(self._layers), 2 * config.num_key_value_heads, cache_tokens, config.head_dim
        self._cache = torch.empty(shape, dtype=llama.dtype, device=llama.device)
        positions = torch.arange(config.max_position_embeddings, device=llama.device)[:cache_tokens]
        self._rotation = torch.cat(llama.rotary_emb(self._cache, positions[None]))
        self._rotation[1, :, : config.head_dim // 2].neg_()  # Turning the halves is then a roll.
        self.found = self.computed = 0

    def known_length(self, tokens: list[int]) -> int:
        """How many leading tokens need not run. The last one must: no hidden state is kept."""
        return len(self._tree.find(np.array(tokens[:-1], np.int64)))

    @torch.inference_mode()
    def last_states(
        self, sequences: Sequence[list[int]], embed: Projection | None = None
    ) -> Tensor:
        """The hidden state of each sequence's last token, after the final norm, in float32.

        With an `embed` of its own, a caller may use ids that the vocabulary lacks.
        """
        # Sorting puts sequences that share a prefix side by side.
        distinct = [tokens for tokens, _ in groupby(sorted(sequences))]
        try:
            with sdpa_kernel(KERNELS):
                passes = self._plan(distinct)
                states = torch.cat([self._forward(spans, embed or self._embed) for spans in passes])
            if not states.isfinite().all():
                raise FloatingPointError("the model gave a hidden state that is not finite")
        except BaseException:
            # It names slots that were never filled, or filled with NaN.
            self._tree = PrefixTree(self._tree.capacity)
            raise
        return states[[bisect_left(distinct, tokens) for tokens in sequences]]

    def _plan(self, sequences: list[list[int]]) -> Iterator[list[Span]]:
        """The forward passes. Each must run before the next is planned, which may reuse slots."""
        spans: list[Span] = []
        new, since = 0, self._tree.clock
        for tokens in map(np.array, sequences):
            path = self._tree.find(tokens)
            if len(tokens) - len(path) > self._tree.unused_since(since):
                yield spans
                spans, new, since = [], 0, self._tree.clock
            found, path = min(len(path), len(tokens) - 1), self._tree.extend(path, tokens)
            self.found += found
            self.computed += len(tokens) - found
            for start in range(found, len(tokens), SPAN_TOKENS):
                end = min(start + SPAN_TOKENS, len(tokens))
                if new + end - start > PASS_TOKENS:
                    yield spans
                    spans, new = [], 0
                positions = np.arange(start, end)
                spans.append(Span(tokens[start:end], positions, path[:end], end == len(tokens)))
                new += end - start
        yield spans

    def _forward(self, spans: list[Span], embed: Projection) -> Tensor:
        columns = [(span.tokens, span.positions, span.path[span.positions]) for span in spans]
        tokens, positions, slots = torch.from_numpy(np.hstack(columns)).to(self._cache.device)
        calls = self._attention(spans)
        cos, sin = self._rotation.index_select(1, positions).unbind()
        # Summing the layers in float32 costs little, and 16-bit results vary less with the batch.
        hidden = embed(tokens).float()
        for layer, cache in zip(self._layers, self._cache, strict=True):
            layer.add_to(hidden, cache, slots, (cos, sin), calls)
        ends = np.cumsum([len(span.tokens) for span in spans]) - 1
        return self._norm(hidden[ends[[span.is_last for span in spans]]])

    def _attention(self, spans: list[Span]) -> list[Attention]:
        device, groups, calls = self._cache.device, [Group(spans[0])], []
        for span in spans[1:]:
            if not groups[-1].join(span, CALL_COST.get(device.type, CALL_COST["cuda"])):
                groups.append(Group(span))
        for group, end in zip(groups, accumulate(each.queries for each in groups), strict=True):
            rows, slots = slice(end - group.queries, end), torch.from_numpy(group.slots).to(device)
            unseen = group.unseen().to(device).repeat(self._sharing_heads, 1)
            mask = self._cache.new_zeros(unseen.shape).masked_fill_(unseen, -torch.inf)
            calls.append(Attention(rows, slots, mask))
        return calls
