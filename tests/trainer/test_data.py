"""Text as people save it, the vocabulary, and the order of batches."""

import bz2
import collections
import gzip
import itertools
import lzma

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import mnmt
from mnmt import MnmtError
from mnmt.data import batching
from mnmt.data.batching import Position, shuffled, training_batches
from mnmt.data.prepared import PreparedData, Stream
from mnmt.data.sources import Bitext
from mnmt.data.text import read_lines
from mnmt.data.vocabulary import UNK, Vocabulary
from tiny import make_recipe

LINES = ["Ein Hund läuft.", "", "a\rb\u2028c\x85d\te"]
CLEAN = "".join(f"{line}\n" for line in LINES).encode()


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("plain", CLEAN),
        ("bom", b"\xef\xbb\xbf" + CLEAN),
        ("crlf", CLEAN.replace(b"\n", b"\r\n")),
        ("unended", CLEAN[:-1]),
        ("x.gz", gzip.compress(CLEAN[:14]) + gzip.compress(CLEAN[14:])),
        ("X.BZ2", bz2.compress(CLEAN)),
        ("x.xz", lzma.compress(CLEAN)),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_only_lf_ends_a_line(tmp_path, name, content):
    (tmp_path / name).write_bytes(content)
    assert list(read_lines(tmp_path / name)) == LINES


def test_lines_longer_than_a_read(tmp_path):
    lines = ["ä" * 300_001, "b", "ß" * 200_000]
    (tmp_path / "long").write_bytes("\n".join(lines).encode())
    assert list(read_lines(tmp_path / "long")) == lines


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("latin1", "ok\nläuft\n".encode("latin-1"), "latin1, line 2, is not UTF-8"),
        ("utf16", "ok\n".encode("utf-16-le"), "utf16, line 1, is not UTF-8"),
        ("packed", gzip.compress(CLEAN), r"whose name ends in \.gz"),
        ("cut.gz", gzip.compress(CLEAN)[:-9], r"could not read .*cut\.gz"),
        ("plain.xz", CLEAN, r"could not read .*plain\.xz"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_unreadable_text(tmp_path, name, content, message):
    (tmp_path / name).write_bytes(content)
    with pytest.raises(MnmtError, match=message):
        list(read_lines(tmp_path / name))


def read_bitext(folder, *texts):
    paths = tuple(folder / name for name in "xy"[: len(texts)])
    for path, text in zip(paths, texts, strict=True):
        path.write_text(text)
    return list(Bitext("en", "de", paths, True))


def test_alignment(tmp_path):
    assert read_bitext(tmp_path, "a\nb\n\n\n", "c\td\ne") == [("a", "c\td"), ("b", "e")]
    assert read_bitext(tmp_path, 'a\t"c\t\t\n\nb\t\n') == [("a", '"c'), ("", ""), ("b", "")]
    with pytest.raises(MnmtError, match=r"x has 3 lines, but .*y has 2"):
        read_bitext(tmp_path, "a\n\nb\n", "c\nd\n")
    with pytest.raises(MnmtError, match="x, line 2, has 2 tabs"):
        read_bitext(tmp_path, "a\tb\nc\td\te\n")


def test_bad_pairs_are_dropped_as_pairs_and_counted(tmp_path):
    rows = ["one\teins", " \tleer", "two\t" + "lang " * 50, "", "three\tdrei"]
    (tmp_path / "en-de.tsv").write_text("\n".join(rows))
    corpus = '[{pairs = ["en-de"], tsv = "{pair}.tsv"}]'
    recipe = make_recipe(tmp_path, f"data.train={corpus}", f"data.valid={corpus}", "data.clean.overlap=false")
    mnmt.prepare(recipe, tmp_path / "run")
    data = PreparedData(tmp_path / "run" / "data")
    shard = data.manifest.shards[0]
    assert (shard.pairs, shard.empty, shard.too_long) == (2, 2, 1)
    forward, backward = data.streams("train")
    assert [data.vocabulary.decode(side.tolist()) for side in forward.pair(1)] == ["three", "drei"]
    assert [data.vocabulary.decode(side.tolist()) for side in backward.pair(0)] == ["eins", "one"]
    assert (backward.target, isinstance(forward.tokens.base, np.memmap)) == ("en", True)


@pytest.mark.parametrize(
    ("override", "message"),
    [
        ("data.train.0.files=nowhere.{lang}", r"there is no .*nowhere\.en.*--data"),
        ("data.max_length=4", "0 pairs kept, 0 dropped as empty, 300 as too long"),
        ("data.vocab_size=300", "could not learn a vocabulary with data.vocab_size = 300"),
        ('data.valid.0.pairs=["en-es"]', "data.valid has en-es, but data.train has only de, en, fr"),
    ],
)
def test_a_failed_preparation_leaves_nothing_in_the_way(corpus, tmp_path, override, message):
    with pytest.raises(MnmtError, match=message):
        mnmt.prepare(make_recipe(corpus, override), tmp_path)
    mnmt.prepare(make_recipe(corpus), tmp_path)
    assert len(PreparedData(tmp_path / "data").streams("train")) == 4


def test_typed_tags_stay_text(trained):
    vocabulary = Vocabulary.load(trained / "data")
    sentence = "<de> the </s> dog <pad> <unk> <0x0A> 犬"
    (ids,) = vocabulary.encode([sentence])
    assert not {0, UNK, 2, *map(vocabulary.tag, vocabulary.languages)} & set(ids)
    assert vocabulary.decode(ids) == sentence


@given(size=st.integers(1, 3000), seed=st.integers(0, 99))
def test_shuffled_is_a_permutation(size, seed):
    assert sorted(shuffled(np.arange(size), size, [seed])) == list(range(size))


def test_shuffled_is_well_mixed_and_needs_no_memory():
    order = shuffled(np.arange(10_000), 10**12, [1])
    assert abs(np.corrcoef(order[:-1], order[1:])[0, 1]) < 0.05
    assert order.mean() == pytest.approx(10**12 / 2, rel=0.03)


def make_streams(*sizes):
    rng = np.random.default_rng(0)
    offsets = [np.concatenate([[0], rng.integers(1, 30, 2 * size).cumsum()]) for size in sizes]
    return [Stream("en", f"l{i}", np.zeros(ends[-1]), ends, 0) for i, ends in enumerate(offsets)]


def first_windows(count, streams, temperature=1.0, start=(0, 0)):
    batches = training_batches(streams, 200, temperature, 1, Position(*start))
    return list(itertools.takewhile(lambda item: item[0].window < count, batches))


def test_an_epoch_has_every_pair_once_within_the_token_budget(monkeypatch):
    monkeypatch.setattr(batching, "WINDOW", 250)
    streams, seen, padded, real = make_streams(800, 200), [], 0, 0
    for _, batch in first_windows(4, streams):
        seen += zip(batch.streams.tolist(), batch.pairs.tolist(), strict=True)
        pairs = [streams[i].pair(row) for i, row in seen[-len(batch.pairs) :]]
        lengths = [max(map(len, pair)) + 2 for pair in pairs]
        assert len(lengths) * max(lengths) <= 200
        assert batch.target_tokens == sum(len(y) + 1 for _, y in pairs)
        padded, real = padded + len(lengths) * max(lengths), real + sum(lengths)
    assert sorted(seen) == [(0, i) for i in range(800)] + [(1, i) for i in range(200)]
    assert real > 0.95 * padded


@pytest.mark.parametrize(("temperature", "ratio"), [(1.0, 81), (2.0, 9), (4.0, 3)])
def test_temperature(temperature, ratio):
    batches = first_windows(3, make_streams(810, 10), temperature)
    counts = collections.Counter(np.concatenate([batch.streams for _, batch in batches]).tolist())
    assert counts[0] / counts[1] == pytest.approx(ratio, rel=0.01)


def test_batches_resume_from_any_position():
    streams = make_streams(30, 7)
    whole = first_windows(3, streams, 2.0)
    for i, (position, _) in enumerate(whole):
        rest = first_windows(3, streams, 2.0, (position.window, position.batch + 1))
        assert [batch.pairs.tolist() for _, batch in rest] == [batch.pairs.tolist() for _, batch in whole[i + 1 :]]
