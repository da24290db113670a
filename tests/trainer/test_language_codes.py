"""Any code of a language finds the model's tag for it."""

import pytest
from small_checkpoints import NLLB_CODES
from transformers.models.m2m_100.tokenization_m2m_100 import FAIRSEQ_LANGUAGE_CODES as M2M100_CODES
from transformers.models.mbart50.tokenization_mbart50 import FAIRSEQ_LANGUAGE_CODES as MBART_CODES

import mnmt
from mnmt import MnmtError, Translator
from mnmt.conversion.names import short_names
from mnmt.data.vocabulary import TAG_SPELLINGS, Vocabulary
from mnmt.data.vocabulary_extras import Extras, Notes, model_proto
from mnmt.model.folder import Model
from tuning import tune, tuning_recipe

MARIAN_CODES = "ara ara_Latn arz cmn cmn_Hans cmn_Hant cmn_Latn fra fra_Latn hbs ind kor kor_Hang nno nob pes pes_Latn"
MARIAN_CODES += " pob por prs srp_Cyrl srp_Latn swc swh zho zho_Hans zho_Hant zlm_Latn zsm_Latn"
CODES = {
    "nllb": NLLB_CODES,
    "m2m100": M2M100_CODES["m2m100"],
    "mbart": MBART_CODES,
    "marian": MARIAN_CODES.split(),
    "own": ["deu", "en", "pt_BR", "zh_TW", "en_old"],
}
#: What is typed, and after = the code that it finds, if any.
WANTED = {
    "nllb": "zh=zho_Hans zh-TW=zho_Hant zh_HK=zho_Hant cmn=zho_Hans no=nob_Latn nn=nno_Latn ar=arb_Arab ms=zsm_Latn "
    "fa=pes_Arab fa-AF=prs_Arab ps=pbt_Arab pbt=pbt_Arab sr=srp_Cyrl sr-Latn= tw=twi_Latn ak=aka_Latn fil=tgl_Latn "
    "ger=deu_Latn DE=deu_Latn es-419=spa_Latn ko-KR=kor_Hang xx=",
    "m2m100": "zho_Hans=zh zh-CN=zh zh-TW= nb=no nn= nso=ns deu=de pt-BR=pt zsm=ms ind=id pes=fa iw=he yue=",
    "mbart": "zh=zh_CN zho=zh_CN zh_TW= ar-EG=ar_AR deu_Latn=de_DE de-AT=de_DE en-GB=en_XX fas=fa_IR fil=tl_XX no=",
    "marian": "zh=cmn_Hans zh-CN=cmn_Hans zh-TW=cmn_Hant cmn=cmn sr=srp_Cyrl sr-Latn=srp_Latn no=nob ar=ara fa=pes "
    "ms=zsm_Latn id=ind ko=kor_Hang fr=fra sw=swh pt=por pt-BR=pob pt_PT=por de=",
    "own": "de=deu eng=en en-US=en pt=pt_BR pt-PT= zh-Hant=zh_TW zh-CN= en_old=en_old en_new=",
}


def with_tags(style, codes, names=None):
    model = model_proto()
    model.pieces.add(piece="<pad>", type="CONTROL")
    model.pieces.add(piece="<unk>", type="UNKNOWN")
    model.pieces.add(piece="</s>", type="CONTROL")
    model.pieces.add(piece="a")
    for code in codes:
        model.pieces.add(piece=TAG_SPELLINGS[style].format(code), type="CONTROL")
    names = names or (short_names(codes) if style in ("nllb", "marian") else {})
    return Vocabulary(Extras(Notes(style=style, names=names)).written_into(model.SerializeToString()))


@pytest.mark.parametrize("style", WANTED)
def test_a_common_code_finds_the_usual_tag(style):
    vocabulary = with_tags(style, CODES[style])
    codes = {tag: code for code, tag in vocabulary.codes.items()}
    wanted = dict(each.split("=") for each in WANTED[style].split())
    assert {typed: codes[vocabulary.tag(typed)] if vocabulary.knows(typed) else "" for typed in wanted} == wanted
    assert len(vocabulary.languages) == len(codes)


def test_a_stored_name_keeps_its_tag_since_the_model_may_have_been_tuned_with_it():
    vocabulary = with_tags("marian", ["cmn", "cmn_Hans"], names={"cmn": "zh", "cmn_Hans": "cmn_Hans"})
    assert [vocabulary.pieces[vocabulary.tag(code)] for code in ("zh", "zh-CN")] == [">>cmn<<", ">>cmn_Hans<<"]


def test_a_model_translates_and_trains_by_another_code(trained, corpus, tmp_path):
    start = trained / "first"
    translator = Translator.load(start, device="cpu")
    assert translator.translate(["Der Hund."], source="ger", to="en-GB") == translator.translate(["Der Hund."], to="en")

    for split in ("train", "valid"):
        for code, language in [("en", "en"), ("de", "de"), ("de_AT", "fr")]:
            (tmp_path / f"{split}.{code}").write_bytes((corpus / f"{split}.{language}").read_bytes())
    one = [f"data.{split}=[{{pairs=['en-de_AT'], files='{split}.{{lang}}'}}]" for split in ("train", "valid")]
    assert Model.load(tune(start, tmp_path, tmp_path / "one", *one)).vocabulary.languages == ["de", "en", "fr"]

    both = "data.train=[{pairs=['en-de', 'en-de_AT'], files='train.{lang}'}]"
    with pytest.raises(MnmtError, match=r"one tag for de_AT and de\..*write \[data\.new_languages\.de_AT\]"):
        mnmt.prepare(tuning_recipe(start, tmp_path, both), tmp_path / "two")
    advised = [both, "data.new_languages.de_AT.like=de", "training.keep_best=9"]
    grown = Model.load(tune(start, tmp_path, tmp_path / "two", *advised) / "best" / "00000000")
    german, austrian = map(grown.vocabulary.tag, ["de", "de_AT"])
    assert german != austrian
    assert grown.network.embedding.weight[german].equal(grown.network.embedding.weight[austrian])
