"""Caching never changes a result: transformers' own forward pass is the reference."""

from unittest.mock import patch

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from transformers import LlamaConfig, LlamaModel

from eta_service.llama import cached as cached_llama
from eta_service.llama.cached import CachedLlama

POISON = 7


@pytest.fixture(scope="module")
def llama():
    torch.manual_seed(0)
    config = LlamaConfig(
        vocab_size=8,
        hidden_size=48,
        intermediate_size=32,
        num_hidden_layers=3,
        num_attention_heads=6,
        num_key_value_heads=2,
        max_position_embeddings=4096,
        initializer_range=0.2,
    )
    model = LlamaModel(config).eval().requires_grad_(False)
    model.embed_tokens.weight[POISON] = torch.nan
    return model


def assert_right(llama, cached, sequences):
    expected = [llama(torch.tensor([each])).last_hidden_state[0, -1] for each in sequences]
    states = cached.last_states(sequences)
    torch.testing.assert_close(states, torch.stack(expected), atol=1e-4, rtol=0)


# Few phrases, so that sequences repeat, extend and branch from one another.
phrases = st.sampled_from([[0], [1], [0, 1, 2], [0, 1, 3], [4, 4, 5, 6]])
sequences = st.lists(phrases, min_size=1, max_size=4).map(lambda parts: sum(parts, []))  # noqa: RUF017


@settings(max_examples=100)
@given(
    batches=st.lists(st.lists(sequences, min_size=1, max_size=6), min_size=1, max_size=4),
    capacity=st.sampled_from([16, 24, 200]),
    span=st.integers(1, 6),
    spans_in_pass=st.integers(1, 6),
    call_cost=st.sampled_from([0, 20, 10_000]),
)
def test_no_history_eviction_or_split_changes_a_state(
    llama, batches, capacity, span, spans_in_pass, call_cost
):
    cached = CachedLlama(llama, capacity)
    with (
        patch.multiple(cached_llama, SPAN_TOKENS=span, PASS_TOKENS=span * spans_in_pass),
        patch.dict(cached_llama.CALL_COST, cpu=call_cost),
    ):
        for batch in batches:
            assert_right(llama, cached, batch)


@settings(max_examples=30)
@given(
    steps=st.lists(st.tuples(st.integers(0, 3), st.integers(0, 2)), max_size=25),
    capacity=st.sampled_from([26, 30, 200]),
)
def test_sequences_that_grow_a_token_at_a_time_may_evict_one_another(llama, steps, capacity):
    cached, growing = CachedLlama(llama, capacity), [[0], [0], [1], [2]]
    for which, token in steps:
        growing[which].append(token)
        assert_right(llama, cached, [growing[which]])
        cached.last_states([[5, token] * 11])


def test_a_long_sequence_runs_in_bounded_passes(llama):
    sequence = [number * number % 7 for number in range(cached_llama.PASS_TOKENS + 300)]
    passes = []
    with llama.embed_tokens.register_forward_pre_hook(lambda _, ids: passes.append(len(ids[0]))):
        assert_right(llama, CachedLlama(llama, 4096), [sequence])
    assert passes[-2:] == [cached_llama.PASS_TOKENS, 300]


def test_a_prefix_in_use_outlives_what_is_not(llama):
    cached = CachedLlama(llama, 12)
    for ending in range(7):
        cached.last_states([[0, 1, 2, 3, 4, 5, ending, ending, ending]])
    assert (cached.found, cached.computed) == (6 * 6, 6 + 7 * 3)


def test_a_pass_that_runs_out_of_memory_leaves_nothing_half_cached(llama):
    def fail(*_):
        raise torch.OutOfMemoryError

    cached = CachedLlama(llama, 8)
    cached.last_states([[6] * 8])
    with (
        llama.layers[1].mlp.up_proj.register_forward_hook(fail),
        pytest.raises(torch.OutOfMemoryError),
    ):
        cached.last_states([[0, 1, 2, 3]])
    assert_right(llama, cached, [[0, 1, 2, 3]])


def test_nan_in_one_sequence_does_not_stay_in_its_neighbours_cache(llama):
    cached = CachedLlama(llama, 32)
    with pytest.raises(FloatingPointError):
        cached.last_states([[0, 1, 2, 3], [0, POISON, 2]])
    assert_right(llama, cached, [[0, 1, 2, 3]])
