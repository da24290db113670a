"""Reading MUSE's dictionaries, deriving one from pairs, and cutting a corpus into parts."""

import gzip
import random

import pytest

from mnmt import MnmtError
from mnmt.data import dictionary
from mnmt.data.alignment import derive_dictionary
from mnmt.data.corpus import Corpus

CLEAN = "dog hund\nDog rüde\ndog hund\ncat\tdie Katze\n"


@pytest.mark.parametrize(
    "content",
    [
        CLEAN.encode(),
        ("\ufeff" + CLEAN.replace("\n", " \r\n\r\n").rstrip()).encode(),
        gzip.compress(CLEAN.encode()),
    ],
    ids=["clean", "windows", "gzip"],
)
def test_a_dictionary_as_people_save_it(tmp_path, content):
    path = tmp_path / ("en-de.txt.gz" if content.startswith(b"\x1f") else "en-de.txt")
    path.write_bytes(content)
    entries = dictionary.read(path)
    assert entries == {"dog": ["hund", "rüde"], "cat": ["die Katze"]}
    dictionary.write(tmp_path / "copy.txt", entries)
    assert dictionary.read(tmp_path / "copy.txt") == entries


@pytest.mark.parametrize(
    ("text", "message"),
    [("dog hund\ncat die Katze", "line 2: .* found 3 fields. Put a tab"), ("dog", "line 1"), ("\n", "has no words")],
)
def test_a_bad_dictionary(tmp_path, text, message):
    (tmp_path / "en-de.txt").write_text(text)
    with pytest.raises(MnmtError, match=message):
        dictionary.read(tmp_path / "en-de.txt")


def test_words_end_at_punctuation_and_keep_their_vowel_signs():
    assert dictionary.word_pattern().findall("«L'été», 3$ किताब।") == ["L", "été", "3", "किताब"]


def test_the_derived_dictionary_is_the_true_one():
    rng = random.Random(0)
    true = {f"w{i}": [f"Wort{i}"] for i in range(30)}
    pairs = [("", "leer"), ("once", "einmal"), ("w1 " * 41, "falsch " * 41)]
    for _ in range(300):
        words = rng.sample(sorted(true), rng.randint(2, 6))
        translated = [true[word][0] for word in words]
        rng.shuffle(translated)
        pairs.append((" ".join(words).capitalize() + ".", "es " + ", ".join(translated)))
    assert derive_dictionary(pairs) == true
    assert derive_dictionary([]) == {}


def test_the_parts_of_a_corpus_are_all_of_it_once(tmp_path):
    for language in ("en", "de"):
        (tmp_path / f"text.{language}").write_text("".join(f"{language} {i}\n" for i in range(7)))

    def read(part):
        return list(Corpus(pairs=["en-de"], files="text.{lang}", part=part).bitext("en-de", tmp_path))

    assert read("2/3") == [("en 1", "de 1"), ("en 4", "de 4")]
    assert sorted(read("1/3") + read("2/3") + read("3/3")) == read("1/1")
