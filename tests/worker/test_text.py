import pytest
from hypothesis import given
from hypothesis import strategies as st

from eta_worker.text import Detokenizer, TextStream
from tests.support import tiny_vlm

TOKENIZERS = {"sentencepiece": tiny_vlm.llama_tokenizer(), "bytes": tiny_vlm.qwen_tokenizer()}
ALPHABET = "ab. \né。😀"


def stream(tokenizer, text, stops=(), keep_stop=False, new_turn=False):
    """The pieces sent when a model writes `text` after a comma, and the stop string it met."""
    before, after = (tokenizer.encode(each) for each in ("So,", "So," + text))
    tokens = [*after[len(before) :], tokenizer.eos_token_id]
    out = TextStream(Detokenizer(tokenizer), stops, keep_stop=keep_stop, new_turn=new_turn)
    pieces = []
    while tokens and not out.stopped_by:
        pieces.append(out.push(tokens.pop(0), last=not tokens))
    return pieces, out.stopped_by


@pytest.mark.parametrize("kind", TOKENIZERS)
@given(
    text=st.text(ALPHABET, max_size=30),
    stops=st.lists(st.text(ALPHABET, min_size=1, max_size=3), max_size=3),
    keep_stop=st.booleans(),
)
def test_the_pieces_join_to_the_text_up_to_the_first_stop(kind, text, stops, keep_stop):
    pieces, stopped_by = stream(TOKENIZERS[kind], text, stops, keep_stop)

    heads = (text[:end] for end in range(len(text) + 1))
    if head := next((head for head in heads if head.endswith(tuple(stops))), None):
        assert stopped_by == max(filter(head.endswith, stops), key=len)
        assert "".join(pieces) == (head if keep_stop else head.removesuffix(stopped_by))
    else:
        assert ("".join(pieces), stopped_by) == (text, None)


@pytest.mark.parametrize("kind", TOKENIZERS)
def test_a_continuation_keeps_its_leading_space_and_a_new_turn_does_not(kind):
    assert "".join(stream(TOKENIZERS[kind], " I am")[0]) == " I am"
    assert "".join(stream(TOKENIZERS[kind], " I am", new_turn=True)[0]) == "I am"


def test_text_is_held_only_while_it_may_become_a_stop():
    pieces, _ = stream(TOKENIZERS["bytes"], "3.1. x", [". "])
    assert pieces == ["3", "", ".1", "", ""]
