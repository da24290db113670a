"""Which text is scored, and under which names."""

import gzip
import re
import shutil
from pathlib import Path

import pytest
import sacrebleu

import mnmt
from mnmt import MnmtError, Translator
from mnmt.data.corpus import Corpus, find_bitexts
from mnmt.evaluation.sets import name_sets, translatable
from scoring import command, lines_of, stored, write_lines
from tiny import RECIPE

pytestmark = pytest.mark.usefixtures("_runs")
MODEL = "seed1/first"


def recipe_with(test_sets):
    """The runs' recipe, with these test sets."""
    Path("sets.toml").write_text(re.sub("\ntest = .*", f"\nfolder = 'text'\ntest = [{test_sets}]", RECIPE))
    return "sets.toml"


def bleu_of(stem, source, target):
    output = Translator.load(MODEL).translate(lines_of(f"text/{stem}.{source}"), to=target)
    return sacrebleu.corpus_bleu(output, [lines_of(f"text/{stem}.{target}")]).score


def scored(**options):
    results = mnmt.evaluate(MODEL, **options).results
    return {(each.test_set, each.direction): each.bleu.mean for each in results if each.direction != each.group}


def test_two_sets_for_one_pair_are_scored_apart():
    recipe = recipe_with("{pairs = ['en-de'], files = 'news.{lang}'}, {pairs = ['en-de'], files = 'talks.{lang}'}")
    printed = command(f"{MODEL} --recipe {recipe} --directions de-en")
    news = bleu_of("news", "de", "en")
    talks = bleu_of("talks", "de", "en")
    assert round(news, 1) != round(talks, 1)

    content = stored(f"{MODEL}/scores.json")
    assert [(each["test_set"], each["sentences"], each["bleu"]) for each in content["directions"]] == [
        ("news", 6, news),
        ("talks", 5, talks),
    ]
    assert {name: each["supervised"]["bleu"] for name, each in content["sets"].items()} == {
        "news": news,
        "talks": talks,
    }
    assert content["supervised"]["bleu"] == news
    for name, bleu in (("news", news), ("talks", talks)):
        assert printed.partition(f"BLEU ({name})")[2].splitlines()[4].split() == ["de", f"{bleu:.1f}"]


def test_corpora_of_one_name_are_one_set():
    corpora = [f"{{name = 'both', pairs = ['en-de'], files = '{x}.{{lang}}'}}" for x in ("news", "talks", "news")]
    for language in ("en", "de"):
        write_lines(f"text/both.{language}", lines_of(f"text/news.{language}") + lines_of(f"text/talks.{language}"))
    found = scored(recipe=recipe_with(", ".join(corpora)), directions="en-de")
    assert found == {("both", "en-de"): bleu_of("both", "en", "de")}


@pytest.mark.parametrize(
    ("corpora", "names"),
    [
        ([("en-de", "wmt.{lang}"), ("de-fr", "opus.{lang}")], ["test", "test"]),
        ([("en-de", "a.{pair}.{lang}.gz"), ("de-en", "b.{lang}"), ("en-fr", "a.{pair}.{lang}.gz")], ["a", "b", "a"]),
        ([("en-de", "2014/test.{lang}"), ("en-de", "2015/test.{lang}")], ["2014/test", "2015/test"]),
        ([("en-de", "news.{pair}.{lang}"), ("de-en", "news.{pair}.{lang}")], ["news", "news-2"]),
        ([("en-de", "news.{lang}"), ("en-de", "news.{lang}")], ["test", "test"]),
    ],
)
def test_the_names_of_unnamed_sets(corpora, names):
    bitexts = find_bitexts([Corpus(pairs=[pair], files=files) for pair, files in corpora], Path("text"))
    assert [bitext.name for bitext in name_sets(bitexts, "test")] == names


@pytest.mark.parametrize(
    ("directions", "wanted"),
    [
        ("de-fr, en-de", {"de-fr", "en-de"}),
        (["*-en", "de-en"], {"de-en", "fr-en"}),
        ("zero-shot", {"de-fr", "fr-de"}),
        ("supervised", {"de-en", "fr-en", "en-de", "en-fr"}),
    ],
)
def test_a_choice_of_directions(directions, wanted, decoded):
    assert {direction for _, direction in scored(directions=directions)} == wanted
    assert sorted(decoded) == sorted(wanted)


def test_text_that_is_not_chosen_need_not_exist():
    recipe = recipe_with(
        "{name = 'lost', pairs = ['en-fr'], files = 'lost.{lang}'}, "
        "{name = 'news', pairs = ['en-de'], files = 'news.{lang}', both_ways = false}"
    )
    assert list(scored(recipe=recipe, sets="news")) == [("news", "en-de")]
    assert list(scored(recipe=recipe, directions="en-de")) == [("news", "en-de")]
    with pytest.raises(MnmtError, match=r"there is no .*lost\.en"):
        scored(recipe=recipe)


def test_each_direction_with_files_of_its_own_is_scored_on_those():
    for pair, stem in (("en-de", "news"), ("de-en", "talks"), ("en-fr", "test")):
        for language in pair.split("-"):
            shutil.copy(f"text/{stem}.{language}", f"wmt.{pair}.{language}")
    command(f"{MODEL} --files 'wmt=wmt.{{pair}}.{{lang}}' --json wmt.json")
    found = {
        (each["test_set"], each["source"], each["target"]): each["sentences"]
        for each in stored("wmt.json")["directions"]
    }
    assert found == {("wmt", "en", "de"): 6, ("wmt", "de", "en"): 5, ("wmt", "en", "fr"): 12, ("wmt", "fr", "en"): 12}


def test_a_source_language_that_the_model_never_saw():
    with pytest.warns(UserWarning, match="no tag for es, so these are not scored: de-es"):
        found = scored(files="text/news.{lang}", directions=["es-de", "de-es"])
    assert found == {("test", "es-de"): bleu_of("news", "es", "de")}
    with pytest.raises(MnmtError, match="mbart has no tag for es, so no direction"):
        translatable(["es-de"], "mbart", ["de", "en"], tags_source=True)


def test_a_language_without_a_file_is_warned_of():
    Path("text/news.fr").unlink()
    with pytest.warns(UserWarning, match="has nothing for fr"):
        assert len(scored(files="news.{lang}", data="text")) == 2


def test_files_as_people_save_them_are_the_same_measurement():
    mnmt.evaluate(MODEL, files="text/news.{lang}", directions="en-de", json="clean.json")
    for language in ("en", "de"):
        first, *rest = lines_of(f"text/news.{language}")
        Path(f"a=b.{language}.gz").write_bytes(gzip.compress("\r\n".join([first, "", *rest]).encode("utf-8-sig")))
    mnmt.evaluate(MODEL, files="a=b.{lang}.gz", directions="en-de", json="saved.json")
    for key in ("measurement", "supervised"):
        assert stored("saved.json")[key] == stored("clean.json")[key]
    assert lines_of(stored("saved.json")["directions"][0]["translations"])[1] == ""  # still line for line


def test_the_tokenizer_can_be_set():
    def tokenizers(arguments):
        command(f"{MODEL} --directions 'en-*' --json s.json {arguments}")
        return [each["bleu_signature"].split("|")[3] for each in stored("s.json")["directions"]]

    assert tokenizers("--tokenize char") == ["tok:char", "tok:char"]
    assert tokenizers("--tokenize fr=char --tokenize none") == ["tok:none", "tok:char"]
    assert tokenizers("--moses --tokenize de=13a") == ["tok:13a", "tok:none"]
    assert stored("s.json")["directions"][1]["bleu_signature"].endswith("|pretok:sacremoses")


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("--sets news", "no test set 'news'; the sets are test"),
        ("--directions en-de,de-it", "de-it matches none of de-en, de-fr"),
        ("--files 'text/news.{lang}' --valid", "takes no --recipe or --valid"),
        ("--files 'text/lost.{lang}'", "must name a file for two or more of de, en, fr"),
        ("--files text/news.en", r"with \{lang\} for the language"),
        ("--files 'empty.{lang}' --directions en-de", r"no sentence with its translation in empty\.de and empty\.en"),
        ("--files 'short.{lang}' --directions en-de", r"short\.de has 1 lines, but short\.en has 2"),
        ("--tokenize 14b", "the tokenizers are none, zh, 13a"),
        ("--tokenize th=char", "the target languages are de, en, fr"),
        ("--tokenize de=char,de=intl", "twice for de"),
        ("--tokenize char --moses", "give one of them"),
        ("--beam 0", "beam"),
    ],
)
def test_mistakes_are_named_before_any_decoding(arguments, message, decoded):
    for name, lines in {"empty.en": [""], "empty.de": [], "short.en": ["a", "b"], "short.de": ["a"]}.items():
        write_lines(name, lines)
    with pytest.raises(MnmtError, match=message):
        command(f"{MODEL} {arguments}")
    assert not decoded


def test_a_model_outside_a_run_needs_to_be_told_the_text():
    shutil.move(MODEL, "alone")
    with pytest.raises(MnmtError, match="name the test sets with --recipe or --files"):
        command("alone")
    assert "BLEU" in command("alone --files 'text/news.{lang}' --directions en-de")
