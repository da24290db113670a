"""What survives the vocabulary, what an export makes of it, and what learning one costs and says when it fails."""

import collections
import errno
import os
import re
import signal
import subprocess
import sys
from pathlib import Path

import pytest
import sentencepiece
from hypothesis import example, given, settings
from hypothesis import strategies as st

import mnmt
from manual import read
from mnmt import MnmtError, Translator
from mnmt.conversion.ctranslate import export
from mnmt.data import learner, learning
from mnmt.data.corpus import DataSettings
from mnmt.data.learning import learn_vocabulary
from mnmt.data.vocabulary import UNK, Vocabulary
from tiny import make_recipe

#: NFKC, or sentencepiece's rules around it, would change each of these.
AS_WRITTEN = [
    "نمی\u200cدانیم",
    "你好，你饿了吗？",
    "Tu viens\u00a0? Oui\u202f!",
    "はい\u3000ｶﾀｶﾅ…",
    "น้ำ ශ්\u200dරී ក\u200bខ",
    "½ m² ﬁ ™ e\u0301 \u200f\ufeff\ufffd",
    "👩\u200d👩\u200d👧 \u2047 \u2585",
]
#: The manual's exceptions.
SPACES = " \t\n\v\f\r\x1c\x1d\x1e\x85\u2028\u2029\u2581"
AWKWARD = SPACES + "\0\x01\x1f\x7f\u00a0\u00a8\u0301\u1680\u2003\u200b\u3000a"
LINES = st.lists(st.text(max_size=8) | st.text(AWKWARD, max_size=4) | st.sampled_from(AS_WRITTEN)).map("".join)


def learn(folder, sentences=AS_WRITTEN, **keys):
    keys = {"vocab_size": 500, "normalization": "lossless"} | keys
    return learn_vocabulary(sentences, ["de", "en"], DataSettings(**keys), folder)


@pytest.fixture(scope="module", params=["bpe", "unigram"])
def lossless(request, tmp_path_factory):
    sentences = [*AS_WRITTEN, "<de> </s> <0x0A> <unk> a\tb"] * 3
    return learn(tmp_path_factory.mktemp("scratch"), sentences, vocab_type=request.param)


def expected_back(line):
    """The rules of docs/corpora.md, written without the code's help."""
    return " ".join(filter(None, re.split(f"[{SPACES}]", line))) if line.replace("\u2581", "").strip() else ""


@settings(max_examples=80)
@given(line=LINES)
@example(line="<de> </s> <0x0A> <unk> <pad> <s>")
def test_any_line_survives_but_for_the_manuals_exceptions(lossless, line):
    (ids,) = lossless.encode([line])
    assert UNK not in ids
    assert lossless.decode(ids) == expected_back(line)


def test_every_character_survives_but_for_the_manuals_exceptions(lossless):
    """The first two planes whole, and a sample of the others."""
    codes = [*range(0xD800), *range(0xE000, 0x20000), *range(0x20000, 0x110000, 97)]
    text = [chr(code) for code in codes if chr(code) not in SPACES]
    lines = ["".join(text[start : start + 100]) for start in range(0, len(text), 100)]
    assert list(map(lossless.decode, lossless.encode(lines))) == lines


def test_the_manual_lists_the_exceptions():
    assert all(f"U+{ord(space):04X}" in read("docs/corpora.md") for space in SPACES if space not in " \t\n\r")


@pytest.mark.parametrize("identity", [[], ["data.normalization=identity"]])
def test_the_text_is_kept_unless_the_recipe_asks_for_nfkc(tmp_path, identity):
    (tmp_path / "x.tsv").write_text("".join(f"{line}\t{line}\n" for line in AS_WRITTEN), encoding="utf-8")

    def through(folder, *settings):
        corpora = [f'data.{split}=[{{pairs = ["en-de"], tsv = "x.tsv"}}]' for split in ("train", "valid")]
        mnmt.prepare(make_recipe(tmp_path, "data.clean.overlap=false", *corpora, *settings), tmp_path / folder)
        vocabulary = Vocabulary.load(tmp_path / folder / "data")
        return list(map(vocabulary.decode, vocabulary.encode(AS_WRITTEN)))

    assert through("kept", *identity) == AS_WRITTEN
    assert identity or through("nfkc", "data.normalization=nmt_nfkc")[:3] == [
        "نمی دانیم",
        "你好,你饿了吗?",
        "Tu viens ? Oui !",
    ]


def test_a_model_writes_what_it_was_taught(tmp_path):
    sources = ["one", "two", "three"]
    rows = "".join(f"{x}\t{y}\n" for x, y in zip(sources, AS_WRITTEN, strict=False))
    (tmp_path / "x.tsv").write_text(rows * 4, encoding="utf-8")
    corpus = '[{pairs = ["en-de"], tsv = "x.tsv", both_ways = false}]'
    schedule = [f"training.{key}=70" for key in ("updates", "validate_every", "save_every", "log_every")]
    recipe = make_recipe(
        tmp_path,
        "data.clean.overlap=false",
        f"data.train={corpus}",
        f"data.valid={corpus}",
        "model.dropout=0",
        *schedule,
    )
    mnmt.train(recipe, tmp_path / "run", stages=["first"], device="cpu")
    assert Translator.load(tmp_path / "run/first").translate(sources, to="de") == AS_WRITTEN[:3]


@pytest.fixture(scope="module", params=["lossless", "identity", "nmt_nfkc"])
def with_export(request, tmp_path_factory):
    ours = learn(tmp_path_factory.mktemp("scratch"), normalization=request.param)
    return ours, sentencepiece.SentencePieceProcessor(model_proto=ours.for_export().serialized)


@given(line=LINES.filter(str.strip))  # mnmt does not give a blank line to the model
@example(line="a".join(chr(code) for code in range(0x3001) if chr(code).isspace()))
def test_sentencepiece_alone_splits_a_line_for_an_export_as_mnmt_does(with_export, line):
    ours, theirs = with_export
    assert [theirs.encode(line)] == ours.encode([line])


def test_an_export_has_those_rules(trained, tmp_path):
    export(trained / "first", tmp_path / "exported")
    theirs = sentencepiece.SentencePieceProcessor(str(tmp_path / "exported/vocabulary.model"))
    lines = [f"the{space}dog" for space in "\u00a0\u3000\t\x85\x1f"]
    assert theirs.encode(lines) == Vocabulary.load(trained / "first").encode(lines)


@pytest.mark.parametrize("fitting", [200, 4000])
def test_a_sample_that_is_cut_to_fit_the_memory_keeps_every_language(tmp_path, monkeypatch, capsys, fitting):
    learnt = collections.Counter()
    train = learner.train

    def watched(paths, sentences, **job):
        lines = [line for path in paths for line in Path(path).read_text().split()]
        learnt.update(lines[:sentences])
        return train(paths, sentences, **job)

    monkeypatch.setattr(learner, "train", watched)
    monkeypatch.setitem(learning._COSTS, "bpe", learning._Cost(sentence=10**9 // fitting, byte=0, new_character=0))
    learn(tmp_path, [word for word in ("one", "eins", "un", "uno") for _ in range(10_000)], vocab_memory=1)
    assert f"from {fitting:,} sentences, as many as data.vocab_memory = 1.0 GB allows" in capsys.readouterr().err
    assert list(learnt.values()) == pytest.approx(
        [fitting / 4] * 4, abs=15
    )  # three standard deviations of a pile's part
    assert not list(tmp_path.iterdir())


def test_a_large_sample_is_learnt_in_another_process_to_the_same_effect(tmp_path, monkeypatch):
    here = learn(tmp_path)
    monkeypatch.setattr(learning, "_IN_THIS_PROCESS", 0)
    assert learn(tmp_path).serialized == here.serialized
    with pytest.raises(MnmtError, match=r"data\.vocab_size = 300: the text's characters, .* need \d+ pieces"):
        learn(tmp_path, vocab_size=300)


@pytest.fixture
def stand_in(tmp_path, monkeypatch):
    """Puts a few lines of Python in the place of the process that learns."""

    def stand_in(source):
        (tmp_path / "stand_in.py").write_text(f"import os, sys, time\nsys.stdin.read()\n{source}")
        monkeypatch.setattr(learner, "__file__", str(tmp_path / "stand_in.py"))
        monkeypatch.setattr(learning, "_IN_THIS_PROCESS", 0)

    return stand_in


@pytest.mark.parametrize(
    ("source", "message"),
    [
        ("os.kill(os.getpid(), 9)", r"it ran out of memory, or was killed\. Set a lower data\.vocab_memory\.$"),
        ("raise MemoryError", "it ran out of memory"),
        ("os.kill(os.getpid(), 15)", r"= 500: sentencepiece was stopped by SIGTERM\.$"),
        ("sys.exit('RuntimeError: INTERNAL: src/x.cc(1) [a < b] Too odd.')", r"= 500: sentencepiece says: Too odd\.$"),
    ],
)
def test_a_failure_to_learn_is_told_in_the_recipes_terms(tmp_path, stand_in, source, message):
    stand_in(source)
    with pytest.raises(MnmtError, match=message):
        learn(tmp_path)


def test_ctrl_c_ends_learning_at_once_and_leaves_nothing(corpus, tmp_path, stand_in):
    pid = tmp_path / "pid"
    stand_in(f"print(os.getpid(), file=open({str(pid)!r}, 'w'), flush=True)\nos.kill({os.getpid()}, 2)\ntime.sleep(99)")
    handler = signal.signal(signal.SIGINT, signal.default_int_handler)  # a job in the background starts without it
    try:
        with pytest.raises(KeyboardInterrupt):
            mnmt.prepare(make_recipe(corpus), tmp_path / "run")
    finally:
        signal.signal(signal.SIGINT, handler)
    assert not list(tmp_path.glob("run/*data*"))
    with pytest.raises(ProcessLookupError):
        os.kill(int(pid.read_text()), 0)


def test_the_process_that_learns_ends_when_its_parent_has_gone():
    never_its_parent = "0"
    with subprocess.Popen([sys.executable, learner.__file__, never_its_parent], stdin=subprocess.PIPE) as process:
        assert process.wait(timeout=60) == 1


def test_a_disk_that_fills_with_the_sample_is_named(corpus, tmp_path, monkeypatch):
    def full(*_):
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    monkeypatch.setattr(learning, "_deal", full)
    with pytest.raises(MnmtError, match=r"could not write \S+/data: .*No space left"):
        mnmt.prepare(make_recipe(corpus), tmp_path)


@pytest.mark.parametrize("size", [0, 3, 1000])
def test_a_vocabulary_that_was_cut_short(tmp_path, capfd, size):
    (tmp_path / "vocabulary.model").write_bytes(learn(tmp_path).serialized[:size])
    with pytest.raises(MnmtError, match=rf"vocabulary\.model is damaged: its {size:,} bytes are not a sentencepiece"):
        Vocabulary.load(tmp_path)
    assert ".cc" not in capfd.readouterr().err
