import pytest
from hypothesis import given
from hypothesis import strategies as st

from eta_gateway.method.sentences import first_sentence, last_sentence_end

PROSE = st.lists(st.sampled_from([*'ab1 .?!:\n"。', "e.g.", "\r\n", "\t"])).map("".join)


@pytest.mark.parametrize(
    ("text", "sentence"),
    [
        (" No. Yes. ", " No."),
        (" Why? Because", " Why?"),
        (" Pi is 3.14 or so. More", " Pi is 3.14 or so."),
        (" Use a pen, e.g. a red one. More", " Use a pen, e.g. a red one."),
        (" Ask Dr. J. Smith. More", " Ask Dr. J. Smith."),
        ("\n\n1. Open it. 2. Read", "\n\n1. Open it."),
        (" Steps: 1. Open it. More", " Steps: 1. Open it."),
        (" It was 1999. Then", " It was 1999."),
        (" So do I. Then", " So do I."),
        (' Say "no." Then', ' Say "no."'),
        (" Wait... then", " Wait..."),
        (" Steps: \n1. Open", " Steps:"),
        ("不行。请问", "不行。"),
        ("नहीं। कृपया", "नहीं।"),
        ("نہیں\u06d4 براہ", "نہیں\u06d4"),
        ("لماذا؟ لأن", "لماذا؟"),
        (" «Non.» Puis", " «Non.»"),
        (" « Non ! » Puis", " « Non ! »"),
        (" „Nein.“ Dann", " „Nein.“"),
        (" Nein. »Doch", " Nein."),
        ("不行。“请问", "不行。"),
        ("「不行。」请问", "「不行。」"),
        ("\n1. ", "\n1."),
        (" cut off in the mid", " cut off in the mid"),
        (" \n ", ""),
    ],
)
def test_where_a_sentence_ends(text, sentence):
    assert first_sentence(text) == sentence


@given(PROSE)
def test_a_sentence_is_a_start_of_the_text_with_words_on_one_line(text):
    sentence = first_sentence(text)
    assert text.startswith(sentence)
    assert sentence == sentence.rstrip()
    assert bool(sentence) == bool(text.strip())
    assert "\n" not in sentence.lstrip()
    assert first_sentence(sentence) == sentence


@pytest.mark.parametrize(
    ("text", "sentences"),
    [
        ("One. Two. Thr", "One. Two."),
        ("One. Two.", "One. Two."),
        ("One. It is 3.", "One."),
        ("Use a pen, e.", ""),
        ("Steps:\n\n1. Op", "Steps:"),
        ("\n\n", ""),
        ("x = 1\ny =", "x = 1"),
    ],
)
def test_where_the_last_sentence_of_a_growing_text_ends(text, sentences):
    assert text[: last_sentence_end(text, 0)] == sentences


@pytest.mark.timeout(20)
@pytest.mark.parametrize("unit", ["A. ", ": 1. ", ".)", " *", "1"])
def test_long_texts_without_a_sentence_end_take_linear_time(unit):
    text = unit * 100_000
    assert first_sentence(text) == text.rstrip()
