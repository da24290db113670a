"""`mnmt embed`, `similarity`, and `mine` from text."""

import re
import shutil
from pathlib import Path

import numpy as np
import pytest

from mine_files import MODEL, invoke, table, write
from mnmt import MnmtError
from mnmt.data.toy import write_toy_corpus
from mnmt.mining.bitext import mine as mine_command
from mnmt.mining.embedding.encoders import Encoder
from tiny import MNMT, TWO_RANKS, run


@pytest.fixture
def toy(tmp_path, monkeypatch):
    """Write the toy test set, and return its German lines."""
    monkeypatch.chdir(tmp_path)
    write_toy_corpus(Path(), {"test": 30})
    return Path("test.de").read_text(encoding="utf-8").splitlines()


@pytest.mark.parametrize("pooling", ["mean", "max"])
def test_a_sentences_embedding_does_not_depend_on_its_neighbours(toy, pooling):
    write("all", [*toy, "", "Hund"])
    write("one", ["Hund"])
    invoke("embed", "all", "--encoder", MODEL, "--pooling", pooling, "--output", "all.npy")
    invoke("embed", "one", "--encoder", MODEL, "--pooling", pooling, "--output", "one.bin", "--fp16")
    rows = np.load("all.npy")
    assert len(rows) == 32
    assert not rows[30].any()
    np.testing.assert_allclose(np.fromfile("one.bin", "<f2"), rows[31], rtol=1e-3, atol=1e-5)


def test_mining_text_is_embedding_and_then_mining_and_work_is_kept(toy, monkeypatch):
    for language in ("de", "en"):
        invoke("embed", f"test.{language}", "--encoder", MODEL, "--output", f"{language}.npy")
    command = ["mine", "test.de", "test.en", "--output", "out", "--retrieval", "fwd", "--threshold", 0]
    invoke(*command, "--src-embeddings", "de.npy", "--trg-embeddings", "en.npy")
    wanted = table()
    assert len(wanted) == 30
    for _ in range(2):
        invoke(*command, "--encoder", MODEL, "--work", "work")
        assert table() == wanted
        monkeypatch.setattr(Encoder, "write", None)


def test_our_own_model_is_whitened_unless_a_threshold_was_chosen_without(toy, monkeypatch):
    monkeypatch.setattr(mine_command, "_FEWEST_TO_WHITEN", 30)
    command = ["mine", "test.de", "test.en", "--encoder", MODEL, "--output", "out", "--work", "work"]
    (threshold,) = re.findall(r"threshold is ([\d.]+)\. .* give --threshold and --whiten", invoke(*command))
    wanted = table()
    invoke(*command, "--threshold", threshold, "--whiten")
    assert table() == wanted

    scores = {}
    for flags in ((), ("--whiten",)):
        for language in ("de", "en"):
            invoke("embed", f"test.{language}", "--encoder", MODEL, "--output", f"{language}.npy", *flags)
        invoke(*command, "--threshold", 0, "--src-embeddings", "de.npy", "--trg-embeddings", "en.npy")
        scores[flags] = table()
        invoke(*command, "--threshold", 0, *flags)
        assert table() == scores[flags]
    assert scores[()] != scores["--whiten",]
    write("one", ["Hund"])
    with pytest.raises(MnmtError, match="whitening needs two or more sentences"):
        invoke("embed", "one", "--encoder", MODEL, "--output", "one.npy", "--whiten")


def test_a_work_folder_never_gives_the_embeddings_of_other_settings_or_text(toy):
    command = ["mine", "test.de", "test.en", "--encoder", MODEL, "--output", "out", "--threshold", 0]
    invoke(*command, "--work", "work")
    for flags, lines in ((["--pooling", "max"], toy), ([], toy[::-1])):
        write("test.de", lines)
        invoke(*command, *flags)
        wanted = table()
        invoke(*command, *flags, "--work", "work")
        assert table() == wanted


def test_two_ranks_write_one_ranks_file(toy):
    command = ["mine", "test.de", "test.en", "--encoder", MODEL, "--whiten", "--device", "cpu", "--output"]
    invoke(*command, "alone")
    result = run(*TWO_RANKS, *MNMT[1:], *command, "out")
    assert result.returncode == 0, result.stderr.decode()
    alone = [line.split("\t") for line in Path("alone").read_text(encoding="utf-8").splitlines()]
    assert [line[1:] for line in table()] == [line[1:] for line in alone]
    assert result.stderr.decode().count("The estimated threshold") == 1


def test_a_sentence_transformers_model_and_no_pickle(toy):
    import sentence_transformers
    import transformers

    toy_words = {word for line in toy for word in line.lower().split()}
    words = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", *sorted(toy_words)]
    transformers.BertTokenizer({word: i for i, word in enumerate(words)}).save_pretrained("bert")
    sizes = {"hidden_size": 8, "num_hidden_layers": 1, "num_attention_heads": 2, "intermediate_size": 8}
    transformers.BertModel(transformers.BertConfig(vocab_size=len(words), **sizes)).save_pretrained("bert")
    invoke("embed", "test.de", "--encoder", "bert", "--output", "de.npy")
    wanted = sentence_transformers.SentenceTransformer("bert").encode(toy)
    np.testing.assert_allclose(np.load("de.npy"), wanted, atol=1e-5)

    spam = " ".join([toy[1]] * 200)
    write("long.de", [toy[0], f"{toy[0]} {spam}", f"{toy[0]} {spam} {' '.join([toy[2]] * 200)}"])
    with pytest.warns(UserWarning, match="2 of 3 lines have more than the encoder's 512 tokens"):
        invoke("embed", "long.de", "--encoder", "bert", "--output", "long.npy")
    short, long, longer = np.load("long.npy")
    np.testing.assert_allclose(short, wanted[0], atol=1e-5)
    assert np.abs(long - longer).max() > 1e-3  # although their first 512 tokens are the same

    Path("bert/model.safetensors").rename("bert/pytorch_model.bin")
    with pytest.raises(MnmtError, match="is a pickle"):
        invoke("embed", "test.de", "--encoder", "bert", "--output", "de.npy")


def test_similarity_counts_and_draws(toy):
    """`b` is `a`, and `c` is `a` with 6 of 20 lines out of place."""
    lines = list(dict.fromkeys(toy))[:20]
    for name, text in {"a": lines, "b": lines, "c": lines[5::-1] + lines[6:]}.items():
        write(f"set.{name}", text)
    second = shutil.copytree(MODEL, "second")
    printed = invoke("similarity", MODEL, second, "--files", "set.{lang}", "--plot", "picture.svg")
    rows = [line.split() for line in printed.splitlines() if line.split()[:1] == ["a"] and "." in line]
    assert [row[-2:] for row in rows] == [["100.0", "70.0"]] * 2
    assert "second: 80.0% found" in Path("picture.svg").read_text(encoding="utf-8")
    Path("text.svg").symlink_to("set.a")
    with pytest.raises(MnmtError, match="also an input"):
        invoke("similarity", MODEL, "--files", "set.{lang}", "--plot", "text.svg")
    write("set.c", lines[1:])
    with pytest.raises(MnmtError, match=r"set\.b has 20, set\.c has 19"):
        invoke("similarity", MODEL, "--files", "set.{lang}")
