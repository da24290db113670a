"""Text as people have it: paragraphs, lines with no words, and accents that are spelt either way."""

import unicodedata
import warnings

import pytest
from hypothesis import given
from hypothesis import strategies as st

from mnmt import Hypothesis
from mnmt.data.corpus import DataSettings
from mnmt.data.languages import LanguageIdentifier
from mnmt.data.learning import learn_vocabulary
from mnmt.decoding import sentences

ADDRESSES = ["https://example.org/a?b=c.", "<ann@example.org>", "https://example.org/Köln", "WWW.EXAMPLE.COM"]
ADDRESSES += ["example.com/page", "https://example.org/wiki/東京"]


@pytest.mark.parametrize(
    "text", ["and/or", "km/h", "z.B./etc", "Yes.No/Maybe", "https://example.org请看", "www.a.org is"]
)
def test_words_are_not_taken_for_an_address(text):
    assert sentences.has_words(text)


def test_every_sentence_is_translated_and_line_breaks_stay(translator, lines):
    a, b, c = translator.translate(lines[:3], to="de")
    texts = [f"{lines[0]}  {lines[1]}", " ", f"{lines[2]}\r\n\n{lines[0]} {lines[2]}\n"]
    assert translator.translate(texts, to="de") == [f"{a} {b}", "", f"{c}\r\n\n{a} {c}\n"]
    (whole,) = translator.translate(texts[:1], to="de", split_sentences=False)
    assert whole != f"{a} {b}"
    assert translator.hypotheses(texts[:1], to="de", n=1)[0][0].text == whole


def test_a_sentence_that_is_too_long_is_translated_in_parts(translator):
    clause = "the dog sees the king and " * 4 + "sleeps"
    with warnings.catch_warnings():
        warnings.filterwarnings("error", ".*only the first")
        parts = translator.translate([f"{clause},", clause], to="de")
        assert translator.translate([f"{clause}, {clause}"], to="de") == [" ".join(parts)]
        assert all(translator.translate(["塞" * 90, "a" + "\u0301" * 90], to="de"))


@pytest.mark.parametrize("text", ["2019", "* * *", "3,50 €", "😀", *ADDRESSES])
def test_what_has_no_words_is_copied(translator, lines, text):
    (wanted,) = translator.translate(lines[:1], to="de")
    assert translator.translate([text, f"{text}\n{lines[0]}"], to="de") == [text, f"{text}\n{wanted}"]
    assert translator.translate([text], to="de", source="fr", pivot="en") == [text]
    assert translator.hypotheses([text], to="de", n=3) == [[Hypothesis(text, 0.0, 0.0)]]


@pytest.mark.parametrize(
    "wanted",
    [
        ["Dr. Lee paid $3.50.", "Was it too much?"],
        ["Er kam am 3. Mai."],
        ["Im 19. Jahrhundert fuhr er mit dem Zug bzw. Bus.", "Sie ist 12.", "Er nicht."],
        ["Ein Hund rennt im Park.", "2 Männer stehen auf.", "3 Stück kosten inkl. 19 % max. 4 Euro!", "5 nicht."],
        ["It is approx. 5 m long.", "2 men carry it."],
        ["I am 12.", "So am I.", "She is older."],
        ["M. Dupont dit : « Il pleut. »", "« Viens ! »", "Et il part."],
        ['He said: "Stop that.', 'It hurts."', '"Why?" she asked.', "(It was late.)", "They left."],
        ["„Komm bitte her.“", "Er ging zu ihr.", "»Warum denn?« fragte er."],
        ["See https://example.org/x.", "A cat sleeps.", "www.example.org/a.B?c is gone."],
        ["请看https://example.org/a。", "好。"],
        ["it is all in lower case.", "and there are two."],
        ["塞翁失马。", "「焉知非福？」", "好。"],
    ],
    ids=lambda wanted: wanted[0][:12],
)
def test_sentences_are_found_without_being_told_their_language(wanted):
    line = sentences.join(wanted)
    assert sentences.split(line, LanguageIdentifier(["en", "de", "fr", "zh"]).language_of) == wanted


@given(st.text("aB1 .?!\"'«»()。\t\r\u2028é😀", max_size=40), st.sampled_from(["en", "de", "zh", None]))
def test_splitting_loses_no_character(line, language):
    assert "".join("".join(sentences.split(line, lambda _: language)).split()) == "".join(line.split())
    assert len(line) < 4 or (all(sentences.halves(line)) and "".join(sentences.halves(line)) == line)


@pytest.mark.parametrize(
    "taught",
    [
        "¿Est\u00e1 durmiendo?",
        "¿Esta\u0301 durmiendo?",
        "\u09af\u09be\u09df \u0995\u09cb",
        "\u05d1\u05bc\u05b0\u05e8\u05d0",
    ],
    ids=["NFC", "NFD", "Bengali, in neither", "Hebrew, in neither"],
)
def test_canonically_equal_sources_get_the_pieces_that_were_taught(tmp_path, taught):
    settings = DataSettings(vocab_size=300, normalization="lossless")
    vocabulary = learn_vocabulary([taught] * 50, ["es"], settings, tmp_path)
    forms = [taught, unicodedata.normalize("NFC", taught), unicodedata.normalize("NFD", taught)]
    assert vocabulary.encode_as_taught(forms) == vocabulary.encode([taught] * 3)
    assert list(map(vocabulary.decode, vocabulary.encode(forms, target=True))) == forms


def test_canonically_equal_sources_get_one_score(translator):
    sources = ["Le roi protège le chien.", "Le roi prote\u0300ge le chien."]
    composed, decomposed = translator.score(sources, ["The king."] * 2, to="en")
    assert composed == decomposed
