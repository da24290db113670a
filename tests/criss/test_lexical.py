"""Mining by words, on a made-up language and a cipher of it that share no character."""

import math
import random

import numpy as np
import pytest
import torch

from mnmt import MnmtError
from mnmt.criss import candidates
from mnmt.criss.lexical import cooccurrence, lexicon, likelihood, words
from mnmt.criss.lexical.search import Margins, search
from mnmt.criss.lexical.words import Words
from mnmt.data.text import read_lines, write_lines
from mnmt.mining import score_pairs
from mnmt.mining.ranking import no_copies
from mnmt.support.world import World
from toy_criss import criss, rows, until_round_1_has_mined

pytestmark = pytest.mark.filterwarnings("error:left out")  # a sentence with no known word is no cause for one

CPU = torch.device("cpu")
CIPHER = str.maketrans("abcdefghijklmnop", "бвгджзклмнпрстфх")
SHARED = 400  # the first sentences of each side, of 1,200, are translations


@pytest.fixture(scope="module")
def texts():
    """Each word has a few likely followers. The cipher also swaps and drops words, and gives them endings."""
    rng = random.Random(0)
    vocabulary = list(dict.fromkeys("".join(rng.choices("abcdefghijklmnop", k=4)) for _ in range(150)))
    weights = [1 / (rank + 5) for rank in range(len(vocabulary))]
    followers = {word: rng.choices(vocabulary, weights, k=6) for word in vocabulary}

    def sentence():
        chain = rng.choices(vocabulary, weights)
        for _ in range(rng.randrange(7, 13)):
            chain += rng.choices(followers[chain[-1]]) if rng.random() < 0.6 else rng.choices(vocabulary, weights)
        return chain

    def translated(chain):
        moved = sorted(enumerate(chain), key=lambda item: item[0] + 1.5 * rng.random())
        return " ".join(word.translate(CIPHER) + rng.choice(["", "а", "ы"]) for _, word in moved if rng.random() > 0.1)

    chains = [sentence() for _ in range(2400 - SHARED)]
    return [" ".join(chain) for chain in chains[:1200]], list(map(translated, chains[:SHARED] + chains[1200:]))


def test_contexts_alone_give_most_of_the_dictionary(texts):
    x, y = map(Words.of, texts)
    assert len(words.spelt_alike(x, y)[0]) == 0
    guess = cooccurrence.guess(x, y)
    right = sum(x.stems[i].translate(CIPHER) == y.stems[j] for i, j in zip(guess.first, guess.second, strict=True))
    assert right > 0.8 * len(x.stems)


def test_the_hidden_translations_come_first(texts):
    found = search(*texts, 4, CPU).mutual_best()
    is_true = (found.src == found.tgt) & (found.src < SHARED)
    assert is_true[:SHARED].mean() > 0.95
    assert len(set(found.src)) == len(set(found.tgt)) == len(found.score)
    assert (np.diff(found.score) <= 0).all()


def test_the_estimated_threshold_ends_with_the_translations(texts):
    found = search(*texts, 4, CPU)
    best = found.mutual_best()
    kept = best.score > found.estimate(best, no_copies).threshold
    correct = (kept & (best.src == best.tgt) & (best.src < SHARED)).sum()
    assert 2 * correct / (kept.sum() + SHARED) > 0.9


def test_torchs_default_dtype_changes_nothing(texts):
    few = [lines[:200] for lines in texts]
    wanted = search(*few, 4, CPU)
    torch.set_default_dtype(torch.float64)
    try:
        found = search(*few, 4, CPU)
    finally:
        torch.set_default_dtype(torch.float32)
    np.testing.assert_array_equal(found.score, wanted.score)


def test_the_passes_mend_a_poor_guess(texts, monkeypatch):
    guess = cooccurrence.guess
    monkeypatch.setattr(cooccurrence, "guess", lambda x, y: lexicon.Entries(*(part[:25] for part in guess(x, y))))

    def true_pairs():
        found = search(*texts, 4, CPU).mutual_best()
        return (found.src == found.tgt)[:SHARED].sum()

    assert true_pairs() > 0.95 * SHARED
    monkeypatch.setattr("mnmt.criss.lexical.search._MAX_PASSES", 1)
    assert true_pairs() < 0.8 * SHARED


def test_similarities_follow_the_formula(texts, monkeypatch):
    monkeypatch.setattr(likelihood, "_BLOCK", 7)
    x, y = (Words.of(lines[:60]) for lines in texts)
    known = lexicon.from_pairs(x, y, np.arange(50), np.arange(50))

    def explained(x, y, entries, i, j):
        table = {(first, second): weight for first, second, weight in zip(*entries, strict=True)}
        given, own = x.tokens[x.sentence == i], y.tokens[y.sentence == j]
        total = 0
        for place, word in enumerate(own):
            weights = [table.get((each, word), 0) for each in given]
            if sum(weights):
                origin = np.average((np.arange(len(given)) + 0.5) / len(given), weights=weights)
                shift = abs(origin - (place + 0.5) / len(own))
                total += math.log1p(4 * np.mean(weights) * math.exp(3 * (0.2 - shift)) / np.mean(y.tokens == word))
        return total / len(own)

    src, tgt = np.array([[59, 3, 3, 20, 0, 55], [59, 3, 41, 20, 58, 55]])
    wanted = []
    for i, j in zip(src, tgt, strict=True):
        ratio = (x.lengths[i] / x.lengths.mean()) / (y.lengths[j] / y.lengths.mean())
        both = explained(x, y, known.forward, i, j) + explained(y, x, known.backward, j, i)
        wanted.append(both / 2 * math.exp(-(math.log(ratio) ** 2)))
    assert min(wanted[1], wanted[3]) > 1
    assert likelihood.similarities(x, y, known, src, tgt) == pytest.approx(wanted, rel=1e-4)


def test_one_pair_cannot_vouch_for_its_own_words(monkeypatch):
    x = Words.of(["dog", "dog", "dog", "cat", "1984"])
    y = Words.of(["Hund", "Hund", "Hund", "Haus", "1984"])

    def entries():
        known = lexicon.from_pairs(x, y, np.arange(4), np.arange(4))
        return {(x.stems[i], y.stems[j]): weight for i, j, weight in zip(*known.forward, strict=True)}

    assert entries() == pytest.approx({("dog", "hund"): 2 / 3, ("1984", "1984"): 1})
    monkeypatch.setattr(lexicon, "_MAX_LINKS", 2)
    assert entries()["dog", "hund"] == pytest.approx(1 / 2)


def test_words_lose_case_accents_and_endings_but_no_digit_or_vowel_sign():
    text = Words.of(["Éléphants, e\u0301le\u0301phant: 123456!", "किताब 한국어입니다", "\u0301", "x " * 500])
    assert text.stems == ["x", "elep", ",", ":", "123456", "!", "किता", "한국어입", "\u0301"]
    assert text.lengths.tolist() == [6, 2, 1, 100]


def test_only_mutually_best_pairs_stay():
    found = Margins(np.array([0, 0, 1, 2, 3]), np.array([0, 1, 1, 2, 3]), *[np.array([1.5, 1.4, 1.3, np.nan, 2])] * 2)
    assert found.mutual_best().src.tolist()[:2] == [3, 0]
    assert 1 not in found.mutual_best().src


@pytest.mark.parametrize(
    ("x", "y"),
    [(["a", "a a"], ["b", "b b"]), (["a b", "c d"], ["e f g", "h", "i"]), (["a b", "c"], ["a b", "c"])],
)
def test_tiny_texts_give_finite_scores(x, y):
    assert np.isfinite(search(x, y, 4, CPU).score).all()


def test_a_weight_blends_the_margins_and_the_ranks_take_turns(texts, tmp_path):
    folder = tmp_path / "round-1"
    folder.mkdir()
    x, y = (lines[:150] for lines in texts)
    vectors = np.random.default_rng(0).random((2, 150, 8), np.float32)
    for language, lines, own in zip(("en", "ru"), (x, y), vectors, strict=True):
        write_lines(tmp_path / f"text/{language}.txt", lines, "utf-8")
        np.save(folder / f"{language}.npy", own)

    class SecondRank(World):
        def _any(self, condition):
            return condition

    candidates.find_by_words(folder, ["en-fr", "en-ru"], SecondRank(CPU, rank=1, size=2), k=3, weight=0.75)
    by_words = {(i, j): score for i, j, score, _ in zip(*search(x, y, 3, CPU), strict=True)}
    found = list(candidates.read(folder, "en-ru"))
    src = [x.index(each.source) for each in found]
    tgt = [y.index(each.target) for each in found]
    by_model = score_pairs(*vectors, 3, src=src, tgt=tgt).tolist()
    wanted = [0.75 * by_words[i, j] + 0.25 * score for i, j, score in zip(src, tgt, by_model, strict=True)]
    assert len(found) > 20
    assert [each.score for each in found] == pytest.approx(wanted, rel=1e-5)


def test_texts_with_no_related_words_give_no_candidates(tmp_path):
    folder = tmp_path / "round-1"
    folder.mkdir()
    for language, lines in (("en", ["a", "b", "c"]), ("de", ["d", "e", "f"])):  # no context, no common spelling
        write_lines(tmp_path / f"text/{language}.txt", lines, "utf-8")
        np.save(folder / f"{language}.npy", np.eye(3, dtype=np.float32))
    candidates.find_by_words(folder, ["en-de"], World(CPU), k=4, weight=0.5)
    assert list(candidates.read(folder, "en-de")) == []


def test_a_round_takes_its_own_weight_and_a_new_one_searches_again(text, unbroken, tmp_path):
    path = tmp_path / "round-1/candidates.en-de.tsv"
    assert "mine by words, with criss.lexical" in until_round_1_has_mined(text, unbroken, tmp_path)
    by_model = rows(path)
    message = until_round_1_has_mined(text, unbroken, tmp_path, "criss.lexical=[1, 0.5]")
    assert "in place of criss.lexical" in message
    assert not (tmp_path / "round-1/en.npy").exists()
    by_words = rows(path)
    until_round_1_has_mined(text, unbroken, tmp_path, "criss.lexical=[0.5, 1]")
    assert by_model != by_words != rows(path) != by_model


def test_too_much_text_is_refused_before_training_and_the_advice_works(text, unbroken, tmp_path, monkeypatch):
    monkeypatch.setattr(words, "MAX_SENTENCES", 599)
    with pytest.raises(MnmtError, match=r"at most 599 sentences of a language, and en has 600.*as criss\.encoder"):
        criss(text, tmp_path, "criss.lexical=[0, 0.5]")
    assert not (tmp_path / "pretrained").exists()
    assert "round-1 mined" in until_round_1_has_mined(text, unbroken, tmp_path, f"criss.encoder={unbroken / 'final'}")


def test_text_without_spaces_is_refused_until_it_is_split(text):
    for lines in (["我喜欢这只狗。", "他在北京工作。"], [" ".join(["ฉันชอบสุนัขตัวนี้มากเพราะมันน่ารัก"] * 3)]):
        with pytest.raises(MnmtError, match=r"needs spaces between words.* of xx"):
            words.check_text(lines, "xx")
    words.check_text(["我 喜欢 这 只 狗 。", "他 在 北京 工作 。"], "zh")
    words.check_text(list(read_lines(text / "mono.de")), "de")
