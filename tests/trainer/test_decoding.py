"""Translation and scoring, from text to text. tests/kernels/decode/ checks the search itself."""

import copy
import dataclasses
import pickle
import tracemalloc
import warnings

import numpy as np
import pytest
import sentencepiece
import torch

import mnmt
from mnmt import Hypothesis, MnmtError, Sampling, Translator
from mnmt.conversion.ctranslate import export
from mnmt.data.text import read_lines
from mnmt.data.vocabulary import EOS
from mnmt.decoding import pieces
from mnmt.decoding.translator import with_current_weights
from mnmt.model.folder import Model, average
from searches import repeats
from tiny import make_recipe

#: So small a model sometimes runs on to the limit. The tests of that warning ask for it by name.
pytestmark = pytest.mark.filterwarnings("ignore:translating .* stopped at the limit")


@pytest.fixture(scope="module")
def model(trained):
    return Model.load(trained / "first")


def scripted(model, script):
    """A translator that ignores its source. `script[i]` gives a weight to each piece that is likely at step i."""
    settings = model.card.model.model_copy(update={"learned_positions": 42, "width": 48, "scale_embedding": False})
    reciting = Model.new(model.card.model_copy(update={"model": settings}), model.vocabulary)
    network = reciting.network.requires_grad_(False)
    for name, parameter in network.named_parameters():
        parameter.fill_(1 if name.endswith("norm.weight") else 0)
    for step, weights in enumerate(script):
        network.decoder_input.positions[step, step] = 10_000
        for piece, weight in weights.items():
            network.embedding.weight[piece, step] = weight
    return Translator(reciting, torch.float32)


def test_neighbours_and_batch_size_change_nothing(translator, lines):
    together = translator.translate(lines, to="de")
    assert len(set(together)) > 3
    assert all(line.startswith("Der") for line in together)
    assert translator.translate(lines, to="de", batch_tokens=1) == together
    assert translator.translate(lines, to="de", batch_tokens=10**30) == together
    assert translator.translate([*lines[::-1], "a " * 30], to="de", batch_tokens=70)[-2::-1] == together


def test_blank_and_over_long_lines(translator, lines):
    with pytest.warns(UserWarning, match="line 4 has 60 pieces; only the first 40"):
        output = translator.translate(iter(["", lines[0], " \t", "the " * 60]), to="fr", split_sentences=False)
    assert output == ["", *translator.translate(lines[:1], to="fr"), "", *translator.translate(["the " * 40], to="fr")]


def test_pivot(translator, corpus):
    german = list(read_lines(corpus / "test.de"))
    assert translator.translate(german, to="fr", pivot="en") == translator.translate(
        translator.translate(german, to="en"), to="fr"
    )


def test_mistakes(translator, trained):
    with pytest.raises(MnmtError, match="unknown language 'xx'; this model has de, en, fr"):
        translator.translate([], to="xx")
    with pytest.raises(MnmtError, match=r"beam: .*\(got 1000\)"):
        translator.translate([], to="de", beam=1000)
    with pytest.raises(TypeError, match="list of strings"):
        translator.translate("The dog.", to="de")
    with pytest.raises(MnmtError, match=r"is not a model.*first or .*second"):
        Translator.load(trained)
    with pytest.raises(MnmtError, match="cannot use device 'gpu'"):
        Translator.load(trained / "first", device="gpu")


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"n": 0}, "from 1 to 64, got 0"),
        ({"n": 1025, "sample": Sampling()}, "from 1 to 1024, got 1025"),
        ({"n": 3, "beam": 2}, "a beam of 2 cannot find 3 hypotheses"),
        ({"n": 1, "beam": 2, "sample": Sampling()}, "leave out the beam"),
        ({"n": 1, "sample": True}, "sample: .*Sampling"),
        ({"n": 1, "max_output": 0}, "max_output: "),
        ({"n": 1, "no_repeat_ngram": 2**40}, "no_repeat_ngram: "),
        ({"n": 1, "pivot": "xx"}, "unknown language 'xx'"),
    ],
)
def test_settings_that_are_refused(translator, options, message):
    with pytest.raises(MnmtError, match=message):
        translator.hypotheses([], to="de", **options)


@pytest.mark.parametrize(
    "options", [{"seed": 0.5}, {"temperature": 0}, {"temperature": float("nan")}, {"top_k": 0}, {"top_p": 0}], ids=str
)
def test_sampling_that_is_refused(options):
    with pytest.raises(MnmtError, match=f"{next(iter(options))} must be"):
        Sampling(**options)


@pytest.mark.parametrize(("precision", "tolerance"), [("fp16", 2**-9), ("bf16", 2**-6), ("int8", 2**-6)])
def test_low_precision_follows_float32(trained, translator, lines, corpus, precision, tolerance):
    """By the scores of given targets, since so small a model has near-ties that any rounding would turn."""
    rounded = Translator.load(trained / "first", device="cpu", precision=precision)
    targets = list(read_lines(corpus / "test.de"))
    ours, wanted = ([x.log_prob for x in each.score(lines, targets, to="de")] for each in (rounded, translator))
    assert ours != wanted
    assert ours == pytest.approx(wanted, rel=tolerance)
    assert all(line.startswith("Der") for line in rounded.translate(lines[:3], to="de"))


def test_auto_is_float32_on_a_cpu(trained, lines):
    auto = Translator.load(trained / "first", device="cpu", precision="auto")
    exact = Translator.load(trained / "first", device="cpu")
    assert auto.score(lines, lines, to="en") == exact.score(lines, lines, to="en")


def test_precisions_that_are_refused(trained):
    with pytest.raises(MnmtError, match="fp16 or int8; got 'int4'"):
        Translator.load(trained / "first", precision="int4")
    with pytest.raises(MnmtError, match="int8 runs only on a CPU"):
        Translator.load(trained / "first", device="meta", precision="int8")


def test_hypotheses_are_ranked_and_score_as_they_were_found(translator, model, lines):
    found = translator.hypotheses(lines, to="de", n=4, length_penalty=0.6)
    assert [each[0].text for each in found] == translator.translate(lines, to="de", length_penalty=0.6)
    for hypotheses in found:
        assert [each.score for each in hypotheses] == sorted((each.score for each in hypotheses), reverse=True)

    # This model's hypotheses are all in the pieces that their text splits into, which a weak model's seldom are.
    words = model.vocabulary.encode(["the", "Der"])
    choosing = scripted(model, [{words[0][0]: 5, words[1][0]: 4.9}] * 2 + [{EOS: 5}])
    (hypotheses,) = choosing.hypotheses(lines[:1], to="de", n=4, length_penalty=0.6)
    assert [hypotheses[0].text, hypotheses[3].text] == ["the the", "Der Der"]
    scores = choosing.score(lines[:1] * 4, [each.text for each in hypotheses], to="de", length_penalty=0.6)
    for hypothesis, scored in zip(hypotheses, scores, strict=True):
        assert scored.tokens == (*(f"▁{word}" for word in hypothesis.text.split()), "</s>")
        assert scored.log_prob == sum(scored.token_log_probs) == pytest.approx(hypothesis.log_prob, rel=1e-6)
        assert scored.score == scored.log_prob / 3**0.6 == pytest.approx(hypothesis.score, rel=1e-6)


def test_more_hypotheses_than_the_recipes_beam_and_a_blank_line(translator, lines):
    blank, many = translator.hypotheses([" ", lines[0]], to="de", n=np.int64(9))
    assert blank == [Hypothesis(text="", score=0.0, log_prob=0.0)]
    assert len(set(many)) == 9


def test_a_true_pair_scores_above_a_wrong_one(translator, lines, corpus):
    german, french = (list(read_lines(corpus / f"test.{language}")) for language in ("de", "fr"))
    right, wrong = (translator.score(lines, targets, to="de") for targets in (german, french))
    assert all(x.score > y.score for x, y in zip(right, wrong, strict=True))
    alone = translator.score(lines, german, to="de", batch_tokens=1)
    assert [x.log_prob for x in alone] == pytest.approx([x.log_prob for x in right], rel=1e-5)


def test_scoring_blank_long_and_unpaired_lines(translator, lines):
    with pytest.warns(UserWarning, match="target line 3 has 60 pieces; only the first 40 are scored"):
        scores = translator.score(["", lines[0], lines[0]], ["Der Hund.", "", "the " * 60], to="de")
    assert (scores[1].tokens, len(scores[2].tokens)) == (("</s>",), 41)
    assert all(each.log_prob < 0 for each in scores)
    with pytest.raises(MnmtError, match="2 sources and 1 targets"):
        translator.score(lines[:2], lines[:1], to="de")


def test_the_ban_on_repeats(translator, model, lines):
    def has_repeats(**options):
        output = translator.translate(lines, to="en", length_penalty=10, **options)
        return any(repeats(each, 1) for each in model.vocabulary.encode(output))

    assert has_repeats()
    assert not has_repeats(no_repeat_ngram=1, beam=1)


def test_a_sample_depends_on_the_seed_and_the_lines_number_alone(translator, lines):
    sample = Sampling(seed=7, temperature=1.5)
    drawn = translator.translate(lines, to="de", sample=sample)
    torch.manual_seed(1)
    assert translator.translate(lines, to="de", sample=sample, batch_tokens=1) == drawn
    assert translator.translate(["", "the " * 30, lines[2]], to="de", sample=sample)[2] == drawn[2]
    assert translator.translate(lines, to="de", sample=dataclasses.replace(sample, seed=8)) != drawn
    assert len(set(translator.translate(lines[:1] * 8, to="de", sample=sample))) > 4

    several = translator.hypotheses(lines, to="de", n=70, sample=sample)
    assert all(text in [each.text for each in found] for text, found in zip(drawn, several, strict=True))
    assert len(several[0]) == 70
    assert len(set(several[0])) > 35


@pytest.mark.parametrize("narrowed", [{"top_k": 1}, {"top_p": 0.001}, {"temperature": 0.001}], ids=str)
def test_the_narrowest_sampling_is_greedy(translator, lines, narrowed):
    greedy = translator.translate(lines, to="de", beam=1)
    assert translator.translate(lines, to="de", sample=Sampling(**narrowed)) == greedy


def test_a_long_translation_of_a_short_idiom_has_a_warning_until_the_limit_is_raised(model):
    ((the,),) = model.vocabulary.encode(["the"])
    wordy = scripted(model, [{the: 5}] * 19 + [{EOS: 5}])
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        (whole,) = wordy.translate(["the"], to="en", max_output=19)
        assert not caught
        blank, cut = wordy.translate(["", "the"], to="en")
    assert [str(each.message) for each in caught] == [
        "translating line 2 stopped at the limit of 13 pieces. --max-output, or max_output=, raises it, up to 40"
    ]
    assert caught[0].filename == __file__
    assert (blank, cut.split(), whole.split()) == ("", ["the"] * 13, ["the"] * 19)


@pytest.fixture
def spelling(model):
    """A model that only ever writes the three bytes of 塞, over and over."""
    return scripted(model, [{model.vocabulary.pieces.index(f"<0x{byte:02X}>"): 5} for byte in "塞".encode()] * 14)


def test_the_default_limit_cuts_between_characters_and_can_be_raised(spelling):
    with pytest.warns(UserWarning, match="line 1 stopped at the limit of 13 pieces. --max-output"):
        assert spelling.translate(["the"], to="de") == ["塞" * 4]
    with pytest.warns(UserWarning, match="limit of 20 pieces"):
        assert spelling.translate(["the"], to="de", max_output=20) == ["塞" * 6]
    with pytest.warns(UserWarning, match="limit of 40 pieces. That is the model's max_length"):
        assert spelling.translate(["the"], to="de", max_output=10**12) == ["塞" * 13]
    with pytest.warns(UserWarning, match="stopped") as caught:
        spelling.translate(["the"], to="de", pivot="en", source="fr")
    assert "translating the en translation of line 1 stopped" in str(caught[1].message)


@pytest.mark.parametrize("text", ["the dog " * 9000, "塞" * 9000, " " * 9000 + "the dog " * 50, "😀 " * 9000], ids=len)
def test_a_long_line_keeps_the_pieces_that_the_whole_would_have(model, text):
    (kept,) = pieces.encode(model.vocabulary, [text], 39)
    (whole,) = model.vocabulary.encode([text])
    assert kept.pieces == whole[: len(kept.pieces)]
    assert 36 <= len(kept.pieces) <= 39
    assert text.strip().startswith(model.vocabulary.decode(kept.pieces))


def test_a_line_of_ten_megabytes_takes_no_memory(translator):
    line = "the dog " * 1_250_000
    tracemalloc.start()
    try:
        with pytest.warns(UserWarning, match="line 1 has over 80 pieces; only the first 40"):
            output = translator.translate([line], to="de", split_sentences=False)
        _, peak = tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()
    assert peak < 500_000
    assert output == translator.translate(["the dog " * 20], to="de")


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16], ids=str)
def test_a_model_that_is_still_training_is_read_anew(model, lines, dtype):
    training = copy.deepcopy(model)
    translator = Translator(training, dtype)
    with with_current_weights(translator):
        assert translator.translate(lines[:1], to="de")[0].startswith("Der")
    training.network.decoder[0].ffn.up.weight.data.fill_(torch.nan)
    with with_current_weights(translator), pytest.raises(MnmtError, match="not finite"):
        translator.translate(lines[:1], to="de")


def test_a_translator_can_be_sent_to_another_process(translator, lines):
    wanted = translator.translate(lines, to="de")
    assert pickle.loads(pickle.dumps(translator)).translate(lines, to="de") == wanted


def test_average(trained, tmp_path, corpus):
    folders = sorted((trained / "first" / "snapshots").iterdir())
    average(folders, tmp_path / "mean")
    first, second, mean = (Model.load(folder).network.state_dict() for folder in (*folders, tmp_path / "mean"))
    torch.testing.assert_close(mean, {name: (first[name] + second[name]) / 2 for name in first})
    with pytest.raises(MnmtError, match="not an empty folder"):
        average(folders, tmp_path / "mean")
    mnmt.train(make_recipe(corpus, "training.updates=1"), tmp_path / "other", stages=["first"])
    with pytest.raises(MnmtError, match=r"cannot average .* width: 32 → 16"):
        average([folders[0], tmp_path / "other" / "first"], tmp_path / "mixed")


@pytest.mark.parametrize("norm", ["pre", "post"])
def test_ctranslate2_gives_our_greedy_output(corpus, trained, tmp_path, lines, norm):
    ctranslate2 = pytest.importorskip("ctranslate2")
    folder = trained / "first"
    if norm == "post":
        settings = ["model.norm=post", "training.updates=100", "training.validate_every=100", "training.save_every=100"]
        mnmt.train(make_recipe(corpus, *settings), tmp_path / "run", stages=["first"])
        folder = tmp_path / "run" / "first"
    export(folder, tmp_path / "exported")
    pieces = sentencepiece.SentencePieceProcessor(str(tmp_path / "exported" / "vocabulary.model"))
    sources = [["<de>", *pieces.encode(line, out_type=str)] for line in lines]
    results = ctranslate2.Translator(str(tmp_path / "exported")).translate_batch(sources, beam_size=1)
    ours = Translator.load(folder).translate(lines, to="de", beam=1)
    assert len(set(ours)) > 1
    limits = [min(3 * (len(source) - 1) + 10, 40) for source in sources]  # so small a model may never stop
    theirs = [pieces.decode(result.hypotheses[0][:n]) for result, n in zip(results, limits, strict=True)]
    assert [line.split() for line in theirs] == [line.split() for line in ours]
