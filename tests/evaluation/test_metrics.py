"""BLEU's tokenizers, the bootstrap and the wrong-language share, on text that needs no model."""

import random
import sys
import unicodedata
from types import SimpleNamespace

import pytest
from sacrebleu.metrics import BLEU, CHRF
from sacrebleu.significance import PairedTest

from mnmt import MnmtError
from mnmt.data import metrics
from mnmt.data.bleu_tokenizers import tokenizer_for
from mnmt.data.metrics import Scorer
from mnmt.evaluation.saved import Translation
from mnmt.evaluation.scores import score_tasks
from mnmt.evaluation.sets import Task
from mnmt.evaluation.significance import PairedBootstrap
from mnmt.model.folder import DecodingSettings


@pytest.mark.parametrize(
    ("language", "line", "tokenizer"),
    [
        ("th", "สุนัขสองตัวกำลังเล่นอยู่ในสวน", "char"),
        ("lo", "ໝາສອງໂຕກຳລັງຫຼິ້ນຢູ່ໃນສວນ", "char"),
        ("khm_Khmr", "ឆ្កែពីរកំពុងលេងនៅក្នុងសួន", "char"),
        ("my", "ခွေးနှစ်ကောင်ကစားနေသည်", "char"),
        ("bo", "ཁྱི་གཉིས་རྩེད་མོ་རྩེ་གི་འདུག", "char"),
        ("zh_CN", "两只狗在花园里玩。", "zh"),
        ("yue", "佢用 Microsoft Windows 做嘢。", "zh"),
        ("made_up", "两只狗在花园里玩。", "zh"),
        ("ja", "二匹の犬が庭で遊んでいます。", "ja-mecab"),
        ("jpn_Jpan", "日米首脳会談来月開催決定", "ja-mecab"),
        ("ko", "개 두 마리가 庭園에서 놀고 있습니다.", "ko-mecab"),
        ("zh_Latn", "Liǎng zhī gǒu zài huāyuán lǐ wán.", "13a"),
        ("en", "The old name of the city, 北平, is still in use here and there.", "13a"),
        ("hi", "दो कुत्ते बगीचे में खेल रहे हैं।", "13a"),
        ("ar", "كلبان يلعبان في الحديقة الآن.", "13a"),
        ("de", "1 2 3 4", "13a"),
    ],
)
def test_perfect_output_scores_100_in_every_script(language, line, tokenizer):
    bleu = Scorer(language).bleu([line], [line])
    assert bleu.score == pytest.approx(100)
    assert f"|tok:{tokenizer}" in bleu.signature
    assert tokenizer_for(language, [line], moses=True) == tokenizer.replace("13a", "moses")


def test_a_missing_tokenizer_names_its_extra(monkeypatch):
    monkeypatch.setitem(sys.modules, "mecab_ko", None)
    metrics._bleu.cache_clear()
    with pytest.raises(MnmtError, match=r'ko-mecab.*"ko" extra'):
        Scorer("ko").check(["개가 놀고 있습니다."])


def noisy_text(sentences):
    """References, and two systems' output of about the same quality."""
    generator = random.Random(0)
    words = [f"word{number}" for number in range(30)]
    references = [generator.choices(words, k=generator.randint(5, 12)) for _ in range(sentences)]

    def output(errors):
        return [" ".join("wrong" if generator.random() < errors else word for word in line) for line in references]

    return output(0), output(0.3), output(0.27)


@pytest.mark.parametrize(("name", "metric"), [("bleu", BLEU), ("chrf", CHRF)])
def test_scores_and_p_values_are_sacrebleus(name, metric, monkeypatch):
    monkeypatch.delenv("SACREBLEU_SEED", raising=False)
    references, baseline, system = noisy_text(31)
    systems = [("baseline", baseline), ("system", system)]
    _, columns = PairedTest(systems, {name: metric(references=[references])}, None, test_type="bs")()
    _, (_, wanted) = columns.values()

    score = getattr(Scorer("en"), name)
    assert score(system, references).score == metric().corpus_score(system, [references]).score == wanted.score
    assert 0.02 < wanted.p_value < 0.5
    assert PairedBootstrap().p_value([score(system, references)], [score(baseline, references)]) == wanted.p_value


def test_chrf_and_chrfpp_are_sacrebleus():
    references, *outputs = noisy_text(31)
    output = ["", "word1, (word2)!", *outputs[0][2:]]
    for score, metric in zip(
        Scorer("en").chrf_and_chrfpp(output, references), (CHRF(), CHRF(word_order=2)), strict=True
    ):
        assert score.score == metric.corpus_score(output, [references]).score
        assert score.signature == str(metric.get_signature())


@pytest.mark.parametrize("moses", [False, True])
def test_lower_cased_bleu(moses):
    output, references = ["zwei hunde Spielen im park. sie bellen."], ["Zwei Hunde spielen im Park. Sie bellen."]
    assert Scorer("de", moses).bleu(output, references).score < 30
    bleu = Scorer("de", moses, lowercase=True).bleu(output, references)
    assert bleu.score == pytest.approx(100)
    assert "|case:lc|" in bleu.signature


def test_the_same_sentences_again_are_no_more_evidence():
    references, *outputs = noisy_text(31)
    baseline, system = (Scorer("en").bleu(output, references) for output in outputs)
    perfect = Scorer("en").bleu(references, references)
    p_value = PairedBootstrap().p_value
    assert p_value([system] * 4, [baseline] * 4) == p_value([system], [baseline])
    assert p_value([system, perfect], [baseline, baseline]) == 1 / 1001
    assert p_value([system, baseline], [baseline, system]) == 1


ENGLISH = ["A man is riding a bicycle.", "Two dogs are playing in the garden."]
GERMAN = ["Ein Mann fährt mit dem Fahrrad.", "Zwei Hunde spielen im Garten."]
DUTCH = ["Een man rijdt op een fiets.", "Twee honden spelen in de tuin."]
BOKMAL = ["Jeg vet ikke hva han heter.", "To hunder leker i hagen, og barna ser på."]
PORTUGUESE = ["Um homem anda de bicicleta.", "Dois cães estão a brincar no jardim."]
SWISS = ["Zwei Hünd spiled im Garte und d Chind lueged zue.", "En Maa fahrt mit em Velo dur d Stadt."]


def wrong_shares(languages, source, lines, references):
    """Of a model that copies its first line, and gets the second right. `references` is by language."""
    decoder = SimpleNamespace(
        translator=SimpleNamespace(languages=languages, directions=[]),
        settings=DecodingSettings(),
        precision="fp32",
        translate=lambda lines, _, target: Translation([lines[0], references[target][1]], warnings=[], cut_lines=[]),
    )
    tasks = [Task("test", source, target, lines, text, paths=()) for target, text in references.items()]
    scores = score_tasks(decoder, tasks, {target: Scorer(target) for target in references}, pivot=None, title="")
    return {score.target: score.wrong_language for score in scores.directions}, scores


def test_the_wrong_language_share_by_any_code_and_none_for_twins():
    references = {"deu_Latn": GERMAN, "nb": BOKMAL, "pt_BR": PORTUGUESE, "pt_PT": PORTUGUESE}
    shares, scores = wrong_shares(["en_XX", *references], "en_XX", ENGLISH, references)
    assert shares == {"deu_Latn": 50, "nb": 50, "pt_BR": None, "pt_PT": None}
    assert scores.average("wrong_language", supervised=False) == 50


def test_no_share_for_languages_that_the_references_show_to_be_confused():
    references = {"de": GERMAN, "gsw": SWISS, "nb": BOKMAL}
    assert wrong_shares(["en", *references], "en", ENGLISH, references)[0] == {"de": None, "gsw": None, "nb": 50}


def test_a_copied_source_in_an_unseen_language_is_not_taken_for_its_neighbour():
    assert wrong_shares(["en", "de"], "nl", DUTCH, {"de": GERMAN})[0] == {"de": 50}


@pytest.mark.filterwarnings("error::UserWarning")
@pytest.mark.parametrize("forms", [("NFC", "NFD"), ("NFD", "NFC"), ("NFD", "NFD")], ids=str)
def test_the_output_is_scored_in_the_unicode_form_of_the_references(forms):
    output, references = ([unicodedata.normalize(form, line) for line in PORTUGUESE] for form in forms)
    _, scores = wrong_shares(["en", "pt"], "en", output, {"pt": references})
    assert scores.directions[0].chrf == 100


def test_references_that_mix_unicode_forms_are_warned_of():
    mixed = [PORTUGUESE[1], unicodedata.normalize("NFD", PORTUGUESE[1])]
    with pytest.warns(UserWarning, match=r"en-pt of test: .* With both in NFC, chrF would be 100\.0, not \d\d\."):
        wrong_shares(["en", "pt"], "en", mixed[::-1], {"pt": mixed})
